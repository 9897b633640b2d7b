"""The wrong calls of `kubeletkit e2e`. Runs that need a cluster are in e2e/tests."""

import os
import subprocess
import sys


def e2e(*argv, cwd):
    command = [sys.executable, "-P", "-m", "kubeletkit.cli", "e2e", *argv]
    environment = os.environ | {"PYTEST_ADDOPTS": "--no-such-flag"}
    environment.pop("XML_OUTPUT_FILE", None)
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def test_an_unknown_case_is_a_wrong_call_whatever_the_working_directory_holds(tmp_path):
    for name in ("conftest.py", "pytest.ini", "pyproject.toml", "tox.ini", "test_x.py"):
        (tmp_path / name).write_text("not what its name says [")
    before = sorted(tmp_path.iterdir())
    done = e2e("device_plugin_multiple", "--only", "DP-1,DP-9", cwd=tmp_path)
    assert done.returncode == 2
    assert "no case matches DP-9; the cases are DP-1, DP-2, DP-3\n" in done.stderr
    assert done.stdout == ""
    assert sorted(tmp_path.iterdir()) == before


def test_a_file_that_cannot_be_loaded_is_shown_with_its_error(tmp_path):
    (tmp_path / "mine.py").write_text("import no_such_module\n")
    done = e2e("mine.py", cwd=tmp_path)
    assert done.returncode == 1
    assert "no_such_module" in done.stderr


def test_a_missing_kubeconfig_is_one_sentence(tmp_path):
    own = ["--kubeconfig", "absent", "--node-name", "n", "--image", "i"]
    done = e2e("device_plugin_multiple", *own, cwd=tmp_path)
    assert done.returncode != 0
    assert "absent" in done.stderr
    assert len(done.stderr.splitlines()) == 1
