"""The kinds of volume. To add one, subclass `Volume` and give it a row in `VOLUME_PLUGINS`."""

import asyncio
import os
import stat
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from kubeletkit.core import KubeletKitError, Quantity
from kubeletkit.internal import model
from kubeletkit.internal.kube import Client, url
from kubeletkit.internal.model import Json
from kubeletkit.internal.model.hugepages import by_page_size
from kubeletkit.internal.tasks import Signal
from kubeletkit.node._node_status import NodeInfo
from kubeletkit.node._volumes import projection
from kubeletkit.node._volumes.objects import ObjectCache

_TOKEN_LIFE_USED = 0.8
_HOST_PATH_TYPES = {
    "Directory": (stat.S_ISDIR, "directory"),
    "DirectoryOrCreate": (stat.S_ISDIR, "directory"),
    "File": (stat.S_ISREG, "file"),
    "FileOrCreate": (stat.S_ISREG, "file"),
    "Socket": (stat.S_ISSOCK, "socket file"),
    "CharDevice": (stat.S_ISCHR, "character device"),
    "BlockDevice": (stat.S_ISBLK, "block device"),
}


@dataclass(kw_only=True)
class VolumeHost:
    """What the volumes of one pod work with. The runtime deletes both directories."""

    pod: Json
    on_disk: Path
    """Outlasts a reboot, and goes when the pod is removed."""
    in_memory: Path
    """Goes when the pod stops."""
    fs_group: int | None
    memory_limit: int | None
    """That of the whole pod, in bytes."""
    create_tmpfs: Callable[[Path, int], Awaitable[None]]
    create_hugetlbfs: Callable[[Path, int], Awaitable[None]]
    node: NodeInfo
    client: Client
    objects: ObjectCache
    wake: Callable[[], None]
    stale: Signal = field(default_factory=Signal)
    teardown: ExitStack = field(default_factory=ExitStack)
    """Unwound once the pod's containers have stopped."""
    tokens: dict[projection.TokenKey, tuple[str, float]] = field(default_factory=dict)
    """Each with the time to renew it."""

    def on_change(self) -> None:
        """Say that a volume's source has changed, so that the volumes are set up again."""
        self.stale.set()
        self.wake()

    async def token(self, key: projection.TokenKey) -> str:
        if key not in self.tokens or self.tokens[key][1] <= time.time():
            pod, (audience, seconds) = self.pod, key
            account = pod["spec"].get("serviceAccountName") or "default"
            bound = {"apiVersion": "v1", "kind": "Pod"}
            request = {
                "audiences": [audience] if audience else [],
                "expirationSeconds": seconds,
                "boundObjectRef": bound | {"name": model.name(pod), "uid": model.uid(pod)},
            }
            path = url("serviceaccounts", model.namespace(pod), account, "token")
            status = (await self.client.create(path, {"spec": request}))["status"]
            life = datetime.fromisoformat(status["expirationTimestamp"]).timestamp() - time.time()
            self.tokens[key] = status["token"], time.time() + max(life * _TOKEN_LIFE_USED, 1)
        return self.tokens[key][0]


@dataclass
class Volume:
    spec: Json
    host: VolumeHost
    read_only = False
    requires_remount = False
    """Whether to call `set_up` again whenever the pod or a source changes."""

    async def set_up(self) -> Path:
        """Make the volume and return its path. May repeat; raising is a `FailedMount` event."""
        raise NotImplementedError


class EmptyDir(Volume):
    async def set_up(self) -> Path:
        host, source = self.host, self.spec.get("emptyDir") or {}
        path: Path = host.on_disk / "volumes/kubernetes.io~empty-dir" / self.spec["name"]
        mode, medium = 0o777, source.get("medium") or ""
        page_size = huge_page_size(host.pod, medium) if medium.startswith("HugePages") else None
        # Simulated huge pages stay on disk. In a tmpfs they would count against the memory limit.
        if page_size and not host.node.simulated:
            path = host.in_memory / "volumes" / self.spec["name"]
            await host.create_hugetlbfs(path, page_size)
        elif medium and not page_size:
            path, mode = host.in_memory / "volumes" / self.spec["name"], mode | stat.S_ISVTX
            asked = Quantity(source.get("sizeLimit") or 0).value
            bounds = (asked, host.memory_limit, host.node.allocatable["memory"].value)
            await host.create_tmpfs(path, min(filter(None, bounds)))
        else:
            await asyncio.to_thread(path.mkdir, parents=True, exist_ok=True)
        if host.fs_group is not None:
            os.chown(path, -1, host.fs_group)
            mode |= stat.S_ISGID
        path.chmod(mode)
        return path


class HostPath(Volume):
    async def set_up(self) -> Path:
        path = Path(self.spec["hostPath"]["path"])
        await asyncio.to_thread(check_host_path, path, self.spec["hostPath"].get("type", ""))
        return path


class Projected(Volume):
    read_only = requires_remount = True

    def __init__(self, spec: Json, host: VolumeHost) -> None:
        super().__init__(spec, host)
        self._published: dict[str, projection.File] | None = None
        self._watched = {
            (kind, name): host.teardown.enter_context(
                host.objects.watch(kind, model.namespace(host.pod), name, host.on_change)
            )
            for kind, name in projection.needed_objects(spec)
        }

    async def set_up(self) -> Path:
        host = self.host
        path: Path = host.in_memory / "volumes" / self.spec["name"]
        tokens = {key: await host.token(key) for key in projection.needed_tokens(self.spec)}
        objects = {key: await watched.current() for key, watched in self._watched.items()}
        files = projection.files(host.pod, self.spec, host.node, objects, tokens)
        if files != self._published:
            # A few small files in memory: quicker than handing over to a thread.
            projection.publish(path, files, host.fs_group)
            self._published = files
        return path


VOLUME_PLUGINS: dict[str, type[Volume]] = {
    "emptyDir": EmptyDir,
    "hostPath": HostPath,
    **dict.fromkeys(projection.KINDS, Projected),
}
"""By the field of a pod's volume that asks for it. Any other kind becomes an empty directory."""


def huge_page_size(pod: Json, medium: str) -> int:
    """The bytes in a page of the medium `HugePages` or `HugePages-<size>`."""
    holders = [pod["spec"], *model.all_containers(pod)]
    sizes = {size for holder in holders for size in by_page_size(model.requests(holder))}
    if medium != "HugePages":
        sizes &= {Quantity(medium.removeprefix("HugePages-")).value}
    if len(sizes) > 1:
        raise KubeletKitError(
            f"medium: {medium} can't be used if container requests multiple huge page sizes"
        )
    if not sizes:
        raise KubeletKitError(
            f"medium {medium}: hugePages storage requested, "
            "but there is no resource request for huge pages"
        )
    return sizes.pop()


def check_host_path(path: Path, kind: str) -> None:
    if not os.path.lexists(path):
        if kind == "DirectoryOrCreate":
            path.mkdir(0o755, parents=True, exist_ok=True)
        elif kind == "FileOrCreate":
            path.touch(0o644)
    if kind:
        test, noun = _HOST_PATH_TYPES[kind]
        if not (path.exists() and test(path.stat().st_mode)):
            raise KubeletKitError(f"hostPath type check failed: {path} is not a {noun}")
