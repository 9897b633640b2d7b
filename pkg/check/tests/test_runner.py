"""How a check's time is counted."""

import asyncio
import itertools
import math
import time
import types

from kubeletkit.check.runner import Crash, Failure, advice, requirement, run_checks, time_left
from kubeletkit.internal.tasks import Signal

FIXTURE = types.SimpleNamespace(last_lines=list, check_alive=lambda: None)


async def test_the_time_left_counts_from_the_start_of_the_check(monkeypatch):
    clock = types.SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("kubeletkit.check.runner.time", clock)

    @requirement("slow", "starts slowly", then="", fix="")
    async def slow(fixture):
        clock.monotonic = lambda: 60
        return f"{time_left():g}"

    assert [result.seen async for result in run_checks([slow], FIXTURE, 100)] == ["36"]
    assert time_left() == math.inf


async def test_a_check_says_what_it_saw_even_if_the_loop_stalls_past_its_limit():
    @requirement("stalled", "answers", then="", fix="")
    async def stalled(fixture):
        asyncio.get_running_loop().call_soon(time.sleep, 0.1)
        await Signal().wait(time_left())
        raise Failure("it never answered")

    results = [result.seen async for result in run_checks([stalled], FIXTURE, 0.05)]
    assert results == ["it never answered"]


async def test_an_exit_that_is_reported_after_the_call_failed_belongs_to_that_check():
    polls = itertools.count()

    def check_alive():
        if next(polls) == 3:
            raise Crash("the program exited")

    @advice("call", "answers", then="", fix="")
    async def call(fixture):
        raise Failure("rpc error: code = Unavailable")

    fixture = types.SimpleNamespace(last_lines=list, check_alive=check_alive)
    [result] = [result async for result in run_checks([call], fixture, 60)]
    assert (result.outcome, result.seen) == (
        "FAIL",
        "rpc error: code = Unavailable; the program exited",
    )
