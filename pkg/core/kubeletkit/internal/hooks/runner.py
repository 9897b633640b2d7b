"""Starts the hooks of one plugin or driver, and reports on those that run long."""

import asyncio
import contextlib
import contextvars
import inspect
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import Any

from kubeletkit.internal.hooks import HookError
from kubeletkit.internal.hooks import call as _call
from kubeletkit.internal.hooks.call import HookCall, Threads
from kubeletkit.internal.tasks.executor import adopter
from kubeletkit.internal.tasks.status import Metric
from kubeletkit.internal.tasks.watchdog import watch_loop

_log = logging.getLogger("kubeletkit")

PATIENCE = 30.0
"""The seconds after which a hook counts as holding up work: the kubelet's shortest deadline."""

# Calls that were given up and still run. A retry may get through where the first call hangs, but
# a kubelet retries for ever, and each try would cost a thread.
_MAX_STUCK_ALIKE = 4
_MAX_STUCK = 256
# A cancelled hook is gone, but its work is still undone. This outlasts the kubelet's next retry.
_REMEMBER = 120.0
_CLEAN_UP = 20.0


class HookRunner:
    """`owner`, a resource's or driver's name, begins each line of the log."""

    def __init__(self, owner: str) -> None:
        self.owner = owner
        self._running: list[HookCall] = []
        self._threads = Threads()
        self._slow: Counter[str] = Counter()
        self._cut_off: dict[str, tuple[float, str]] = {}
        self._broken: str | None = None

    def start(
        self,
        name: str,
        hook: Callable[..., Any],
        *args: object,
        subject: str = "",
        patience: float | None = PATIENCE,
        read: Callable[[Any], Any] | None = None,
    ) -> HookCall:
        """Start `hook(*args)`, and log its failure. `subject` says what it works on.

        `read` converts the hook's answer as part of the call, since iterating over it can run the
        author's code. Raises HookError if too many earlier calls like this one are stuck.
        """

        async def body(call: HookCall) -> Any:
            return await call.invoke(hook, *args, read=read)

        def ended() -> None:
            if call.abandoned:
                return
            if call.error:
                call.error.log(_log, f"{self.owner}: {call.title} failed")
                return
            self._cut_off.pop(call.title, None)
            for earlier in self._running:
                if earlier.abandoned and (earlier.name, earlier.subject) == (name, subject):
                    earlier.patience = None  # Its work is done.

        stuck = [c for c in self._running if c.abandoned and c.name == name]
        alike = [c for c in stuck if c.subject == subject]
        if len(alike) >= _MAX_STUCK_ALIKE or len(stuck) >= _MAX_STUCK:
            oldest = (alike or stuck)[0]
            if patience is not None:
                oldest.patience = 0.0
            refusal = f"{name}() is not called again while {_age(oldest)}"
            _log.error("%s: %s", self.owner, refusal)
            raise HookError(refusal)
        call = self.supervise(name, body, subject, patience)
        call.on_end(ended)
        return call

    async def call(
        self,
        name: str,
        hook: Callable[..., Any],
        *args: object,
        subject: str = "",
        patience: float | None = PATIENCE,
        read: Callable[[Any], Any] | None = None,
    ) -> Any:
        """`start` a hook and await its result. Cancelling this abandons the call."""
        call = self.start(name, hook, *args, subject=subject, patience=patience, read=read)
        try:
            return await call.result()
        except asyncio.CancelledError:
            call.abandon()
            if patience is not None and call.seconds >= _call.SLOW:
                problem = f"{call.title} gave no answer in {call.seconds:.0f} s"
                _log.warning("%s: %s", self.owner, problem)
                self._cut_off = {t: c for t, c in self._cut_off.items() if c[0] > time.monotonic()}
                self._cut_off[call.title] = time.monotonic() + _REMEMBER, problem
            raise

    def supervise(
        self,
        name: str,
        body: Callable[[HookCall], Awaitable[Any]],
        subject: str = "",
        patience: float | None = PATIENCE,
    ) -> HookCall:
        """Run `body` as one call, for a hook that takes several steps."""

        def ended() -> None:
            self._running.remove(call)
            self._slow[name] += call.ran_long

        call = HookCall(self.owner, name, subject, patience, body, self._threads)
        self._slow.setdefault(name, 0)
        self._running.append(call)
        call.on_end(ended)
        return call

    @contextlib.asynccontextmanager
    async def lifespan(self, hook: Callable[[], Any] | None) -> AsyncIterator[None]:
        """Bracket all other calls: run `hook` up to its one `yield`, and the rest on exit.

        A hook that returns a context manager will do too. An `Exception` from either half is
        raised as it is, and anything else as a HookError.
        """
        with watch_loop(), contextlib.ExitStack() as stack:
            stack.callback(self._threads.end_spare)
            async with self._around(hook) if hook else contextlib.nullcontext():
                try:
                    yield
                finally:
                    others = (call for call in self._running if call.name != "lifespan")
                    await asyncio.gather(*(call.stop() for call in others))

    @contextlib.asynccontextmanager
    async def _around(self, hook: Callable[[], Any]) -> AsyncIterator[None]:
        # Both halves run in one task, as task groups and timeouts around the `yield` need.
        entered: asyncio.Queue[contextvars.Context | None] = asyncio.Queue()
        leave = asyncio.Event()

        async def between(call: HookCall) -> None:
            call.stop_clock()
            entered.put_nowait(contextvars.copy_context())
            try:
                await leave.wait()
            finally:
                call.start_clock()

        async def body(call: HookCall) -> None:
            await _bracket(call, await call.invoke(hook), between)

        def ended() -> None:
            entered.put_nowait(None)
            # As when a task group that is open across the `yield` loses a task.
            if serving and call.error and not leave.is_set():
                self._broken = f"lifespan() ended early: {call.error}"
                call.error.log(_log, f"{self.owner}: lifespan() ended early")

        serving = False
        call = self.supervise("lifespan", body)
        call.on_end(ended)
        try:
            if (context := await entered.get()) is None:
                raise _own_error(call)
            # The other hooks see the context variables that this one set.
            for variable, value in context.items():
                if variable is not adopter:
                    variable.set(value)
            serving = True
            try:
                yield
            finally:
                leave.set()
                try:
                    async with asyncio.timeout(_CLEAN_UP):
                        await call.wait()
                except TimeoutError:
                    _log.error("%s: stopping while %s", self.owner, _age(call))
                if call.error and not self._broken:
                    raise _own_error(call)
        finally:
            await call.stop()

    def problem(self) -> str | None:
        """Which hook holds up work, for /healthz."""
        for call in self._running:
            if call.patience is not None and call.seconds > call.patience:
                return _age(call)
        recent = (text for until, text in self._cut_off.values() if until > time.monotonic())
        return self._broken or next(recent, None)

    def metrics(self, prefix: str, labels: Mapping[str, str]) -> Iterator[Metric]:
        """Three metrics by hook, whose names begin with `prefix`."""
        running = {name: [c for c in self._running if c.name == name] for name in self._slow}

        def by_hook(value: Callable[[str], float]) -> list[tuple[Mapping[str, str], float]]:
            return [({**labels, "hook": name}, value(name)) for name in running]

        yield Metric(
            f"{prefix}_hooks_running",
            "gauge",
            "Calls of a hook that have not returned, awaited or not.",
            by_hook(lambda name: sum(call.seconds > 0 for call in running[name])),
        )
        yield Metric(
            f"{prefix}_hook_longest_running_seconds",
            "gauge",
            "The age of the oldest call of a hook that has not returned.",
            by_hook(lambda name: max((call.seconds for call in running[name]), default=0.0)),
        )
        yield Metric(
            f"{prefix}_slow_hooks_total",
            "counter",
            f"Calls of a hook that ran for over {_call.SLOW:g} s.",
            by_hook(lambda name: self._slow[name] + sum(call.ran_long for call in running[name])),
        )


async def _bracket(
    call: HookCall, manager: Any, between: Callable[[HookCall], Awaitable[None]]
) -> None:
    if inspect.isasyncgen(manager):
        manager = contextlib.asynccontextmanager(lambda steps: steps)(manager)
    elif inspect.isgenerator(manager):
        manager = contextlib.contextmanager(lambda steps: steps)(manager)
    # The hook is shown no exception, or code after a bare `yield` would not run.
    async with contextlib.AsyncExitStack() as stack:
        if isinstance(manager, contextlib.AbstractAsyncContextManager):
            await manager.__aenter__()
            stack.push_async_callback(manager.__aexit__, None, None, None)
        elif isinstance(manager, contextlib.AbstractContextManager):
            await call.in_thread(manager.__enter__)
            stack.push_async_callback(call.in_thread, manager.__exit__, None, None, None)
        await between(call)


def _own_error(call: HookCall) -> Exception:
    cause = call.error and call.error.__cause__
    if isinstance(cause, Exception):
        return cause
    error = HookError(f"{call.title} failed: {call.error}")
    error.__cause__ = cause
    return error


def _age(call: HookCall) -> str:
    return f"{call.title} has been running for {call.seconds:.0f} s"
