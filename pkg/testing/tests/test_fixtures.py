"""The fixtures, in a project of a user's that has no configuration of ours."""

import os
import subprocess
import sys

CONFTEST = """
from kubeletkit.testing import Kubelet

pytest_plugins = ["kubeletkit.testing"]
"""

TESTS = """
import contextlib, sys
import pytest
from kubeletkit.deviceplugin import Device, DevicePlugin

class Widgets(DevicePlugin):
    resource = "example.com/widget"

    def devices(self):
        return [Device("w")]

def test_plain(kubelet):
    kubelet.start(Widgets())
    assert kubelet.allocate("example.com/widget").devices == ["w"]

@pytest.mark.asyncio
async def test_async(async_kubelet):
    await async_kubelet.start(Widgets())
    assert (await async_kubelet.allocate("example.com/widget")).devices == ["w"]

def test_the_cluster_is_imported_late_and_gets_its_options(request, monkeypatch):
    assert "kubeletkit.cluster" not in sys.modules

    @contextlib.asynccontextmanager
    async def pretend(options):
        yield options.node
        print("cluster down")

    monkeypatch.setattr("kubeletkit.cluster.local_cluster", pretend)
    assert request.getfixturevalue("local_cluster") == "builtin"
"""


def test_the_fixtures_serve_plain_and_async_tests_without_a_warning(tmp_path):
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_widgets.py").write_text(TESTS)
    env = {name: text for name, text in os.environ.items() if not name.startswith("PYTEST_")}
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-s", "-W", "error::pytest.PytestAssertRewriteWarning"],
        cwd=tmp_path,
        env=env | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "3 passed" in run.stdout
    assert "cluster down" in run.stdout
    assert "Traceback" not in run.stderr
