import asyncio
import threading

import pytest

from kubeletkit.internal.tasks import Backoff, Signal, Tasks, being_cancelled, call_hook


async def test_leaving_cancels_and_awaits_every_task():
    async with Tasks() as tasks:
        task = tasks.spawn(asyncio.Event().wait())
    assert task.cancelled()


async def test_a_failing_task_interrupts_the_block_with_its_own_error():
    async def fail():
        raise LookupError("broken")

    async def block():
        async with Tasks() as tasks:
            tasks.spawn(fail())
            await asyncio.Event().wait()

    with pytest.raises(LookupError, match="broken"):
        await block()
    assert asyncio.current_task().cancelling() == 0


async def test_a_signal_set_before_the_wait_is_seen_once():
    news = Signal()
    news.set()
    news.set()
    assert await news.wait()
    assert not await news.wait(0)


def test_back_off_doubles_to_its_ceiling_and_resets():
    backoff = Backoff(first=1, most=5)
    for ceiling in [1, 2, 4, 5, 5]:
        assert ceiling / 2 <= backoff.next() <= ceiling
    backoff.reset()
    assert backoff.next() <= 1


@pytest.mark.parametrize("at_least", [0, 60])
def test_those_who_fail_together_try_again_apart_and_never_too_soon(at_least):
    delays = {Backoff().next(at_least=at_least) for _ in range(100)}
    assert len(delays) > 90
    assert min(delays) >= at_least


async def test_awaiting_something_cancelled_is_not_being_cancelled():
    async def verdict(awaited):
        try:
            await awaited
        except asyncio.CancelledError:
            return being_cancelled()

    futures = [asyncio.Future(), asyncio.Future()]
    tasks = [asyncio.create_task(verdict(future)) for future in futures]
    await asyncio.sleep(0)
    futures[0].cancel()
    tasks[1].cancel()
    assert await asyncio.gather(*tasks) == [False, True]


async def test_only_a_plain_hook_runs_in_a_thread():
    async def here():
        return threading.get_ident()

    assert await call_hook(here) == threading.get_ident()
    assert await call_hook(threading.get_ident) != threading.get_ident()
    assert await call_hook(lambda: here()) == threading.get_ident()


async def test_a_hook_that_raises_stop_iteration_fails_and_does_not_hang():
    with pytest.raises(RuntimeError, match="StopIteration"):
        await call_hook(next, iter(()))


async def test_a_second_cancellation_abandons_no_task():
    started, cleaning, ended = asyncio.Event(), asyncio.Event(), []

    async def slow_to_end():
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            cleaning.set()
            try:
                await asyncio.Event().wait()
            finally:
                ended.append(True)

    async def block():
        async with Tasks() as tasks:
            tasks.spawn(slow_to_end())
            await started.wait()

    owner = asyncio.create_task(block())
    await cleaning.wait()
    owner.cancel()
    await asyncio.wait([owner])
    assert (owner.cancelled(), ended) == (True, [True])
