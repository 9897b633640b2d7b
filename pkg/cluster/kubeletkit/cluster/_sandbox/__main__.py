"""Process 1 of a node. Its arguments are FOLDER SOCKET_FD LOCK_FD NODE NETWORK_FD.

It starts what the supervisor asks for and reaps orphans. It ends when the supervisor's end of the
socket closes, and the kernel then kills every process of the node and drops every mount.

Each request is one JSON packet. Each answer is `{}` with one descriptor, or `{"error": ...}`.
"""

import functools
import json
import os
import signal
import socket
import sys
from pathlib import Path
from typing import Any

from kubeletkit.cluster._components.component import SERVICE_IP
from kubeletkit.cluster._components.node import Node
from kubeletkit.cluster._components.nodes import node_named
from kubeletkit.cluster._process import MAX_PACKET
from kubeletkit.cluster._sandbox import isolation
from kubeletkit.cluster._sandbox.machine import Hardware
from kubeletkit.cluster.folder import Folder
from kubeletkit.cluster.record import Setup
from kubeletkit.core import KubeletKitError
from kubeletkit.internal import linux
from kubeletkit.internal.linux.namespaces import become_root
from kubeletkit.internal.linux.networks import NetworkNamespace


def main(folder: str, socket_fd: str, lock_fd: str, name: str, network_fd: str = "") -> None:
    for inherited in (socket_fd, lock_fd):
        os.set_inheritable(int(inherited), False)
    channel, setup = socket.socket(fileno=int(socket_fd)), Setup.read(Folder(Path(folder)))
    node = node_named(setup, name)
    try:
        network = NetworkNamespace(int(network_fd)) if network_fd else _released_network(node)
        isolation.enter(node, network)
        if os.fork():
            os._exit(0)
        isolation.set_up(setup, node, network)
        network.close()
    except KubeletKitError as error:
        _refuse(channel, str(error))
    except OSError as error:
        _refuse(channel, f"cannot set up the node's namespaces: {error}")
    else:
        _listen(channel)


def _released_network(node: Node) -> NetworkNamespace:
    """The supervisor of release 68e12c3 makes no network, and asks for sockets in this one."""
    become_root()
    return NetworkNamespace.create(node.address, SERVICE_IP)


def _listen(channel: socket.socket) -> None:
    _answer(channel, linux.pidfd_open(os.getpid()))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps for us.
    hardware = Hardware()
    while packet := channel.recv(MAX_PACKET):
        try:
            _answer(channel, _serve(json.loads(packet), hardware))
        except (KubeletKitError, OSError) as error:
            _refuse(channel, str(error))


def _serve(request: dict[str, Any], hardware: Hardware) -> int:
    if "command" not in request:
        return socket.socket(socket.AF_INET, socket.SOCK_STREAM).detach()
    hardware.show(request.get("machine"))
    os.chdir(request["directory"])
    with open(request["log"], "ab", opener=functools.partial(os.open, mode=0o600)) as log:
        files = {1: log.fileno(), 2: log.fileno()}
        return linux.pidfd_open(linux.spawn(request["command"], os.environ, files))


def _answer(channel: socket.socket, descriptor: int) -> None:
    socket.send_fds(channel, [b"{}"], [descriptor])
    os.close(descriptor)


def _refuse(channel: socket.socket, message: str) -> None:
    channel.send(json.dumps({"error": message}).encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
