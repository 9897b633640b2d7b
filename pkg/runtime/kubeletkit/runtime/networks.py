"""Pods' own networks, each a namespace that a CNI plugin has linked to the node's.

The plugin takes as long as all the rest of a pod's start. So a few spare networks are kept ready,
and used ones are unlinked afterwards. A network is mounted on a file named by its id, and a pod's
record names the one that it took. So a pod keeps its address over a restart of the node, and
whatever no record names by then is unlinked.
"""

import asyncio
import logging
import os
import secrets
from collections import deque
from collections.abc import Collection
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.linux.namespaces import bind, detach
from kubeletkit.internal.linux.networks import NetworkNamespace
from kubeletkit.internal.store import Checkpoint, CorruptCheckpoint
from kubeletkit.internal.tasks import Signal
from kubeletkit.runtime import NetworkConfig

log = logging.getLogger(__name__)

_SPARES = 2
_DELAY = 0.2  # Lets the pod that has just come or gone finish first.


@dataclass(frozen=True, slots=True)
class PodNetwork:
    id: str
    ip: str


class PodNetworks:
    """`directory` is its own, and is emptied by a reboot. One call at a time for each pod."""

    def __init__(self, config: NetworkConfig, directory: Path) -> None:
        self.config = config
        self._mounts, self._records = directory / "namespaces", directory / "pods"
        self._taken: dict[str, PodNetwork] = {}
        self._spares: deque[PodNetwork] = deque()
        self._used: deque[str] = deque()
        self._changed = Signal()

    def adopt(self, pods: Collection[str]) -> None:
        """Find the networks of these pods again."""
        for directory in (self._mounts, self._records):
            directory.mkdir(0o750, parents=True, exist_ok=True)
        for uid in os.listdir(self._records):
            with suppress(CorruptCheckpoint):
                if uid in pods and (network := self._record(uid).load_as(PodNetwork)):
                    self._taken[uid] = network
                    continue
            self._record(uid).path.unlink()
        self._used += set(os.listdir(self._mounts)) - {each.id for each in self._taken.values()}

    async def run(self) -> None:
        """Keeps spares ready and unlinks what was used, until cancelled."""
        while True:
            await asyncio.sleep(_DELAY)
            try:
                while self._used or len(self._spares) < _SPARES:
                    if len(self._spares) < _SPARES:
                        self._spares.append(await asyncio.to_thread(self._create))
                    else:
                        await asyncio.to_thread(self._remove, self._used.popleft())
            except (KubeletKitError, OSError) as error:
                log.warning("cannot look after the pods' networks: %s", error)
            await self._changed.wait()

    def ip(self, uid: str) -> str | None:
        return self._taken[uid].ip if uid in self._taken else None

    async def take(self, uid: str) -> Path:
        """The namespace of a pod's network, new or not. Raises `CniError` or `OSError`."""
        if uid not in self._taken:
            self._changed.set()
            spare = self._spares.popleft() if self._spares else None
            self._taken[uid] = network = spare or await asyncio.to_thread(self._create)
            self._record(uid).save(asdict(network))
        return self._mounts / self._taken[uid].id

    def release(self, uid: str) -> None:
        if network := self._taken.pop(uid, None):
            self._record(uid).path.unlink(missing_ok=True)
            self._used.append(network.id)
            self._changed.set()

    def _create(self) -> PodNetwork:
        name = secrets.token_hex(8)
        try:
            with closing(NetworkNamespace.create()) as namespace:
                bind(namespace.path, self._mounts / name)
            (address,) = self._cni("ADD", name)["ips"]
        except BaseException:
            with suppress(KubeletKitError, OSError):
                self._remove(name)
            raise
        return PodNetwork(name, address["address"].partition("/")[0])

    def _remove(self, name: str) -> None:
        try:
            self._cni("DEL", name)
        finally:
            detach(self._mounts / name)
            (self._mounts / name).unlink()

    def _cni(self, command: Literal["ADD", "DEL"], name: str) -> Any:
        with closing(NetworkNamespace(os.open(self.config.node, os.O_RDONLY))) as node:
            return node.cni(command, self.config.plugins, self.config.cni, self._mounts / name)

    def _record(self, uid: str) -> Checkpoint:
        return Checkpoint(self._records / uid, kind="PodNetwork", version=1, sync=False)
