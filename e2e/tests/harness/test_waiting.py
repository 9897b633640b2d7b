import asyncio

import pytest

from kubeletkit.e2e.harness import Watched, eventually, together
from kubeletkit.e2e.harness.waiting import Hopeless, patience_factor


class Counter(Watched):
    """A collection of one object, changed by hand."""

    def __init__(self):
        super().__init__(client=None, path="")
        self.set(0)

    def set(self, *values):
        for value in values:
            self._changed("MODIFIED", {"metadata": {"name": "it"}, "value": value})

    async def pass_through(self, *values):
        self.set(*values)


def equal_to(wanted):
    def check(objects):
        assert objects["it"]["value"] == wanted, f"it is {objects['it']['value']}"
        return objects["it"]

    return check


async def test_a_wait_sees_a_state_that_lasts_no_time():
    counter = Counter()
    asyncio.get_running_loop().call_soon(counter.set, 1, 2)
    assert (await counter.until(equal_to(1), "one"))["value"] == 1


async def test_a_wait_that_runs_out_says_what_it_last_saw():
    with pytest.raises(AssertionError, match="for one: it is 0"):
        await Counter().until(equal_to(1), "one", within=0)


async def test_patience_scales_a_wait():
    patience_factor.set(1e-6)
    with pytest.raises(AssertionError, match="waited 0.001 s"):
        await Counter().until(equal_to(1), "one", within=1000)


async def test_a_hopeless_wait_ends_at_once():
    def check(_):
        raise Hopeless("it failed")

    with pytest.raises(AssertionError, match="expected one, but it failed"):
        await Counter().until(check, "one", within=3600)


async def test_a_mistake_in_a_check_reaches_the_scenario_and_not_the_watch():
    counter = Counter()
    asyncio.get_running_loop().call_soon(counter.set, None)
    with pytest.raises(TypeError):
        await counter.until(lambda objects: objects["it"]["value"] > 0, "positive")


async def test_a_hold_is_broken_by_a_dip_that_lasts_no_time():
    counter = Counter()
    with pytest.raises(AssertionError, match="did not hold: zero: it is 1"):
        await counter.hold(equal_to(0), "zero", seconds=3600, through=counter.pass_through(1, 0))


async def test_a_hold_looks_at_the_state_that_it_starts_in():
    await Counter().hold(equal_to(0), "zero", seconds=0)
    with pytest.raises(AssertionError, match="did not hold"):
        await Counter().hold(equal_to(1), "one", seconds=0)


async def test_polling_goes_on_past_failed_assertions():
    answers = iter([1, 2])

    async def attempt():
        answer = next(answers)
        assert answer == 2
        return answer

    assert await eventually(attempt, "two") == 2


async def test_the_first_failure_of_several_steps_cancels_the_others():
    async def fail():
        raise AssertionError("no")

    forever = asyncio.ensure_future(asyncio.Event().wait())
    with pytest.raises(AssertionError, match="no"):
        await together(forever, fail())
    assert forever.cancelled()
