"""The supervisor's handle on a node's sandbox, whose process 1 is the other end."""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from kubeletkit.cluster import _cgroups
from kubeletkit.cluster._components.node import Node
from kubeletkit.cluster._errors import ClusterError
from kubeletkit.cluster._process import MAX_PACKET, last_lines, python
from kubeletkit.cluster.record import Setup
from kubeletkit.internal.linux import readable
from kubeletkit.internal.linux.networks import NetworkNamespace
from kubeletkit.internal.linux.processes import Supervised


class Sandbox:
    """One boot of a node. It outlives the processes in it, so containers survive a restart."""

    def __init__(self, setup: Setup, node: Node, lock: int, network: NetworkNamespace) -> None:
        self.node = node
        self._log = setup.folder.log("supervisor")
        self._turn = asyncio.Lock()
        self._init: Supervised | None = None
        self._unanswered = 1  # Process 1 speaks first.
        _cgroups.create(node.cgroups)
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            inherit = theirs.fileno(), lock, network.descriptor
            arguments = setup.folder.path, theirs.fileno(), lock, node.name, network.descriptor
            command = python("kubeletkit.cluster._sandbox", *arguments)
            self._starter = Supervised.start(
                command, log=self._log, directory=Path("/"), inherit=inherit
            )

    async def spawn(
        self, command: Sequence[str], *, log: Path, directory: Path, machine: str | None
    ) -> Supervised:
        """From then on, all in the sandbox see `machine` in /sys."""
        request = {"command": command, "log": str(log), "directory": str(directory)}
        return Supervised.from_pidfd(await self._ask({**request, "machine": machine}))

    async def close(self) -> None:
        """Ends every process inside, and removes the node's cgroups."""
        await self._starter.stop(grace=0)
        async with self._turn:
            with contextlib.suppress(ClusterError):
                await self._catch_up()
            self._channel.close()
        _cgroups.thaw(self.node.cgroups)
        if self._init:
            await self._init.stop(grace=0)
        _cgroups.remove(self.node.cgroups)

    async def _ask(self, request: Mapping[str, object]) -> int:
        async with self._turn:
            await self._catch_up()
            try:
                self._channel.send(json.dumps(request).encode())
            except OSError:
                raise ClusterError("the node's namespaces have ended; reboot the node") from None
            self._unanswered += 1
            return await self._receive()

    async def _catch_up(self) -> None:
        """Takes the greeting, and the answers to callers that were cancelled."""
        while self._unanswered:
            descriptor = await self._receive()
            if self._init is None:
                self._init = Supervised.from_pidfd(descriptor)
            else:
                os.close(descriptor)

    async def _receive(self) -> int:
        await readable(self._channel.fileno())
        self._unanswered -= 1
        packet, descriptors, _, _ = socket.recv_fds(self._channel, MAX_PACKET, 1)
        if descriptors:
            return descriptors[0]
        if packet:
            raise ClusterError(json.loads(packet)["error"])
        raise ClusterError(f"the node's namespaces have ended{last_lines(self._log)}")
