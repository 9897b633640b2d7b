"""Starts pytest so that nothing in the working directory or the environment changes the run."""

import contextlib
import io
import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

import pytest

from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.e2e.runner import catalog
from kubeletkit.e2e.runner.plugin import ScenarioPlugin
from kubeletkit.e2e.runner.results import Report
from kubeletkit.e2e.settings import Settings

INTERRUPTED = 130


def launch(
    files: Sequence[Path], settings: Settings, only: Collection[str] = (), junit: Path | None = None
) -> int:
    """Run the scenarios in `files`, print the report, and return the exit status."""
    report = Report(sys.stdout)
    plugin = ScenarioPlugin(settings, report, only)
    root = os.path.commonpath(
        [catalog.SUITES if path.is_relative_to(catalog.SUITES) else path.parent for path in files]
    )
    arguments = [
        *("-c", os.devnull, f"--rootdir={root}", f"--confcutdir={root}", "--noconftest"),
        *("--import-mode=importlib", "-o", "consider_namespace_packages=true"),
        *("-o", "verbosity_assertions=2", "-o", "junit_suite_name=kubeletkit"),
        *("-p", "no:cacheprovider", "-p", "no:logging", "--capture=no", "--color=no"),
        *([f"--junit-xml={junit}"] if junit else []),
        *map(str, files),
    ]
    pytests_own_output = io.StringIO()
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(pytests_own_output):
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        patch.delenv("PYTEST_ADDOPTS", raising=False)
        patch.delenv("PYTEST_PLUGINS", raising=False)
        status = pytest.main(arguments, plugins=[_Helpers(), plugin])
    report.finish()
    if plugin.error:
        raise plugin.error
    if status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        return int(status)
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        raise UsageError("those files declare no scenario")
    if "KeyboardInterrupt" in pytests_own_output.getvalue():
        return INTERRUPTED
    print(pytests_own_output.getvalue(), file=sys.stderr)
    raise KubeletKitError("the scenarios could not be loaded; pytest's account is above")


class _Helpers:
    def pytest_configure(self) -> None:
        # Helper modules beside the suites get pytest's account of a failed `assert` too.
        pytest.register_assert_rewrite("kubeletkit.e2e.suites")
