"""The publisher: held partitions keep their counters, and the API server is treated with care."""

import asyncio
import contextlib
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kubeletkit.core import Quantity
from kubeletkit.dra import Device, _partitions, _publisher
from kubeletkit.internal.kube import ApiError, Client, informer
from kubeletkit.internal.tasks import Backoff

from .fakes import until
from .publishing import ALL, CARD, LEFT, RIGHT, WHOLE, Bench, failed


@pytest.fixture
def bench(node, monkeypatch):
    monkeypatch.setattr(_publisher, "_INTERVAL", 0)
    monkeypatch.setattr(_partitions, "_GRACE_SECONDS", float("inf"))
    return Bench(node)


@pytest.fixture(params=["34", "35"])
def either_layout(bench, request):
    bench.api.minor = request.param


@pytest.mark.parametrize("rest", [[failed(LEFT)], []], ids=["unhealthy", "unlisted"])
async def test_a_held_half_keeps_its_counters_until_its_claim_is_gone(bench, either_layout, rest):
    bench.prepare(LEFT)
    async with bench.publishing(ALL):
        assert await bench.offer(*ALL) == ("80Gi", "whole", "left", "right")
        assert await bench.offer(WHOLE, RIGHT, *rest) == ("40Gi", "whole", "right")
        await bench.asked_for_claim()
        bench.release()
        await bench.shows("80Gi", "whole", "right")


async def test_a_claim_that_is_unprepared_but_still_allocated_keeps_the_counters(bench):
    bench.prepare(LEFT)
    async with bench.publishing(ALL):
        await bench.offer(WHOLE, RIGHT)
        await bench.asked_for_claim()
        bench.journal.remove("uid-c")
        await bench.asked_for_claim(3)
        assert bench.shown() == ("40Gi", "whole", "right")
        bench.api.claims["c"]["status"] = {}
        await bench.shows("80Gi", "whole", "right")


async def test_a_half_that_may_be_allocated_keeps_its_counters_until_it_heals(
    bench, either_layout, monkeypatch
):
    monkeypatch.setattr(_partitions, "_GRACE_SECONDS", 0)
    async with bench.publishing(ALL):
        await bench.offer(*ALL)
        assert await bench.offer(WHOLE, failed(LEFT), RIGHT) == ("40Gi", "whole", "right")
    bench.api.remove_slices()  # As a kubelet does when it starts.
    async with bench.publishing([WHOLE, failed(LEFT), RIGHT]):
        assert await bench.offer(WHOLE, failed(LEFT), RIGHT) == ("40Gi", "whole", "right")
        assert await bench.offer(*ALL) == ("80Gi", "whole", "left", "right")


async def test_an_unlisted_half_that_nobody_prepared_is_given_up_after_a_grace(bench, monkeypatch):
    async with bench.publishing(ALL):
        await bench.offer(*ALL)
        assert await bench.offer(WHOLE, RIGHT) == ("40Gi", "whole", "right")
        monkeypatch.setattr(_partitions, "_GRACE_SECONDS", 0)
        await bench.shows("80Gi", "whole", "right")


async def test_a_device_that_was_never_offered_takes_nothing(bench):
    async with bench.publishing([failed(WHOLE), LEFT]):
        assert await bench.offer(failed(WHOLE), LEFT) == ("80Gi", "left")


async def test_a_device_that_overlaps_a_prepared_one_takes_nothing(bench):
    bench.prepare(LEFT)
    async with bench.publishing(ALL):
        await bench.offer(*ALL)
        await bench.offer(failed(WHOLE), LEFT, RIGHT)
        await bench.shows("80Gi", "left", "right")


async def test_a_counter_never_falls_below_what_offered_devices_hold(bench):
    spare = replace(RIGHT, name="spare")
    bench.prepare(LEFT)
    async with bench.publishing([LEFT, RIGHT, spare]):
        await bench.offer(LEFT, RIGHT, spare)
        await bench.offer(LEFT, failed(RIGHT), failed(spare))
        await bench.shows("40Gi", "left")


@pytest.mark.parametrize("old", [WHOLE, LEFT], ids=lambda device: device.name)
async def test_a_force_deleted_holder_does_not_prove_that_a_half_has_no_other(bench, old):
    bench.prepare(old)
    del bench.api.claims["c"]
    async with bench.publishing(ALL):
        await bench.offer(*ALL)
        await bench.offer(WHOLE, failed(LEFT), RIGHT)
        await bench.asked_for_claim()
        assert await bench.offer(WHOLE, failed(LEFT), RIGHT) == ("40Gi", "whole", "right")
        bench.journal.remove("uid-c")
        assert await bench.offer(WHOLE, failed(LEFT), RIGHT) == ("40Gi", "whole", "right")
    assert bench.claim_replies == 1


async def test_a_shared_half_may_have_more_claims_than_the_prepared_one(bench):
    shared = replace(LEFT, shared=True)
    bench.prepare(shared, shareID="1")
    async with bench.publishing([WHOLE, shared]):
        await bench.offer(WHOLE, failed(shared))
        await bench.asked_for_claim()
        bench.release()
        assert await bench.offer(WHOLE, failed(shared)) == ("40Gi", "whole")
    assert bench.claim_replies == 1


async def test_a_holder_outlasts_a_failing_hook_and_a_vanished_counter_set(
    bench, either_layout, monkeypatch
):
    monkeypatch.setattr(_partitions, "_GRACE_SECONDS", 0)
    bench.prepare(LEFT)
    async with bench.publishing(ALL):
        await bench.offer(*ALL)
        assert await bench.offer(*map(failed, ALL)) == ("0",)
        assert await bench.offer() == (None,)
        await bench.offer(WHOLE)
        await bench.shows("40Gi", "whole")


async def test_a_holder_keeps_what_it_was_given_when_its_device_shrinks(bench):
    bench.prepare(LEFT)
    smaller = replace(LEFT, consumes={CARD: {"memory": "10Gi"}})
    async with bench.publishing([WHOLE, smaller]):
        assert await bench.offer(WHOLE, smaller) == ("50Gi", "whole", "left")
        bench.release()
        await bench.shows("80Gi", "whole", "left")


@pytest.mark.parametrize("left", ["the journal", "the slices"])
async def test_a_successor_that_drops_a_held_half_needs_no_checkpoint(bench, left):
    bench.prepare(LEFT, recorded=left == "the journal")
    async with bench.publishing(ALL):
        await bench.offer(*ALL)
    bench.journal.directory.with_name("partitions.json").write_text("damaged")
    if left == "the journal":
        bench.api.remove_slices()
    async with bench.publishing([WHOLE, RIGHT]):
        assert await bench.offer(WHOLE, RIGHT) == ("40Gi", "whole", "right")


async def test_a_checkpoint_that_cannot_be_written_does_not_stop_a_withdrawal(bench, caplog):
    bench.journal.directory.with_name("partitions.json").mkdir(parents=True)
    async with bench.publishing(ALL):
        await bench.offer(*ALL)
        assert await bench.offer(WHOLE, failed(LEFT), RIGHT) == ("40Gi", "whole", "right")
    assert "cannot save" in caplog.text


async def test_no_write_shows_the_whole_card_free_beside_a_held_half(bench, either_layout):
    states = []

    def note(method, path):
        states.append(bench.shown())

    bench.prepare(LEFT)
    bench.meddle = note
    async with bench.publishing([WHOLE, LEFT]):
        for rest in ([LEFT], [failed(LEFT)], [LEFT], [], [LEFT]):
            await bench.offer(WHOLE, *rest)
    without = {Quantity(state[0]) for state in states if state and "left" not in state}
    assert without == {Quantity("40Gi")}


def refusing(error):
    def meddle(method, path):
        raise error

    return meddle


@pytest.fixture
def delays(monkeypatch):
    """The back-off delays that were asked for. None is waited out."""
    asked = []

    async def sleep(self, at_least=0):
        asked.append(self.next(at_least=at_least))
        await asyncio.sleep(0.001)

    monkeypatch.setattr(Backoff, "sleep", sleep)
    return asked


@pytest.mark.parametrize("status", [401, 403])
async def test_a_driver_that_may_not_even_list_is_unhealthy_until_it_may(bench, status):
    bench.meddle = refusing(ApiError(status, "not you"))
    async with bench.publishing([Device("a")]) as publisher:
        assert "not you" in await until(lambda: publisher.problem)
        bench.meddle = lambda method, path: None
        await until(lambda: bench.api.offered() and not publisher.problem)


async def test_a_driver_that_may_not_watch_is_unhealthy(bench):
    def watch(*_, **query):
        raise ApiError(403, "no watching")

    async with bench.publishing([Device("a")]) as publisher:
        bench.client.watch = watch
        await until(bench.api.offered)
        assert "no watching" in publisher.problem


@pytest.mark.parametrize("started", [True, False])
async def test_an_outage_is_a_problem_once_it_has_held_up_a_change(
    bench, delays, monkeypatch, started
):
    async with bench.publishing([]) as publisher:
        if started:
            await bench.offer()
        bench.meddle = refusing(ApiError(503, "down"))
        monkeypatch.setattr(_publisher, "_PATIENCE_SECONDS", float("inf"))
        publisher.offer([Device("a")])
        await until(lambda: len(delays) > 2)
        assert publisher.problem is None
        monkeypatch.setattr(_publisher, "_PATIENCE_SECONDS", 0)
        assert "down" in publisher.problem
        bench.meddle = lambda method, path: None
        await until(lambda: bench.api.offered() == ["a"] and not publisher.problem)


@pytest.mark.parametrize(("retry_after", "least"), [(None, 15), (77, 77)])
async def test_a_flapping_list_cannot_reset_the_back_off(bench, delays, retry_after, least):
    async with bench.publishing([]) as publisher:
        await bench.offer()

        def flap(method, path):
            publisher.offer([Device(f"d{len(bench.requests)}")])
            raise ApiError(429, "busy", retry_after=retry_after)

        bench.meddle = flap
        publisher.offer([Device("a")])
        await until(lambda: len(delays) > 12)
    assert min(delays[10:]) >= least


async def test_a_flapping_list_is_written_in_a_burst_and_then_at_a_pace(bench, monkeypatch):
    monkeypatch.setattr(_publisher, "_INTERVAL", 3600)
    sleep, held_back = asyncio.sleep, []

    async def watched_sleep(seconds):
        if seconds > 1:
            held_back.append(len(bench.api.writes))
        await sleep(seconds)

    monkeypatch.setattr(asyncio, "sleep", watched_sleep)
    bench.meddle = lambda *_: bench.publisher.offer([Device(f"d{len(bench.requests)}")])
    async with bench.publishing([]):
        await until(lambda: held_back)
    assert 7 <= held_back[0] <= 11


@pytest.mark.parametrize("odd", [{}, {"items": [{}]}, {"metadata": 1, "spec": [], "items": [1]}])
@pytest.mark.parametrize("position", range(6))
async def test_a_reply_of_the_wrong_shape_to_any_request_is_retried(bench, delays, odd, position):
    bench.api.minor = "34"
    bench.meddle = lambda *_: odd if len(bench.requests) == position + 1 else None
    async with bench.publishing(ALL):
        assert await bench.offer(*ALL) == ("80Gi", "whole", "left", "right")
        assert any(
            s["spec"].keys() >= {"devices", "sharedCounters"} for s in bench.api.slices.values()
        )


async def test_a_token_file_that_is_briefly_missing_is_waited_for(bench, node):
    token = node.kubeconfig.with_name("token")
    token.write_text("t")
    config = json.loads(node.kubeconfig.read_text())
    config["users"][0]["user"] = {"tokenFile": str(token)}
    node.kubeconfig.write_text(json.dumps(config))
    async with bench.publishing([]):
        token.unlink()
        await until(lambda: bench.requests)
        token.write_text("t")
        assert await bench.offer(Device("a")) == (None, "a")


async def test_an_idle_publisher_sends_nothing_but_long_watches(bench, monkeypatch):
    clock, idle, renewals = SimpleNamespace(now=0), asyncio.Event(), []

    @contextlib.asynccontextmanager
    async def watch(_client, _path, timeoutSeconds, **_):
        async def nothing():
            await idle.wait()
            clock.now += timeoutSeconds
            renewals.append(timeoutSeconds)
            for change in ():
                yield change

        yield nothing()

    monkeypatch.setattr(informer, "time", SimpleNamespace(monotonic=lambda: clock.now))
    for method in ("watch", "long_watch"):
        monkeypatch.setattr(Client, method, watch)
    async with bench.publishing([Device("only")]):
        # It ends by reading back what it wrote.
        await until(lambda: bench.api.writes and bench.api.requests[-1] == bench.api.requests[0])
        requests = len(bench.api.requests)
        idle.set()
        await until(lambda: len(renewals) > 5)
    assert len(bench.api.requests) == requests
    assert min(renewals[1:]) >= 300
