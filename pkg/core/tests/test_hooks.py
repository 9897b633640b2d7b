import asyncio
import contextvars
import dataclasses
import threading

import pytest

from kubeletkit.internal.hooks import HookError, clip
from kubeletkit.internal.hooks import call as _call
from kubeletkit.internal.hooks import runner as _runner
from kubeletkit.internal.hooks.feed import DeviceFeed
from kubeletkit.internal.hooks.runner import HookRunner
from kubeletkit.internal.tasks.executor import Executor


class UnprintableError(Exception):
    def __str__(self):
        raise SystemExit


class FalsyError(Exception):
    def __len__(self):
        return 0


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int = 7


RAISED = {
    "SystemExit: 3": lambda: SystemExit(3),
    "KeyboardInterrupt": KeyboardInterrupt,
    "GeneratorExit": GeneratorExit,
    "CancelledError": asyncio.CancelledError,
    "StopIteration": StopIteration,
    "StopAsyncIteration": StopAsyncIteration,
    "TimeoutError": TimeoutError,
    "SystemExit: inner": lambda: BaseExceptionGroup("several", [SystemExit("inner")]),
    "UnprintableError": UnprintableError,
    "FalsyError": FalsyError,
    "FrozenError": FrozenError,
}


@pytest.fixture
def runner():
    return HookRunner("widgets")


@pytest.fixture
def gate():
    yield (event := threading.Event())
    event.set()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(_call, "SLOW", 0.01)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


def measured(runner, hook):
    return {
        metric.name: value
        for metric in runner.metrics("x", {})
        for labels, value in metric.samples
        if labels == {"hook": hook}
    }


async def give_up(runner, hook, subject, once):
    waiter = asyncio.create_task(runner.call("reset", hook, subject=subject))
    await until(once)
    waiter.cancel()
    await asyncio.wait([waiter])


def raiser(kind, make):
    def plain():
        raise make()

    async def coroutine():
        raise make()

    def generator():
        raise make()
        yield

    async def async_generator():
        raise make()
        yield

    return locals()[kind]


@pytest.mark.parametrize("kind", ["plain", "coroutine"])
@pytest.mark.parametrize("text", RAISED)
async def test_whatever_a_hook_raises_fails_that_call_alone(runner, kind, text, caplog):
    with pytest.raises(HookError, match=text):
        await runner.call("reset", raiser(kind, RAISED[text]), subject="card 1")
    assert await runner.call("reset", abs, -1) == 1
    assert "widgets: reset() for card 1 failed" in caplog.text


async def test_a_hook_that_cancels_its_own_task_does_not_cancel_its_caller(runner):
    async def hook():
        asyncio.current_task().cancel()
        await asyncio.sleep(0)

    with pytest.raises(HookError, match="CancelledError"):
        await runner.call("reset", hook)
    assert not asyncio.current_task().cancelling()


def test_clipped_text_is_valid_and_within_its_size():
    assert clip("é" * 9, 5) == "éé"
    assert clip("\udcff") == "\\udcff"


async def test_stuck_hooks_starve_neither_other_hooks_nor_the_default_executor(runner, gate):
    stuck = [runner.start("reset", gate.wait, subject=str(n)) for n in range(40)]
    assert await runner.call("reset", abs, -1) == 1
    assert await asyncio.to_thread(abs, -2) == 2
    gate.set()
    assert [await call.result() for call in stuck] == [True] * 40


async def test_a_job_that_an_async_hook_is_stuck_in_counts_as_its_thread(runner, gate):
    asyncio.get_running_loop().set_default_executor(Executor(max_workers=1))
    began = threading.Event()

    async def hook():
        await asyncio.to_thread(lambda: (began.set(), gate.wait()))

    call = runner.start("reset", hook)
    await until(began.is_set)
    await call.stop()
    assert await asyncio.to_thread(abs, -1) == 1
    assert not call.ended
    gate.set()
    await call.wait()


async def test_a_job_that_a_hook_leaves_running_on_purpose_does_not_prolong_its_call(runner, gate):
    (loop := asyncio.get_running_loop()).set_default_executor(Executor())

    async def hook():
        loop.run_in_executor(None, gate.wait)

    await (call := runner.start("reset", hook)).result()
    assert call.ended


async def test_a_call_ends_with_its_thread_and_not_with_its_waiter(runner, gate):
    began, ends = threading.Event(), []
    call = runner.start("reset", lambda: (began.set(), gate.wait()))
    call.on_end(lambda: ends.append(gate.is_set()))
    await until(began.is_set)
    await call.stop()
    assert not call.ended
    gate.set()
    await call.wait()
    assert ends == [True]


async def test_retries_of_a_stuck_call_are_refused_until_it_returns(runner, gate):
    entries = []

    def hook():
        entries.append(None)
        gate.wait()

    for count in range(1, 5):
        await give_up(runner, hook, "bad", once=lambda count=count: len(entries) == count)
    with pytest.raises(HookError, match=r"not called again while reset\(\) for bad has been"):
        await runner.call("reset", hook, subject="bad")
    assert "reset() for bad" in runner.problem()
    assert await runner.call("reset", list, subject="good") == []
    gate.set()
    await until(lambda: runner.problem() is None)
    await runner.call("reset", hook, subject="bad")
    assert len(entries) == 5


async def test_a_long_call_shows_in_the_log_and_metrics_and_once_it_blocks_work_as_a_problem(
    runner, gate, impatient, caplog
):
    call = runner.start("reset", gate.wait, subject="card 1", patience=3600)
    await until(lambda: "widgets: reset() for card 1 has been running" in caplog.text)
    assert runner.problem() is None
    running, age, slow = measured(runner, "reset").values()
    assert (running, age > 0, slow) == (1, True, 1)
    call.blocks_work()
    await until(runner.problem)
    gate.set()
    await call.wait()
    assert runner.problem() is None
    assert list(measured(runner, "reset").values()) == [0, 0, 1]


async def test_a_long_call_that_is_cut_off_is_a_problem_until_a_retry_succeeds(
    runner, impatient, caplog
):
    await give_up(runner, asyncio.Event().wait, "bad", once=lambda: "for bad" in caplog.text)
    await runner.call("reset", list, subject="good")
    assert "reset() for bad gave no answer" in runner.problem()
    await runner.call("reset", list, subject="bad")
    assert runner.problem() is None


@pytest.mark.parametrize("kind", ["plain", "coroutine", "generator", "async_generator"])
@pytest.mark.parametrize("text", ["SystemExit: 3", "KeyboardInterrupt", "CancelledError"])
async def test_a_lifespan_that_cannot_start_raises_an_ordinary_error(runner, kind, text):
    with pytest.raises(HookError, match=rf"lifespan\(\) failed: {text}"):
        async with runner.lifespan(raiser(kind, RAISED[text])):
            pytest.fail("it started")


async def test_a_lifespan_that_exits_in_its_clean_up_raises_an_ordinary_error(runner):
    def lifespan():
        yield
        raise SystemExit(3)

    with pytest.raises(HookError, match="SystemExit: 3"):
        async with runner.lifespan(lifespan):
            pass


async def test_a_stuck_clean_up_is_left_behind(runner, gate, monkeypatch, caplog):
    def lifespan():
        yield
        gate.wait()

    monkeypatch.setattr(_runner, "_CLEAN_UP", 0.01)
    async with runner.lifespan(lifespan):
        pass
    assert "stopping while lifespan() has been running" in caplog.text


async def test_a_lifespan_that_breaks_while_serving_is_a_problem(runner):
    broken = asyncio.Event()

    async def monitor():
        await broken.wait()
        raise OSError("bus error")

    async def lifespan():
        async with asyncio.TaskGroup() as group:
            group.create_task(monitor())
            yield

    async with runner.lifespan(lifespan):
        broken.set()
        await until(runner.problem)
        assert "OSError: bus error" in runner.problem()


async def test_hooks_see_the_context_that_lifespan_set_and_end_before_it(runner):
    session, steps = contextvars.ContextVar("session"), []

    async def lifespan():
        session.set("open")
        yield
        steps.append("lifespan")

    async def endless():
        try:
            await asyncio.Event().wait()
        finally:
            steps.append("hook")

    async with runner.lifespan(lifespan):
        runner.start("watch", endless)
        assert await runner.call("reset", session.get) == "open"
    assert steps == ["hook", "lifespan"]


class Recorder(DeviceFeed):
    def __init__(self, hook, runner):
        super().__init__(hook, runner)
        self.seen = []

    def read(self, devices):
        return list(devices)

    def accept(self, devices):
        self.seen.append(devices)

    def fail(self, error):
        self.seen.append(self.problem)


@pytest.mark.parametrize("kind", ["plain", "coroutine", "generator", "async_generator", "lazy"])
@pytest.mark.parametrize(
    "text", ["SystemExit: 3", "GeneratorExit", "CancelledError", "FrozenError"]
)
async def test_whatever_devices_raises_it_starts_again(runner, kind, text):
    def lazy():
        return map(lambda _: raiser("plain", RAISED[text])(), "a")  # noqa: C417

    runs = [lambda: ["a"], lazy if kind == "lazy" else raiser(kind, RAISED[text])]
    feed = Recorder(lambda: runs.pop()(), runner)
    await feed.run()
    assert text in feed.seen[0]
    assert (feed.seen[1:], feed.failures, feed.problem) == ([["a"]], 1, None)


async def test_devices_that_cancels_its_own_task_starts_again(runner):
    async def devices():
        if not feed.failures:
            asyncio.current_task().cancel()
        yield ["a"]

    await (feed := Recorder(devices, runner)).run()
    assert feed.seen == [["a"], "devices() failed: CancelledError", ["a"]]


async def test_devices_that_never_awaits_leaves_many_turns_between_its_lists(runner):
    turns = []

    async def devices():
        while len(feed.seen) < 50:
            yield []

    task = asyncio.create_task((feed := Recorder(devices, runner)).run())
    while not task.done():
        turns.append(len(feed.seen))
        await asyncio.sleep(0)
    assert len(turns) > 3 * len(feed.seen) == 150


async def test_devices_runs_long_only_until_its_first_list(runner, gate, impatient, caplog):
    def devices():
        gate.wait()
        yield ["a"]
        rest.wait()

    rest = threading.Event()
    task = asyncio.create_task((feed := Recorder(devices, runner)).run())
    await until(lambda: "devices() has been running" in caplog.text)
    assert measured(runner, "devices")["x_hooks_running"] == 1
    gate.set()
    await feed.started.wait()
    assert list(measured(runner, "devices").values()) == [0, 0, 1]
    rest.set()
    await task


def chained(text):
    error = RuntimeError("outer")
    error.__cause__ = ValueError(text)
    return error


@pytest.mark.parametrize("make", [ValueError, chained, lambda t: ExceptionGroup("g", [OSError(t)])])
@pytest.mark.parametrize("text", ["x" * 1_000_000, "x\n" * 100_000], ids=["line", "lines"])
async def test_a_huge_message_is_clipped_in_the_log(runner, caplog, make, text):
    def wordy_hook():
        raise make(text)

    with pytest.raises(HookError):
        await runner.call("reset", wordy_hook)
    await until(lambda: caplog.records)
    assert "in wordy_hook" in caplog.text
    assert len(caplog.text) < 40_000


async def test_calls_in_turn_share_a_thread_which_ends_with_the_lifespan(runner):
    async with runner.lifespan(None):
        first = await runner.call("allocate", threading.current_thread)
        assert await runner.call("allocate", threading.current_thread) is first
    await asyncio.to_thread(first.join)
    assert first is not threading.current_thread()
