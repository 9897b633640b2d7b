"""The caller's side of the supervisor: starting it, asking it, and ending it."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
from pathlib import Path
from typing import Any

from kubeletkit.cluster import _user_environment
from kubeletkit.cluster._errors import ClusterError
from kubeletkit.cluster._process import BEGIN, encode, environment, last_lines, python
from kubeletkit.cluster.folder import Folder
from kubeletkit.cluster.record import Setup
from kubeletkit.internal.linux.processes import Supervised

_STOP_TIMEOUT = 30.0
_DYING_TIMEOUT = 5.0
_MAX_ANSWER = 4 << 20


class NotRunning(ClusterError):
    def __init__(self, folder: Folder) -> None:
        super().__init__(
            f"the cluster in {folder.path} is not running; `kubeletkit cluster up` starts it afresh"
        )


async def launch(setup: Setup, lock: int) -> socket.socket:
    """Starts the cluster, and returns its lifeline once it is ready. A failure leaves nothing."""
    folder = setup.folder
    lifeline, theirs = socket.socketpair()
    lifeline.setblocking(False)
    with theirs:
        supervisor = _spawn_supervisor(folder, theirs.fileno(), lock)
    try:
        _create_pki(setup)
        with contextlib.suppress(ConnectionError):  # Its answer or its log says why it has ended.
            lifeline.send(BEGIN)
        line = b""
        while not line.endswith(b"\n"):
            if not (data := await _receive(lifeline)):
                cause = last_lines(folder.log("supervisor"))
                raise ClusterError(f"the cluster was stopped while it started{cause}")
            line += data
        _decode(line)
    except BaseException:
        lifeline.close()
        supervisor.wait()  # It blocks, so that a second cancellation cannot cut the clean-up short.
        raise
    supervisor.returncode = 0  # It outlives this object, and `end` reaps it.
    return lifeline


async def ask(folder: Folder, path: Path | None = None, /, **request: Any) -> dict[str, Any]:
    """Asks the supervisor, or a component that listens at `path` and speaks as it does."""
    path = path or folder.control_socket
    try:
        reader, writer = await asyncio.open_unix_connection(path, limit=_MAX_ANSWER)
        with contextlib.closing(writer):
            writer.write(encode(request))
            line = await reader.readline()
    except (ConnectionError, FileNotFoundError):
        line = b""
    except OSError as error:
        raise ClusterError(f"cannot reach {path}: {folder.cause(error)}") from None
    if not line:
        raise NotRunning(folder)
    return _decode(line)


def pids(folder: Folder) -> dict[str, int]:
    """Returns the process id of each running component. It blocks briefly."""
    with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(OSError, ValueError):
        connection.settimeout(_STOP_TIMEOUT)
        connection.connect(str(folder.control_socket))
        connection.sendall(encode({"do": "pids"}))
        with connection.makefile("rb") as answer:
            return _decode(answer.readline())
    return {}


async def wait_for_killed(folder: Folder) -> None:
    """Gives the processes of a cluster that was just killed time to end, and so to unlock it."""
    with contextlib.suppress(OSError, ClusterError):
        async with asyncio.timeout(_DYING_TIMEOUT):
            while (lock := folder.try_lock()) is None:
                with contextlib.suppress(NotRunning):
                    await ask(folder, do="pids")
                    return
                await asyncio.sleep(0.01)
            os.close(lock)


async def end(setup: Setup) -> None:
    """Stops the cluster if it runs, and removes what is left of it."""
    folder = setup.folder
    setup.thaw()
    try:
        async with asyncio.timeout(2 * _STOP_TIMEOUT):
            while (lock := folder.try_lock()) is None:
                if not setup.is_current():
                    return
                await _stop_supervisor(folder)
                await asyncio.sleep(0.01)  # Its children are being killed, or it has yet to listen.
    except FileNotFoundError:
        return
    except TimeoutError:
        raise ClusterError(f"a process of the cluster in {folder.path} will not end") from None
    except OSError as error:
        raise ClusterError(f"cannot open {folder.path}: {folder.cause(error)}") from None
    try:
        setup.clean_up()
    finally:
        os.close(lock)


def _create_pki(setup: Setup) -> None:
    from kubeletkit.cluster._handle import pki  # It takes as long to load as the supervisor.

    try:
        pki.create(setup)
    except OSError as error:
        raise ClusterError(f"cannot write to {setup.folder.path}: {error.strerror}") from None


async def _receive(lifeline: socket.socket) -> bytes:
    try:
        return await asyncio.get_running_loop().sock_recv(lifeline, 1 << 16)
    except ConnectionResetError:  # It ended before it had read all that it was sent.
        return b""


def _spawn_supervisor(folder: Folder, lifeline: int, lock: int) -> subprocess.Popen[bytes]:
    with open(folder.log("supervisor"), "ab") as log:
        # A session of its own keeps the terminal's Ctrl-C from killing it before it can tidy up.
        return subprocess.Popen(
            python("kubeletkit.cluster._supervisor", folder.path, lifeline, lock),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env=environment() | _user_environment.pack(),
            pass_fds=(lifeline, lock),
            start_new_session=True,
            umask=0o022,
        )


async def _stop_supervisor(folder: Folder) -> None:
    with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(OSError):
        connection.setblocking(False)
        connection.connect(str(folder.control_socket))
        await Supervised.serving(connection).stop(grace=_STOP_TIMEOUT)


def _decode(line: bytes) -> dict[str, Any]:
    answer: dict[str, Any] = json.loads(line)
    if "error" in answer:
        raise ClusterError(answer["error"])
    return answer
