"""What every test in this repository gets. pyproject.toml loads it as a pytest plugin."""

import asyncio
import inspect
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import hypothesis
import pytest
import pytest_asyncio

# gRPC and aiohttp finish closing in tasks of their own, just after close() has returned.
_WIND_DOWN_SECONDS = 2.0

hypothesis.settings.register_profile(
    "kubeletkit",
    derandomize=True,
    deadline=None,
    database=None,
    # The only health check that depends on how busy the machine is.
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("kubeletkit")


@pytest.fixture
def short_tmp() -> Iterator[Path]:
    """An empty folder for sockets, whose paths are limited to 107 bytes.

    Under Bazel, `tmp_path` alone is longer than that.
    """
    parent = "/tmp" if os.access("/tmp", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="kk", dir=parent) as folder:
        yield Path(folder).resolve()


@pytest.fixture
def released(request: pytest.FixtureRequest, short_tmp: Path) -> Path:
    """A copy of the files that release 68e12c3 wrote, kept in a folder beside the test."""
    source = request.path.with_name("68e12c3")
    shutil.copytree(source, short_tmp, dirs_exist_ok=True, copy_function=shutil.copyfile)
    return short_tmp


@pytest.fixture(autouse=True)
def _check_async_tests(request: pytest.FixtureRequest) -> None:
    """Being set up first, the check is torn down after the test's own fixtures."""
    marker = request.node.get_closest_marker("asyncio")
    shares_its_loop = marker is not None and marker.kwargs.get("loop_scope") not in {
        None,
        "function",
    }
    if inspect.iscoroutinefunction(request.function) and not shares_its_loop:
        request.getfixturevalue("_no_leaked_tasks")


@pytest_asyncio.fixture
async def _no_leaked_tasks() -> AsyncIterator[None]:
    yield
    leaked = asyncio.all_tasks() - {asyncio.current_task()}
    if leaked:
        _, leaked = await asyncio.wait(leaked, timeout=_WIND_DOWN_SECONDS)
    if leaked:
        tasks = "".join(sorted(f"\n  {task!r}" for task in leaked))
        pytest.fail(f"the test left tasks running:{tasks}", pytrace=False)
