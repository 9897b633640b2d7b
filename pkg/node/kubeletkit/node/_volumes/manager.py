"""Sets up one pod's volumes, keeps them current, and turns them into its containers' mounts."""

import asyncio
import logging
import os
import stat
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from kubeletkit.core import KubeletKitError, Quantity, Rejection
from kubeletkit.internal import model
from kubeletkit.internal.cdi import Mount
from kubeletkit.internal.model import Json
from kubeletkit.internal.tasks import Backoff, Tasks
from kubeletkit.node._environment import expand
from kubeletkit.node._volumes.plugins import VOLUME_PLUGINS, EmptyDir, VolumeHost
from kubeletkit.node._volumes.usage import wait_for_excess
from kubeletkit.runtime import StartFailure

log = logging.getLogger(__name__)

_PROPAGATIONS = {"None": "rprivate", "HostToContainer": "rslave", "Bidirectional": "rshared"}


class VolumeManager:
    def __init__(self, host: VolumeHost, tasks: Tasks) -> None:
        self._host = host
        self._tasks = tasks
        self._ready = False
        self.eviction: Rejection | None = None
        """Set, and the pod woken, once a volume has outgrown its limit."""
        self._paths: dict[str, Path] = {}
        self._volumes = {}
        for spec in host.pod["spec"].get("volumes") or ():
            plugin = next((VOLUME_PLUGINS[k] for k in spec if k in VOLUME_PLUGINS), EmptyDir)
            self._volumes[spec["name"]] = plugin(spec, host)

    async def sync(self, pod: Json) -> None:
        """Set the volumes up, or note the pod's changes if that is done. Raises `StartFailure`."""
        if pod is not self._host.pod:  # The downward API shows labels, annotations and resources.
            self._host.pod = pod
            self._host.stale.set()
        if not self._ready:
            await self._set_up()
            self._host.teardown.callback(self._tasks.spawn(self._keep_current()).cancel)
            if limits := self._disk_limits():
                watching = self._tasks.spawn(self._watch_usage(limits, self._host.wake))
                self._host.teardown.callback(watching.cancel)
            self._host.wake = lambda: None  # The worker has stopped waiting for them.
            self._ready = True

    def tear_down(self) -> None:
        self._host.teardown.close()

    async def mounts(self, container: Json, env: Mapping[str, str]) -> list[Mount]:
        found = []
        for mount in container.get("volumeMounts") or ():
            source: Path | None = self._paths[name := mount["name"]]
            if sub_path := mount.get("subPath") or expand(mount.get("subPathExpr", ""), env):
                try:
                    source = await asyncio.to_thread(_sub_path, self._paths[name], sub_path)
                except (OSError, UnicodeError) as error:
                    raise StartFailure.create(str(error)) from error
            if source is None:
                raise StartFailure.config(
                    f'failed to prepare subPath for volumeMount "{name}" of container '
                    f'"{container["name"]}": {sub_path!r} is outside of the volume'
                )
            access = "ro" if mount.get("readOnly") or self._volumes[name].read_only else "rw"
            options = ("rbind", access, _PROPAGATIONS[mount.get("mountPropagation") or "None"])
            found.append(Mount(str(source), mount["mountPath"], options))
        return found

    async def _set_up(self) -> None:
        for name, volume in self._volumes.items():
            try:
                if name not in self._paths or volume.requires_remount:
                    self._paths[name] = await volume.set_up()
            except (KubeletKitError, OSError, ValueError) as error:
                message = f'MountVolume.SetUp failed for volume "{name}" : {error}'
                raise StartFailure("FailedMount", message) from error

    def _disk_limits(self) -> dict[Path, Quantity]:
        sources = {self._paths[n]: v.spec.get("emptyDir") or {} for n, v in self._volumes.items()}
        return {
            path: limit
            for path, source in sources.items()
            if not source.get("medium") and (limit := Quantity(source.get("sizeLimit") or 0))
        }

    async def _watch_usage(self, limits: dict[Path, Quantity], wake: Callable[[], None]) -> None:
        self.eviction = await wait_for_excess(limits)
        wake()

    async def _keep_current(self) -> None:
        """After a failure the files stay as they were."""
        backoff = Backoff(first=1, most=60)
        retry: float | None = None
        while True:
            due = [at - time.time() for _, at in self._host.tokens.values()]
            await self._host.stale.wait(retry or min(due, default=None))
            try:
                await self._set_up()
            except StartFailure as failure:
                log.warning("pod %s: %s", model.name(self._host.pod), failure)
                retry = backoff.next()
            else:
                backoff.reset()
                retry = None


def _sub_path(volume: Path, path: str) -> Path | None:
    inner = Path(os.path.realpath(volume / path))
    if ".." in Path(path).parts or not inner.is_relative_to(os.path.realpath(volume)):
        return None
    for directory in reversed([inner, *inner.parents]):
        if not directory.exists():
            directory.mkdir(exist_ok=True)
            directory.chmod(stat.S_IMODE(directory.parent.stat().st_mode))
    return inner
