"""The parent of one instance of the program: `python -m kubeletkit.check._shim SOCKET_FD`.

It enters the private namespaces, starts the program and outlives all of its descendants. When
the checker's end of the socket closes, for whatever reason, it kills them.

Packets are JSON. In: the launch, then `{"signal": N}` or `{"stat": PATH}`. Out: `{"error": TEXT}`
or `{"started": true}` with the listening sockets, then `{"mode": MODE}`, `{"handler": BOOL}` for a
signal, `{"exit": STATUS}`, and `{"orphan": STATUS}` for each child that outlives the program.
"""

import contextlib
import json
import os
import select
import signal
import socket
import sys
from pathlib import Path
from typing import Any

from kubeletkit.core import KubeletKitError
from kubeletkit.internal import linux
from kubeletkit.internal.linux import Mount, Namespace, namespaces
from kubeletkit.internal.linux.processes import stat_field
from kubeletkit.machine import sysfs

MAX_PACKET = 1 << 17


def main(channel: socket.socket) -> None:
    launch = json.loads(channel.recv(MAX_PACKET))
    try:
        listeners = _isolate(launch, channel) if launch["isolate"] else []
    except (KubeletKitError, OSError) as error:
        return _send(channel, error=f"{error} Or pass --no-namespaces.")
    linux.adopt_orphans()
    wake, alarm = socket.socketpair()
    alarm.setblocking(False)
    signal.set_wakeup_fd(alarm.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    command, variables = launch["command"], dict(os.environ) | launch["changes"]
    environment = {name: text for name, text in variables.items() if text is not None}
    try:
        program = linux.spawn(command, environment, {1: 1, 2: 2})
    except OSError as error:
        return _send(channel, error=f"cannot run {command[0]}: {error.strerror}")
    try:
        socket.send_fds(channel, [b'{"started": true}'], [s.fileno() for s in listeners])
        for listener in listeners:
            listener.close()
        _serve(program, channel, wake)
    finally:
        _kill_descendants()


def _isolate(launch: dict[str, Any], channel: socket.socket) -> list[socket.socket]:
    namespaces.unshare(Namespace.NETWORK | Namespace.PID)
    if first := os.fork():
        channel.close()
        os.waitpid(first, 0)
        os._exit(0)
    linux.mount("/proc", "proc", "proc", Mount.NO_SUID | Mount.NO_DEVICES | Mount.NO_EXEC)
    root, cdi, static_cdi = (Path(launch[key]) for key in ("root", "cdi", "static_cdi"))
    needed: list[Path | str] = [
        static_cdi,
        Path.cwd(),
        sys.prefix,
        sys.base_prefix,
        *sys.path,
        *launch["keep"],
    ]
    namespaces.hide_kubelet(root, cdi, map(Path, needed))
    namespaces.bind(static_cdi, Path("/etc/cdi"))
    if launch["machine"]:
        sysfs.show(Path(launch["machine"]))
    linux.bring_up_loopback()
    return [socket.create_server(("127.0.0.1", port)) for port in launch["ports"]]


def _serve(program: int, channel: socket.socket, wake: socket.socket) -> None:
    """Serve the checker until it hangs up or no process is left."""
    last_signal = signal.SIGKILL
    running = True
    orphans: list[int] = []
    while True:
        if channel in select.select([channel, wake], [], [])[0]:
            if not (packet := channel.recv(MAX_PACKET)):
                return
            request = json.loads(packet)
            if "stat" in request:
                _send(channel, mode=_mode(request["stat"]))
            elif running:
                last_signal = request["signal"]
                _send(channel, handler=_has_handler(program, last_signal))
                os.kill(program, last_signal)
            continue
        wake.recv(4096)
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == program:
                    running = False
                    _send(channel, exit=os.waitstatus_to_exitcode(ended[1]))
                    if last_signal == signal.SIGKILL:
                        return
                    # A wrapper such as `go run` dies without passing the signal on.
                    orphans = _signal_children(last_signal)
                elif ended[0] in orphans:
                    _send(channel, orphan=os.waitstatus_to_exitcode(ended[1]))
        except ChildProcessError:
            return


def _has_handler(pid: int, number: int) -> bool:
    return bool(stat_field(pid, 34) >> (number - 1) & 1)  # The mask of caught signals.


def _mode(path: str) -> int | None:
    try:
        return os.stat(path).st_mode
    except (OSError, ValueError):
        return None


def _kill_descendants() -> None:
    # The children of each one killed become ours.
    with contextlib.suppress(ChildProcessError):
        while True:
            _signal_children(signal.SIGKILL)
            os.wait()


def _signal_children(number: int) -> list[int]:
    children = []
    for status in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if stat_field(int(status.name), 4) == os.getpid():
                os.kill(int(status.name), number)
                children.append(int(status.name))
    return children


def _send(channel: socket.socket, **message: object) -> None:
    channel.send(json.dumps(message).encode())


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    with contextlib.suppress(ConnectionError):
        main(socket.socket(fileno=int(sys.argv[1])))
