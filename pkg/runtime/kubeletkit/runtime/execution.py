"""A further process in a running container, for `kubectl exec`."""

import asyncio
import fcntl
import json
import os
import signal
import socket
import struct
import tempfile
import termios
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.cgroups import Cgroup
from kubeletkit.internal.linux import readable
from kubeletkit.internal.linux.processes import Process, stat_field
from kubeletkit.internal.tasks import Tasks
from kubeletkit.runtime import STDERR, STDIN, STDOUT
from kubeletkit.runtime.bundles import Bundle

# The shell enters each cgroup before `--`, so that not even the first instruction escapes it.
_JOIN = 'while [ "$1" != -- ]; do echo 0 >"$1" || exit; shift; done; shift; exec "$@"'
_END_OF_FILE = b"\x04"
_KEPT_OUTPUT = 10 << 10  # As much as a kubelet keeps of a probe's.
_PARENT, _SESSION = 4, 6


class Execution:
    """The streams of the process. A terminal has only STDIN and STDOUT."""

    def __init__(self, crun: Process, scratch: Path, streams: dict[int, int]) -> None:
        self._scratch = scratch
        self._streams = streams
        self._terminal = False
        self._crun = crun
        self._exit = asyncio.ensure_future(crun.wait())

    async def read(self, stream: int) -> bytes:
        """The next output. Empty at its end, or once the process has ended and all is read."""
        while stream in self._streams:
            ended = self._exit.done()
            try:
                return os.read(self._streams[stream], 65536)
            except BlockingIOError:
                if ended:  # A child that it left behind holds the stream open.
                    break
            except OSError:  # A terminal reports its end as an error.
                break
            await self._readable_or_ended(self._streams[stream])
        return b""

    async def copy_output(self, send: Callable[[int, bytes], Awaitable[None]]) -> None:
        async def copy(stream: int) -> None:
            while data := await self.read(stream):
                await send(stream, data)
                await asyncio.sleep(0)  # A flood of output must not hold up the node.

        async with Tasks() as tasks:
            await asyncio.wait([tasks.spawn(copy(stream)) for stream in (STDOUT, STDERR)])

    async def output(self) -> bytes:
        """Read both outputs to their ends, and return the start of them, interleaved."""
        kept = bytearray()

        async def keep(_stream: int, data: bytes) -> None:
            kept.extend(data[: _KEPT_OUTPUT - len(kept)])

        await self.copy_output(keep)
        return bytes(kept)

    async def write(self, data: bytes) -> None:
        """Input that the process no longer takes is dropped."""
        while data and STDIN in self._streams:
            descriptor = self._streams[STDIN]
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:
                loop, ready = asyncio.get_running_loop(), asyncio.Event()
                loop.add_writer(descriptor, ready.set)
                try:
                    await ready.wait()
                finally:
                    loop.remove_writer(descriptor)
            except OSError:
                return

    async def close_input(self) -> None:
        if self._terminal:
            await self.write(_END_OF_FILE)
        elif STDIN in self._streams:
            os.close(self._streams.pop(STDIN))

    def resize(self, columns: int, rows: int) -> None:
        if self._terminal:
            size = struct.pack("HHHH", rows, columns, 0, 0)
            fcntl.ioctl(self._streams[STDOUT], termios.TIOCSWINSZ, size)

    async def wait(self) -> int:
        """The exit code. Raises if the program could not be started."""
        code = await asyncio.shield(self._exit) or 0
        with suppress(OSError):
            if code and (said := (self._scratch / "log").read_text(errors="replace").strip()):
                cause = said.splitlines()[-1].split(": ", 1)[-1]
                raise KubeletKitError(f"OCI runtime exec failed: {cause}")
        return code

    async def _readable_or_ended(self, descriptor: int) -> None:
        ready = asyncio.ensure_future(readable(descriptor))
        try:
            await asyncio.wait([ready, self._exit], return_when=asyncio.FIRST_COMPLETED)
        finally:
            ready.cancel()
            await asyncio.wait([ready])

    async def _take_terminal(self, console: socket.socket) -> None:
        """crun makes the terminal inside the container, and sends us its other end."""
        await self._readable_or_ended(console.fileno())
        with suppress(BlockingIOError), console.accept()[0] as connection:
            await readable(connection.fileno())
            for master in socket.recv_fds(connection, 4096, 1)[1]:
                os.set_inheritable(master, False)
                os.set_blocking(master, False)
                self._streams.update({STDOUT: master, STDIN: os.dup(master)})
                self._terminal = True

    async def _close(self) -> None:
        if not self._exit.done():
            _kill_tree(self._crun.pid)
        await asyncio.wait([self._exit])
        self._crun.close()


def _kill_tree(root: int) -> None:
    """Kill a session's leader, its descendants, and the orphans in their sessions.

    Each is stopped as it is found, so that none forks or loses its parent during the search.
    """
    tree: set[int] = set()
    found = {root}
    while found:
        _signal_all(found, signal.SIGSTOP)
        tree |= found
        found = set()
        for pid in {*map(int, filter(str.isdecimal, os.listdir("/proc")))} - tree:
            with suppress(OSError):
                if stat_field(pid, _PARENT) in tree or stat_field(pid, _SESSION) in tree:
                    found.add(pid)
    _signal_all(tree, signal.SIGKILL)


def _signal_all(pids: set[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


@asynccontextmanager
async def execute(
    bundle: Bundle, cgroup: Cgroup | None, command: Sequence[str], *, stdin: bool, tty: bool
) -> AsyncIterator[Execution]:
    """Run `command` as the container's own process runs. Leaving the block kills it."""
    streams: dict[int, int] = {}

    def close_streams() -> None:
        while streams:
            os.close(streams.popitem()[1])

    with ExitStack() as stack:
        stack.callback(close_streams)
        # Beside the bundles: a socket's path must be short.
        parent = bundle.directory.parent.parent
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="exec-", dir=parent)))
        process = bundle.spec()["process"] | {"args": [*command], "terminal": tty}
        if tty and not any(pair.startswith("TERM=") for pair in process["env"]):
            process["env"].append("TERM=xterm")
        (scratch / "process").write_text(json.dumps(process, ensure_ascii=False), "utf-8")
        argv = [*bundle.crun, f"--log={scratch / 'log'}", "exec"]
        argv += [f"--process={scratch / 'process'}", f"--pid-file={scratch / 'pid'}"]
        if tty:
            console = stack.enter_context(socket.socket(socket.AF_UNIX))
            console.bind(str(scratch / "console"))
            console.listen()
            console.setblocking(False)
            argv += ["--tty", f"--console-socket={scratch / 'console'}"]
        if cgroup:
            # A container that the node adopted may be in fewer hierarchies than a new one.
            files = [f"{d}/cgroup.procs" for d in cgroup.directories.values() if d.is_dir()]
            argv = ["/bin/sh", "-c", _JOIN, "sh", *files, "--", *argv]
        with ExitStack() as their_ends:
            theirs = {}
            for stream in () if tty else [STDIN] * stdin + [STDOUT, STDERR]:
                ends = os.pipe()
                streams[stream], theirs[stream] = ends[::-1] if stream == STDIN else ends
                their_ends.callback(os.close, theirs[stream])
                os.set_blocking(streams[stream], False)
            execution = Execution(Process.spawn([*argv, bundle.id], theirs), scratch, streams)
        try:
            if tty:
                await execution._take_terminal(console)
            yield execution
        finally:
            await execution._close()
