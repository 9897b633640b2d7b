"""The pytest plugin that collects scenarios and takes their results from the engine."""

from collections.abc import Collection, Generator, Iterable, Sequence
from pathlib import Path
from typing import Any

import pytest

from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.e2e.harness.scenario import Scenario, ScenarioTable
from kubeletkit.e2e.runner.catalog import selects, suite_of
from kubeletkit.e2e.runner.engine import Engine
from kubeletkit.e2e.runner.results import Outcome, Report, Result
from kubeletkit.e2e.settings import Settings
from kubeletkit.internal.text import printable


class ScenarioItem(pytest.Item):
    def __init__(self, *, scenario: Scenario, plugin: "ScenarioPlugin", **options: Any) -> None:
        super().__init__(**options)
        self.scenario = scenario
        self.result: Result | None = None
        self._plugin = plugin

    def runtest(self) -> None:
        result = self.result = self._plugin.result(self)
        self.user_properties += [("note", note) for note in result.notes]
        match result.outcome:
            case Outcome.FAILED:
                pytest.fail(
                    printable(f"{result.reason}\n\n{result.evidence}", keep="\n\t"), pytrace=False
                )
            case Outcome.SKIPPED:
                pytest.skip(result.reason)
            case Outcome.KNOWN_FAULT:
                pytest.xfail(result.reason)
            case Outcome.PARTIAL:
                self.user_properties.append(("partly skipped", result.reason))
                pytest.skip(f"partly skipped: {result.reason}")

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class ScenarioPlugin:
    """Runs scenarios in any pytest session, before its ordinary tests.

    With a `report`, the session is ours: it is told each result, and ordinary tests are dropped.
    """

    def __init__(
        self, settings: Settings, report: Report | None = None, only: Collection[str] = ()
    ) -> None:
        self.error: KubeletKitError | None = None
        self._settings = settings
        self._report = report
        self._only = only
        self._engine: Engine | None = None
        self._scenarios: Sequence[Scenario] = ()

    def result(self, item: ScenarioItem) -> Result:
        self._engine = self._engine or Engine(self._settings, self._scenarios)
        try:
            result = self._engine.result(item.scenario)
            if self._report:
                self._report.add(suite_of(item.path), item.name, result)
            if item.scenario is self._scenarios[-1]:
                self.pytest_sessionfinish()
        except KubeletKitError as error:
            self.error = error
            pytest.exit(str(error), returncode=1)
        except Exception as error:
            self.error = KubeletKitError(f"the run broke off: {type(error).__name__}: {error}")
            item.session.shouldfail = str(self.error)
            raise
        return result

    def pytest_pycollect_makeitem(
        self, collector: pytest.Collector, obj: object
    ) -> list[ScenarioItem] | None:
        if not isinstance(obj, Scenario | ScenarioTable):
            return None
        declared: Iterable[Scenario] = [obj] if isinstance(obj, Scenario) else obj.scenarios
        return [
            ScenarioItem.from_parent(
                collector, name=f"{scenario.id} {scenario.title}", scenario=scenario, plugin=self
            )
            for scenario in declared
        ]

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        ours = [item for item in items if isinstance(item, ScenarioItem)]
        others = [] if self._report else [item for item in items if item not in ours]
        ids = [item.scenario.id for item in ours]
        unknown = [word for word in self._only if not any(selects(word, id) for id in ids)]
        if unknown:
            self.error = UsageError(
                f"--only: no case matches {', '.join(unknown)}; the cases are {', '.join(ids)}"
            )
            ours = []
        elif self._only:
            ours = [i for i in ours if any(selects(word, i.scenario.id) for word in self._only)]
        self._scenarios = [item.scenario for item in ours]
        items[:] = [*ours, *others]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # pytest timed its own wait, which for cases that overlap is not how long they took.
        if call.when == "call" and isinstance(item, ScenarioItem) and item.result:
            report.duration = item.result.seconds
        return report

    def pytest_sessionfinish(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            engine.close()
