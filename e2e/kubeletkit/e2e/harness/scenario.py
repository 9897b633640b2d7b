"""Declaring scenarios, one at a time or as a table."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from kubeletkit.e2e.harness.case import Case, Security
from kubeletkit.e2e.harness.needs import Need
from kubeletkit.e2e.settings import Shape

_PLAIN = Shape()


class Skip(Exception):
    """Raise it to skip the case. The message says what is missing."""


@dataclass(frozen=True, eq=False)
class Scenario:
    id: str
    title: str
    body: Callable[[Case], Awaitable[None]]
    needs: Sequence[Need] = ()
    parallel: bool = False
    security: Security = "privileged"
    timeout: float = 900
    cluster: Shape = _PLAIN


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
    cluster: Shape = _PLAIN,
) -> Callable[[Callable[[Case], Awaitable[None]]], Scenario]:
    """Declare `async def test_x(case)` as a scenario.

    A case has the node to itself unless it is `parallel`: those run beside their parallel
    neighbours. `security` is its namespace's pod security level. Neighbours with the same
    `cluster` share a new one of that shape. A running cluster is taken as it is, so the case
    declares its `needs` too.
    """
    return lambda body: Scenario(id, title, body, needs, parallel, security, timeout, cluster)


class Row(Protocol):
    """A line of a table of cases. It may also have `needs`, which add to the table's."""

    @property
    def id(self) -> str: ...

    @property
    def title(self) -> str: ...


R = TypeVar("R", bound=Row)


def scenarios(
    rows: Iterable[R], *, needs: Sequence[Need] = (), **options: Any
) -> Callable[[Callable[[Case, R], Awaitable[None]]], ScenarioTable]:
    """Declare `async def test_x(case, row)` as one `scenario`, with these options, for each row."""

    def one(body: Callable[[Case, R], Awaitable[None]], row: R) -> Scenario:
        all_needs = (*needs, *getattr(row, "needs", ()))
        return Scenario(row.id, row.title, lambda case: body(case, row), all_needs, **options)

    return lambda body: ScenarioTable([one(body, row) for row in rows])
