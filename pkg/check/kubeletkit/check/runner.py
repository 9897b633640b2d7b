"""What a check is, and how a list of them is run."""

import asyncio
import contextlib
import contextvars
import enum
import math
import re
import time
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import grpc

from kubeletkit.core import UsageError
from kubeletkit.internal.rpc import describe
from kubeletkit.internal.tasks import being_cancelled

T = TypeVar("T")

_MAX_TEXT = 2000
_awaited: contextvars.ContextVar[list[str]] = contextvars.ContextVar("awaited")
_deadline: contextvars.ContextVar[float] = contextvars.ContextVar("deadline")


class Outcome(enum.StrEnum):
    PASS = "PASS"
    FAIL = "FAIL"
    WARN = "WARN"
    """Advice that was not followed. It does not fail the run."""
    SKIP = "SKIP"


class Failure(Exception):
    """The program neglects the duty being checked. The text says what was seen.

    `fix` takes the place of the check's own, for a cause that needs another remedy.
    """

    def __init__(self, seen: object, *, fix: str = "") -> None:
        super().__init__(seen)
        self.fix = fix


class Advice(Failure):
    """Like Failure, but only a warning, even in a requirement."""


class Crash(Failure):
    """The program died. That fails the run, even in a check that is only advice."""


class Blocked(Exception):
    """The check cannot be made. It is skipped if a failure explains why, and fails otherwise."""


class Skip(Exception):
    """The duty does not apply to this program. The text says why."""


class Fixture(Protocol):
    """The program under test, with whatever plays its surroundings."""

    def last_lines(self) -> Sequence[str]:
        """The end of the program's output."""

    def check_alive(self) -> None:
        """Raise Crash if the program has ended unasked since this was last called."""


F = TypeVar("F", bound=Fixture)
Body = Callable[[F], Awaitable[str | None]]


@dataclass(frozen=True)
class Check(Generic[F]):
    """One duty. `body` returns, perhaps with a note, or raises one of the exceptions above."""

    id: str
    title: str
    required: bool
    consequence: str
    fix: str
    body: Body[F]


def requirement(id_: str, title: str, *, then: str, fix: str) -> Callable[[Body[F]], Check[F]]:
    """Make a function a check. `then` is what a real kubelet does when the duty is neglected."""
    return lambda body: Check(id_, title, True, then, fix, body)


def advice(id_: str, title: str, *, then: str, fix: str) -> Callable[[Body[F]], Check[F]]:
    """Like `requirement`, for a duty that a working program may neglect."""
    return lambda body: Check(id_, title, False, then, fix, body)


@dataclass(frozen=True)
class Result:
    """`seen` and `output` come from the program, and are not safe to print as they are."""

    id: str
    title: str
    outcome: Outcome
    seconds: float
    seen: str = ""
    consequence: str = ""
    fix: str = ""
    output: Sequence[str] = ()

    def explanation(self) -> list[str]:
        """The lines that tell a person about a failure or a warning."""
        parts = {"Seen": self.seen, "A kubelet": self.consequence, "Fix": self.fix}
        lines = [f"{label + ':':<11}{text}" for label, text in parts.items() if text]
        return lines + [f"{'' if n else 'Output:':<11}{text}" for n, text in enumerate(self.output)]


def collect(*modules: types.ModuleType) -> list[Check[Any]]:
    """The checks that the modules define, in the order in which they are written."""
    return [each for module in modules for each in vars(module).values() if isinstance(each, Check)]


def select(
    checks: Sequence[Check[F]], only: Collection[str] = (), skip: Collection[str] = ()
) -> list[Check[F]]:
    """The checks to run, in their own order. Raises UsageError for an unknown ID."""
    known = [check.id for check in checks]
    if unknown := [id_ for id_ in (*only, *skip) if id_ not in known]:
        raise UsageError(f"there is no check {unknown[0]!r}; choose from {', '.join(known)}")
    chosen = [check for check in checks if check.id in (only or known) and check.id not in skip]
    if not chosen:
        raise UsageError("--only and --skip leave no check to run")
    return chosen


@contextlib.contextmanager
def awaiting(what: str) -> Iterator[None]:
    """Name what the block waits for, in case the check's time runs out there."""
    try:
        yield
    except asyncio.CancelledError:
        _awaited.get([]).append(what)
        raise


def time_left() -> float:
    """How long the running check can still wait, and have a moment left to say what it saw."""
    return (_deadline.get(math.inf) - time.monotonic()) * 0.9


class CallFailure(Failure):
    """The program answered a call with an error."""


async def answer(what: str, call: Awaitable[T]) -> T:
    """The reply to a gRPC call. Anything else is a Failure that starts with `what`."""
    try:
        with awaiting(f"the answer to {what}"):
            reply = await call
    except grpc.aio.AioRpcError as error:
        raise CallFailure(f"{what} failed: {describe(error)}") from None
    except asyncio.CancelledError:
        if being_cancelled():
            raise
        raise Failure(f"the connection was lost during {what}") from None
    if reply is None:
        raise Failure(f"the answer to {what} is not a valid message")
    return reply


async def run_checks(
    checks: Sequence[Check[F]], fixture: F, timeout: float
) -> AsyncIterator[Result]:
    """Run each check in turn, for `timeout` seconds at most."""
    failed = False
    for check in checks:
        result = await _run(check, fixture, timeout, explained=failed)
        failed |= result.outcome is Outcome.FAIL
        yield result


async def _run(check: Check[F], fixture: F, timeout: float, *, explained: bool) -> Result:
    began = time.monotonic()

    def result(outcome: Outcome, seen: object, *, fix: str = "") -> Result:
        return Result(
            check.id,
            check.title,
            outcome,
            time.monotonic() - began,
            str(seen or "")[:_MAX_TEXT],
            check.consequence if fix else "",
            fix,
            fixture.last_lines() if outcome is Outcome.FAIL else (),
        )

    try:
        return result(Outcome.PASS, await _run_body(timeout, check, fixture))
    except Skip as reason:
        return result(Outcome.SKIP, reason)
    except Blocked as reason:
        return result(Outcome.SKIP if explained else Outcome.FAIL, reason)
    except Failure as failure:
        fatal = isinstance(failure, Crash) or (check.required and not isinstance(failure, Advice))
        outcome = Outcome.FAIL if fatal else Outcome.WARN
        return result(outcome, failure, fix=failure.fix or check.fix)


async def _run_body(timeout: float, check: Check[F], fixture: F) -> str | None:
    awaited: list[str] = []
    _awaited.set(awaited)
    running = _deadline.set(time.monotonic() + timeout)
    try:
        async with _timeout(timeout):
            note = await check.body(fixture)
    except TimeoutError:
        what = awaited[0] if awaited else "the program"
        raise Failure(f"gave up after {timeout:g} s of waiting for {what}") from None
    except Failure as failure:
        # A program's sockets close before its exit is reported, so a lost connection waits longer.
        lost = re.search("code = Unavailable|connection was lost", str(failure))
        for _ in range(30 if lost else 1):
            await asyncio.sleep(0.1)
            try:
                fixture.check_alive()
            except Crash as crash:
                raise Crash(f"{failure}; {crash}", fix=failure.fix) from None
        raise
    finally:
        _deadline.reset(running)
    fixture.check_alive()
    return note


@contextlib.asynccontextmanager
async def _timeout(seconds: float) -> AsyncIterator[None]:
    """Expires one turn of the loop late, so that a wait of `time_left` always ends first."""
    async with asyncio.timeout(None) as limit:
        timer = asyncio.get_running_loop().call_later(seconds, limit.reschedule, 0)
        try:
            yield
        finally:
            timer.cancel()
