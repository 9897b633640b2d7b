"""Runs scenarios on one node and one event loop, independent ones side by side.

pytest asks for one result at a time, in order. The loop turns while it waits for any of them, so
cases further down the list make progress too.
"""

import asyncio
import itertools
import sys
import time
import traceback
from collections.abc import Awaitable, Iterator, Sequence
from dataclasses import replace

from kubeletkit.e2e.harness import evidence
from kubeletkit.e2e.harness.case import Case
from kubeletkit.e2e.harness.node import Node, open_node
from kubeletkit.e2e.harness.scenario import Scenario, Skip
from kubeletkit.e2e.harness.versions import KnownFaultSeen
from kubeletkit.e2e.harness.waiting import patience_factor
from kubeletkit.e2e.runner.results import Outcome, Result
from kubeletkit.e2e.settings import Settings, Temporary
from kubeletkit.internal.tasks import being_cancelled
from kubeletkit.internal.tasks.program import on_stop_signal


def batches(scenarios: Sequence[Scenario]) -> Iterator[list[Scenario]]:
    """The scenarios in order, with parallel neighbours together and the others alone."""
    for parallel, run in itertools.groupby(scenarios, lambda scenario: scenario.parallel):
        if parallel:
            yield list(run)
        else:
            yield from ([scenario] for scenario in run)


def clusters(
    settings: Settings, scenarios: Sequence[Scenario]
) -> Iterator[tuple[Settings, Sequence[Scenario]]]:
    """The scenarios in order, with the neighbours that can share a cluster together."""
    if not isinstance(where := settings.where, Temporary):
        yield settings, scenarios
        return
    for shape, run in itertools.groupby(scenarios, lambda scenario: scenario.cluster):
        yield replace(settings, where=replace(where, shape=shape)), list(run)


class Engine:
    def __init__(self, settings: Settings, scenarios: Sequence[Scenario]) -> None:
        self._settings = settings
        self._scenarios = scenarios
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        loop = self._runner.get_loop()
        self._results: dict[Scenario, asyncio.Future[Result]] = {
            scenario: loop.create_future() for scenario in scenarios
        }
        self._main = loop.create_task(self._run_all())
        on_stop_signal(loop, lambda _: self._interrupt())

    def result(self, scenario: Scenario) -> Result:
        """Block until the scenario has ended.

        Raises KeyboardInterrupt after a signal, once everything is cleaned up, and whatever kept
        the node from starting.
        """
        wanted = self._results[scenario]
        self._runner.run(_first_of(wanted, self._main))
        if not wanted.done():
            if self._main.cancelled():
                raise KeyboardInterrupt
            self._main.result()
        return wanted.result()

    def close(self) -> None:
        """Stop the cases still running, if any, and release the node."""
        finished = all(result.done() for result in self._results.values())
        try:
            if not finished and not self._main.cancelling():
                self._main.cancel()
            self._runner.run(_first_of(self._main))
            # An error before the last result was already raised by `result`.
            if finished and not self._main.cancelled():
                self._main.result()
        finally:
            self._runner.close()

    def _interrupt(self) -> None:
        if not self._main.cancelling():
            self._main.cancel()
            print("Interrupted: cleaning up.", file=sys.stderr)

    async def _run_all(self) -> None:
        patience_factor.set(self._settings.patience)
        slots = asyncio.Semaphore(self._settings.parallel)

        async def run(scenario: Scenario, node: Node) -> None:
            async with slots:
                self._results[scenario].set_result(await run_case(scenario, node))

        for settings, scenarios in clusters(self._settings, self._scenarios):
            async with open_node(settings) as node:
                print(f"Node {node.name}: {node.summary}", file=sys.stderr)
                for batch in batches(scenarios):
                    async with asyncio.TaskGroup() as group:
                        for scenario in batch:
                            group.create_task(run(scenario, node))


async def _first_of(*futures: "asyncio.Future[Result] | asyncio.Task[None]") -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


async def run_case(scenario: Scenario, node: Node) -> Result:
    """Run one scenario and clean up after it, also when cancelled. Never raises its failure."""
    started = time.monotonic()
    case = Case(node, scenario.id, scenario.security)
    try:
        result = await _attempt(scenario, case)
    finally:
        discarded = node.target.temporary and being_cancelled()
        problems = await _uninterrupted(case.close(tidy=not discarded))
    if problems and result.outcome is Outcome.FAILED:
        result = replace(result, evidence="\n\n".join([result.evidence, *problems]))
    elif problems:
        result = Result(Outcome.FAILED, reason="\n".join(problems))
    return replace(result, seconds=time.monotonic() - started, notes=case.notes)


async def _uninterrupted(work: Awaitable[list[str]]) -> list[str]:
    closing = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(closing)
    except asyncio.CancelledError:
        await closing
        raise


async def _attempt(scenario: Scenario, case: Case) -> Result:
    deadline = asyncio.timeout(scenario.timeout * patience_factor.get() + 4 * case.hold_seconds)
    try:
        async with deadline:
            for need in scenario.needs:
                if missing := await need(case.node):
                    raise Skip(missing)
            await case.open()
            await scenario.body(case)
    except Skip as skip:
        return Result(Outcome.SKIPPED, reason=str(skip))
    except KnownFaultSeen as seen:
        return Result(Outcome.KNOWN_FAULT, reason=str(seen))
    except Exception as error:
        reason = "the case ran out of time" if deadline.expired() else _reason(error)
        if case.failed_step:
            reason = f'at "{case.failed_step}": {reason}'
        shown = error.__cause__ if deadline.expired() and error.__cause__ else error
        found = "\n\n".join([_where(shown), await evidence.collect(case)])
        return Result(Outcome.FAILED, reason=reason, evidence=found)
    if case.unchecked:
        reason = "; ".join(f"{what} not checked: {why}" for what, why in case.unchecked.items())
        return Result(Outcome.PARTIAL, reason=reason)
    return Result(Outcome.PASSED)


def _reason(error: Exception) -> str:
    if isinstance(error, AssertionError):
        return str(error) or "an assertion failed"
    return f"{type(error).__name__}: {error}"


def _where(error: BaseException) -> str:
    """The traceback; for an expectation that was not met, only the scenario's own lines."""
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, AssertionError | asyncio.CancelledError):
        plumbing = ("/e2e/harness/", "/e2e/runner/", "/asyncio/", "/contextlib.py")
        own = [frame for frame in frames if not any(part in frame.filename for part in plumbing)]
        return "".join(traceback.format_list(own)).rstrip()
    return "".join(traceback.format_exception(error)).rstrip()
