"""The supervisor: `python -m kubeletkit.cluster._supervisor FOLDER LIFELINE_FD LOCK_FD`.

It starts the cluster and reports the outcome on the lifeline, a socket that its starter holds. It
takes the cluster down when that closes without a `LET_GO`, on a signal, or if its folder is gone.

Requests arrive on the control socket, one line of JSON a connection, and get one line back. A
supervisor may outlive an upgrade, so a request can gain keys but never change its meaning.
"""

import asyncio
import contextlib
import dataclasses
import json
import logging
import socket
import sys
from pathlib import Path
from typing import Any

from kubeletkit.cluster import _user_environment
from kubeletkit.cluster._options import FIRST_NODE, ClusterOptions
from kubeletkit.cluster._process import BEGIN, LET_GO, encode
from kubeletkit.cluster._supervisor.pulls import serve_pulls
from kubeletkit.cluster._supervisor.supervisor import Supervisor
from kubeletkit.cluster.folder import Folder
from kubeletkit.cluster.record import Setup
from kubeletkit.core import KubeletKitError
from kubeletkit.internal import relay
from kubeletkit.internal.linux import adopt_orphans
from kubeletkit.internal.linux.namespaces import become_root
from kubeletkit.internal.tasks import Tasks
from kubeletkit.internal.tasks.program import log_to_stderr, on_stop_signal

_log = logging.getLogger(__name__)

_FOLDER_CHECK_INTERVAL = 2.0


class _Daemon:
    def __init__(self, setup: Setup, lock: int) -> None:
        self._setup = setup
        self._lock = lock
        self._user_environment = _user_environment.take()
        self._supervisor = Supervisor(setup, lock)
        self._turn = asyncio.Lock()
        self._ending = asyncio.Event()

    async def run(self, lifeline: socket.socket) -> None:
        on_stop_signal(asyncio.get_running_loop(), lambda _: self._ending.set())
        reader, writer = await asyncio.open_connection(sock=lifeline)
        listener = relay.unix_listener(self._setup.folder.control_socket)
        async with (
            self._supervisor.running(),
            relay.serve(listener, self._serve),
            Tasks() as tasks,
        ):
            tasks.spawn(serve_pulls(self._setup.folder, self._lock, self._user_environment))
            tasks.spawn(self._start(writer))
            tasks.spawn(self._watch_lifeline(reader))
            tasks.spawn(self._watch_folder())
            await self._ending.wait()

    async def _start(self, lifeline: asyncio.StreamWriter) -> None:
        answer = await self._answer({"do": "start"})
        _log.info("started: %s", answer.get("error", "ready"))
        lifeline.write(encode(answer))
        if "error" in answer:
            self._ending.set()

    async def _watch_lifeline(self, lifeline: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError):
            if await lifeline.readline() == LET_GO:
                return
        self._ending.set()

    async def _watch_folder(self) -> None:
        """Without its folder nobody could stop the cluster. A moved parent raises no event."""
        socket_path = self._setup.folder.control_socket
        with contextlib.suppress(OSError):
            ours = socket_path.stat()
            while socket_path.stat().st_ino == ours.st_ino:  # noqa: ASYNC110
                await asyncio.sleep(_FOLDER_CHECK_INTERVAL)
        self._ending.set()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(ValueError):
            writer.write(encode(await self._answer(json.loads(await reader.readline()))))

    async def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            if request["do"] == "status":
                return dataclasses.asdict(await self._supervisor.status())
            if request["do"] == "pids":
                return self._supervisor.pids()
            async with self._turn:
                await self._change(request)
        except Exception as error:
            return _failure(error)
        return {}

    async def _change(self, request: dict[str, Any]) -> None:
        match request:
            case {"do": "start", "options": options}:
                await self._supervisor.configure(ClusterOptions(**options))
            case {"do": "start"}:
                await self._supervisor.start()
            case {"do": "stop", "component": name, "kill": kill}:
                await self._supervisor.stop([name], kill=kill)
            case {"do": "power-off"}:
                await self._supervisor.power_off(request.get("node", FIRST_NODE))
            case _:
                raise KubeletKitError("the cluster was started by another release of kubeletkit")


def _failure(error: Exception) -> dict[str, Any]:
    if isinstance(error, KubeletKitError | OSError):
        return {"error": str(error)}
    _log.error("unexpected error", exc_info=error)
    return {"error": f"the cluster's supervisor failed: {error!r}"}


def main(folder: Folder, lifeline: socket.socket, lock: int) -> None:
    log_to_stderr()
    adopt_orphans()
    setup = Setup.read(folder)
    try:
        if lifeline.recv(len(BEGIN)) != BEGIN:
            return
        if setup.options.node:
            become_root()  # Namespaces can be linked only if one user namespace owns them all.
        asyncio.run(_Daemon(setup, lock).run(lifeline.dup()))
    except Exception as error:
        with contextlib.suppress(OSError):
            lifeline.send(encode(_failure(error)))
        raise
    finally:
        setup.clean_up()


if __name__ == "__main__":
    main(Folder(Path(sys.argv[1])), socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3]))
