"""A pod's volumes: where each is on the node, and keeping the projected ones current."""

import logging
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from kubeletkit.core import KubeletKitError
from kubeletkit.internal import model
from kubeletkit.internal.kube import Client, parse_timestamp, url
from kubeletkit.internal.model import Json
from kubeletkit.internal.tasks import Backoff, Signal
from kubeletkit.runtime import projection
from kubeletkit.runtime.environment import ObjectKey
from kubeletkit.runtime.objects import ObjectCache, Watched
from kubeletkit.runtime.values import NodeFacts, StartFailure

log = logging.getLogger(__name__)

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


class Volumes:
    """`on_disk` outlasts a reboot; `in_memory` holds secrets and memory-backed directories."""

    def __init__(
        self,
        pod: Json,
        on_disk: Path,
        in_memory: Path,
        *,
        client: Client,
        node: NodeFacts,
        group: int | None,
    ) -> None:
        self._pod = pod
        self._on_disk = on_disk
        self._in_memory = in_memory
        self._client = client
        self._node = node
        self._group = group
        self._volumes: list[Json] = pod["spec"].get("volumes") or []
        self._projected = [v for v in self._volumes if v.keys() & projection.KINDS]
        self._watches = ExitStack()
        self._objects: dict[ObjectKey, Watched] = {}
        self._tokens: dict[projection.TokenKey, tuple[str, float]] = {}
        self._published: dict[str, dict[str, projection.File]] = {}
        self._stale = Signal()

    def watch(self, cache: ObjectCache, on_change: Callable[[], None]) -> None:
        """Follow the objects that the volumes show, until `close`."""

        def changed() -> None:
            self._stale.set()
            on_change()

        for kind, name in set().union(*map(projection.needed_objects, self._projected)):
            watch = cache.watch(kind, model.namespace(self._pod), name, changed)
            self._objects[kind, name] = self._watches.enter_context(watch)

    def close(self) -> None:
        self._watches.close()

    def update(self, pod: Json) -> None:
        """Labels, annotations and resources change, and the downward API shows them."""
        if pod is not self._pod:
            self._pod = pod
            self._stale.set()

    def path(self, name: str) -> Path:
        volume = self._volume(name)
        if "hostPath" in volume:
            return Path(volume["hostPath"]["path"])
        if volume in self._projected or (volume.get("emptyDir") or {}).get("medium"):
            return self._in_memory / "volumes" / name
        return self._on_disk / "volumes/kubernetes.io~empty-dir" / name

    def read_only(self, name: str) -> bool:
        return self._volume(name) in self._projected

    def make_directories(self) -> None:
        """Set up every volume that needs nothing from the API server. Blocks."""
        for volume in self._volumes:
            path = self.path(volume["name"])
            with _mounting(volume):
                if "hostPath" in volume:
                    check_host_path(path, volume["hostPath"].get("type", ""))
                elif volume not in self._projected:
                    path.mkdir(parents=True, exist_ok=True)
                    if self._group is not None:
                        os.chown(path, -1, self._group)
                    path.chmod(0o777 if self._group is None else 0o2777)

    async def project(self) -> None:
        """Bring the projected volumes up to date. Raises `StartFailure`."""
        for volume in self._projected:
            name = volume["name"]
            with _mounting(volume):
                tokens = {key: await self._token(key) for key in projection.needed_tokens(volume)}
                keys = projection.needed_objects(volume)
                objects = {key: await self._objects[key].current() for key in keys}
                files = projection.files(self._pod, volume, self._node, objects, tokens)
                if files != self._published.get(name):
                    # A few small files in memory: quicker than handing over to a thread.
                    projection.publish(self.path(name), files, self._group)
                    self._published[name] = files

    async def keep_current(self) -> None:
        """Runs until cancelled. After a failure the files stay as they were."""
        backoff = Backoff(first=1, most=60)
        retry: float | None = None
        while True:
            due = [at - time.time() for _, at in self._tokens.values()]
            await self._stale.wait(retry or min(due, default=None))
            try:
                await self.project()
            except StartFailure as failure:
                log.warning("pod %s: %s", model.name(self._pod), failure)
                retry = backoff.next()
            else:
                backoff.reset()
                retry = None

    async def _token(self, key: projection.TokenKey) -> str:
        if key not in self._tokens or self._tokens[key][1] <= time.time():
            pod, (audience, seconds) = self._pod, key
            account = pod["spec"].get("serviceAccountName") or "default"
            bound = {"apiVersion": "v1", "kind": "Pod"}
            request = {
                "audiences": [audience] if audience else [],
                "expirationSeconds": seconds,
                "boundObjectRef": bound | {"name": model.name(pod), "uid": model.uid(pod)},
            }
            path = url("serviceaccounts", model.namespace(pod), account, "token")
            status = (await self._client.create(path, {"spec": request}))["status"]
            life = parse_timestamp(status["expirationTimestamp"]).timestamp() - time.time()
            self._tokens[key] = status["token"], time.time() + max(life * _TOKEN_LIFE_USED, 1)
        return self._tokens[key][0]

    def _volume(self, name: str) -> Json:
        return next(volume for volume in self._volumes if volume["name"] == name)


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


@contextmanager
def _mounting(volume: Json) -> Iterator[None]:
    try:
        yield
    except (KubeletKitError, OSError, ValueError) as error:
        message = f'MountVolume.SetUp failed for volume "{volume["name"]}" : {error}'
        raise StartFailure("FailedMount", message) from error
