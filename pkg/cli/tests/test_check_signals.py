import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

# It says where its kubelet root is, and stays until it is killed.
PROGRAM = """
import os, socket, sys
with socket.socket(socket.AF_UNIX) as test:
    test.connect(sys.argv[1])
    test.sendall(os.environ["KUBELET_ROOT"].encode())
    test.recv(1)
"""


def interrupt(folder, *numbers, hangup=signal.SIG_DFL):
    """Signals a running check. Returns its exit status, once nothing of it is left."""
    check = ["check", "device-plugin", "--no-namespaces", "--timeout=10m"]
    program = [sys.executable, "-c", PROGRAM, folder / "s"]

    def set_signals():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, hangup)

    with (
        socket.create_server(str(folder / "s"), family=socket.AF_UNIX) as server,
        subprocess.Popen(
            [sys.executable, "-m", "kubeletkit.cli", *check, "--", *program],
            env={"PYTHONPATH": os.pathsep.join(sys.path)},
            preexec_fn=set_signals,
            stderr=subprocess.PIPE,
        ) as checker,
    ):
        server.settimeout(120)
        with server.accept()[0] as connection:
            root = Path(connection.recv(4096).decode())
            assert root.is_dir()
            for number in numbers:
                checker.send_signal(number)
            assert b"Traceback" not in checker.communicate()[1]
            assert connection.recv(1, socket.MSG_DONTWAIT) == b""
    assert not root.parent.exists()
    return checker.returncode


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT])
def test_a_stop_signal_leaves_no_folder_and_no_process(short_tmp, number):
    assert interrupt(short_tmp, number) == 128 + number


def test_a_second_signal_does_not_cut_the_clean_up_short(short_tmp):
    assert interrupt(short_tmp, signal.SIGHUP, signal.SIGTERM) - 128 in (1, 15)


def test_under_nohup_a_hangup_is_ignored(short_tmp):
    status = interrupt(short_tmp, signal.SIGHUP, signal.SIGTERM, hangup=signal.SIG_IGN)
    assert status == 128 + signal.SIGTERM
