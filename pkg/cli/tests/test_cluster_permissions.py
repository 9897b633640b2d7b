"""A folder that the user may not read or write gets a sentence, from every cluster command."""

import ctypes
import os
import socket
import subprocess
import sys

import pytest

from kubeletkit.cluster import ClusterError, ClusterOptions
from kubeletkit.cluster.folder import Folder
from kubeletkit.cluster.record import PORTS, Setup

ACTIONS = ["status", "down", "restart-node", "feature-gates", "load image.tar"]

# `up` gets as far as the folder, with nothing installed.
MAIN = """
import os
from kubeletkit.cli import main
from kubeletkit.cluster import programs

async def installed(options):
    return {}

if "KUBELETKIT_CACHE" not in os.environ:
    programs.find_programs = installed
main()
"""


def obey_permissions():
    """Takes DAC_OVERRIDE and DAC_READ_SEARCH from the next program, should it run as root."""
    for capability in (1, 2):
        ctypes.CDLL(None).prctl(24, capability, 0, 0, 0)  # PR_CAPBSET_DROP


def start(action, folder, **env):
    return subprocess.Popen(
        [sys.executable, "-c", MAIN, "cluster", *action.split(), f"--dir={folder}"],
        env={"PYTHONPATH": os.pathsep.join(sys.path), **env},
        preexec_fn=obey_permissions,
        stderr=subprocess.PIPE,
        text=True,
    )


def complaint(process):
    (line,) = process.communicate()[1].splitlines()
    assert process.returncode in (1, 2)
    assert line.startswith("kubeletkit: cannot "), line
    return line


@pytest.fixture
def folder(short_tmp):
    """What a cluster leaves when it is killed."""
    folder = Folder(short_tmp / "state/cluster")
    folder.path.mkdir(parents=True)
    setup = Setup(
        id="0123456789abcdef",
        folder=folder,
        options=ClusterOptions(),
        kubernetes_version="1.34.3",
        programs=dict.fromkeys(
            ("etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager", "crun"), "/x"
        ),
        ports=dict.fromkeys(PORTS, 1),
        cgroups={},
        on_overlay=False,
        keep_folder=False,
    )
    folder.claim(setup.to_json())
    return folder


@pytest.mark.parametrize("action", ["up", *ACTIONS])
def test_a_folder_that_cannot_be_entered(folder, action):
    folder.path.chmod(0)
    assert str(folder.path) in complaint(start(action, folder.path))


def test_down_does_not_take_a_folder_that_it_cannot_see_for_gone(folder):
    folder.path.parent.chmod(0)
    assert "Permission denied" in complaint(start("down", folder.path))


def test_a_closed_folder_of_another_user_is_called_that(folder, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    owner = os.geteuid()
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: owner + 1)
        patch.setattr(os, "open", refuse)
        with pytest.raises(ClusterError, match=f"belongs to user {owner}; be that user"):
            folder.read()


def test_up_in_a_read_only_state_folder(short_tmp):
    short_tmp.chmod(0o500)
    assert "Permission denied" in complaint(start("up", short_tmp / "kubeletkit/cluster"))


@pytest.mark.parametrize("mode", [0, 0o500])
def test_up_with_a_cache_that_cannot_be_written(short_tmp, mode):
    (cache := short_tmp / "cache").mkdir(mode)
    up = start("up", short_tmp / "cluster", KUBELETKIT_CACHE=str(cache))
    assert "set KUBELETKIT_CACHE" in complaint(up)


def test_down_in_a_read_only_folder_keeps_the_record_for_another_try(folder):
    folder.path.chmod(0o500)
    assert "cannot delete" in complaint(start("down", folder.path))
    assert folder.record.exists()


@pytest.mark.parametrize("action", ["status", "restart-node"])
def test_a_control_socket_that_cannot_be_reached(folder, action):
    folder.control_socket.parent.chmod(0)
    assert "control.sock: Permission denied" in complaint(start(action, folder.path))


def test_load_into_a_read_only_folder(folder):
    folder.images.chmod(0o500)
    with socket.create_server(str(folder.control_socket), family=socket.AF_UNIX) as supervisor:
        supervisor.settimeout(120)
        load = start("load image.tar", folder.path)
        with supervisor.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(b'{"node": 1}\n')
        assert f"{folder.images}: Permission denied" in complaint(load)
