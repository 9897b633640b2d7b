"""Declaring scenarios, and the ways in which one can end other than by passing or failing."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, TypeVar

from kubeletkit.core import UsageError

if TYPE_CHECKING:
    from kubeletkit.e2e.harness.case import Case
    from kubeletkit.e2e.harness.needs import Need

Security = Literal["privileged", "baseline", "restricted"]
Version = tuple[int, int]


def parse_version(text: str) -> Version:
    """The major and minor number of a version such as `v1.34.3+k3s1`."""
    match = re.match(r"v?([0-9]{1,4})\.([0-9]{1,4})", text)
    if not match:
        raise UsageError(f"{text!r} is not a Kubernetes version such as v1.34.3")
    return int(match[1]), int(match[2])


class Skip(Exception):
    """Raise it to skip the case. The message says what is missing."""


@dataclass(frozen=True)
class KnownFault:
    """A fault of the kubelets from version `since` up to, but not including, `fixed_in`.

    `symptom` is a regular expression that the failure must match, so that an unrelated failure
    of the same step is not excused.
    """

    what: str
    fixed_in: str
    since: str = "1.0"
    symptom: str = ""

    def affects(self, version: Version) -> bool:
        return parse_version(self.since) <= version < parse_version(self.fixed_in)

    def explains(self, failure: AssertionError) -> bool:
        return re.search(self.symptom, str(failure)) is not None


class KnownFaultSeen(Exception):
    """Ends a case whose step failed just as this kubelet's version is known to."""


@dataclass(frozen=True, eq=False)
class Scenario:
    id: str
    title: str
    body: Callable[[Case], Awaitable[None]]
    needs: Sequence[Need] = ()
    parallel: bool = False
    security: Security = "privileged"
    timeout: float = 900


@dataclass(frozen=True)
class ScenarioTable:
    scenarios: Sequence[Scenario]


def scenario(
    id: str,
    title: str,
    *,
    needs: Sequence[Need] = (),
    parallel: bool = False,
    security: Security = "privileged",
    timeout: float = 900,
) -> Callable[[Callable[[Case], Awaitable[None]]], Scenario]:
    """Declare `async def test_x(case)` as a scenario.

    A case has the node to itself unless it is `parallel`: those run beside their parallel
    neighbours. `security` is its namespace's pod security level.
    """
    return lambda body: Scenario(id, title, body, needs, parallel, security, timeout)


class Row(Protocol):
    """A line of a table of cases. It may also have `needs`, which add to the table's."""

    @property
    def id(self) -> str: ...

    @property
    def title(self) -> str: ...


R = TypeVar("R", bound=Row)


def scenarios(
    rows: Iterable[R],
    *,
    needs: Sequence[Need] = (),
    parallel: bool = False,
    security: Security = "privileged",
    timeout: float = 900,
) -> Callable[[Callable[[Case, R], Awaitable[None]]], ScenarioTable]:
    """Declare `async def test_x(case, row)` as one scenario for each row."""

    def declare(body: Callable[[Case, R], Awaitable[None]]) -> ScenarioTable:
        def one(row: R) -> Scenario:
            all_needs = (*needs, *getattr(row, "needs", ()))
            return Scenario(
                row.id,
                row.title,
                lambda case: body(case, row),
                all_needs,
                parallel,
                security,
                timeout,
            )

        return ScenarioTable([one(row) for row in rows])

    return declare
