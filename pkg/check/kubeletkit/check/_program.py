"""One running instance of the program under test. It is started and watched through `_shim`."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from kubeletkit.check.runner import Advice, Failure, awaiting
from kubeletkit.core import KubeletKitError

_KEPT_BYTES = 16 * 1024
_LINES = 12
_LINE_LENGTH = 300
_CLEAN = (0, 128 + signal.SIGTERM)


class Program:
    """Made by `Host.start`. `on_exit` is called when its main process ends."""

    def __init__(self, on_exit: Callable[[], None]) -> None:
        self.status: int | None = None
        """The exit status, or minus the signal that ended it. None while it runs."""
        self.exit_expected = False
        """Whether its end is no news: it was asked for, or has been reported."""
        self.started_at = time.monotonic()
        self._had_handler = False
        self._orphan_ended_cleanly = False
        self._on_exit = on_exit
        self._loop = asyncio.get_running_loop()
        self._output = b""
        self._answers: asyncio.Queue[tuple[dict[str, Any], list[int]]] = asyncio.Queue()
        self._gone = asyncio.Event()
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._pipe, output = os.pipe()
        os.set_blocking(self._pipe, False)
        with theirs, open(output, "wb") as sink:
            self._shim = subprocess.Popen(
                [sys.executable, "-P", "-m", "kubeletkit.check._shim", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        self._loop.add_reader(self._pipe, self._read_output)
        self._loop.add_reader(self._channel, self._read_packet)

    async def launch(self, request: Mapping[str, object]) -> list[socket.socket]:
        """Start the program, and return the sockets that listen in its network."""
        self._tell(**request)
        answer, descriptors = await self._answers.get()
        if "started" not in answer:
            cause = answer.get("error") or "cannot start: " + " ".join(self.last_lines()[-1:])
            raise KubeletKitError(cause)
        self.started_at = time.monotonic()
        return [socket.socket(fileno=descriptor) for descriptor in descriptors]

    @property
    def running(self) -> bool:
        return self.status is None and not self.exit_expected

    @property
    def ended_cleanly(self) -> bool:
        return self.status in _CLEAN

    def check_clean_exit(self) -> None:
        """Judge its end on SIGTERM as that of a container's process 1, which no SIGTERM kills."""
        if self.ended_cleanly:
            return
        if self.status != -signal.SIGTERM:
            raise Failure(f"the program {self.ending}")
        if self._orphan_ended_cleanly:
            raise Advice(
                "the command died of SIGTERM, and left its child to handle it; as process 1 of a "
                "container it would keep running, and the child would never get the signal",
                fix="in the image, run the program itself, or have the wrapper `exec` it",
            )
        if self._had_handler:
            raise Advice(
                "it caught SIGTERM only to die of it, as Go does without signal.Notify; as "
                "process 1 of a container it cannot, and so exits with an error or keeps running"
            )
        raise Failure(
            "it has no handler for SIGTERM, and as process 1 of a container it would ignore it"
        )

    @property
    def ending(self) -> str:
        """How it ended, as in "the program exited with status 1"."""
        if self.status is not None and self.status < 0:
            return f"was killed by signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"exited with status {self.status}"

    def last_lines(self) -> list[str]:
        self._read_output()
        lines = self._output.decode(errors="replace").splitlines()
        return [line[:_LINE_LENGTH] for line in lines[-_LINES:]]

    async def file_mode(self, path: str) -> int | None:
        """The `st_mode` of a path as the program sees it, or None if there is no such file."""
        if self._gone.is_set():
            return None
        self._tell(stat=path[:4097])
        mode: int | None = (await self._answers.get())[0].get("mode")
        return mode

    async def stop(self, what: str = "the program and its children to end") -> None:
        """Send SIGTERM, and wait for as long as it takes the program and its children to end."""
        self.exit_expected = True
        self._tell(signal=signal.SIGTERM)
        with awaiting(f"{what} on SIGTERM"):
            await self._gone.wait()

    async def kill(self) -> None:
        """End the program and all of its descendants. It can be repeated."""
        self.exit_expected = True
        if not self._gone.is_set():
            self._channel.shutdown(socket.SHUT_WR)
        await self._gone.wait()

    def _tell(self, **message: object) -> None:
        if not self._gone.is_set():
            with contextlib.suppress(ConnectionError):
                self._channel.send(json.dumps(message).encode())

    def _read_output(self) -> None:
        if self._gone.is_set():
            return
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._pipe, 1 << 20):
                self._output = (self._output + data)[-_KEPT_BYTES:]
            else:
                self._loop.remove_reader(self._pipe)

    def _read_packet(self) -> None:
        try:
            packet, descriptors, _, _ = socket.recv_fds(self._channel, 1 << 16, 16)
        except ConnectionError:
            packet = b""
        if not packet:
            self._finish()
        elif "exit" in (message := json.loads(packet)):
            self.status = message["exit"]
            self._on_exit()
        elif "handler" in message:
            self._had_handler = message["handler"]
        elif "orphan" in message:
            self._orphan_ended_cleanly |= message["orphan"] in _CLEAN
        else:
            self._answers.put_nowait((message, descriptors))

    def _finish(self) -> None:
        self._shim.wait()  # It has closed its socket by exiting.
        self._read_output()
        self._loop.remove_reader(self._pipe)
        self._loop.remove_reader(self._channel)
        os.close(self._pipe)
        self._channel.close()
        self._gone.set()
        self._answers.put_nowait(({}, []))
        if self.status is None:
            self.status = -signal.SIGKILL
            self._on_exit()
