"""Unpacked images on disk: `roots/DIGEST/` holds the files, and `names/HASH.json` a name's record.

A root is complete before it is renamed into place and never changes afterwards, so one process
can load images while another runs them.
"""

import hashlib
import json
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from kubeletkit.core._store import Checkpoint
from kubeletkit.node._runtime.images.host import HOST_IMAGE, HostImage, host_image


@dataclass(frozen=True, slots=True)
class Image:
    """An unpacked image and the defaults that it gives a container."""

    name: str
    id: str
    root: Path
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    user: str = ""
    working_dir: str = ""
    stop_signal: str = ""
    binds: tuple[str, ...] = ()
    """Host paths to mount read-only at the same place. Only the host image has any."""


def canonical_name(name: str) -> str:
    """Spell a name in full, as runtimes do: `busybox` is `docker.io/library/busybox:latest`."""
    name, at, digest = name.partition("@")
    registry, slash, path = name.partition("/")
    if not slash or not (registry == "localhost" or "." in registry or ":" in registry):
        registry, path = "docker.io", name
    if registry == "docker.io" and "/" not in path:
        path = f"library/{path}"
    path, _, tag = path.partition(":")
    return f"{registry}/{path}@{digest}" if at else f"{registry}/{path}:{tag or 'latest'}"


class ImageStore:
    """The images in one directory. Its methods block on the disk."""

    def __init__(self, directory: Path) -> None:
        self._roots = directory / "roots"
        self._names = directory / "names"

    def get(self, name: str) -> Image | None:
        record = self._record(name).load()
        if record is None:
            return None
        fields = {k: tuple(v) if isinstance(v, list) else v for k, v in record.items()}
        return Image(root=self._root(record["id"]), **fields)

    def add_host_image(self, host: HostImage | None = None) -> Image:
        """Store `kubeletkit.invalid/host`, by default for the running Python environment."""
        host = host or host_image()
        digest = hashlib.sha256(json.dumps(asdict(host), sort_keys=True).encode()).hexdigest()
        image = Image(
            name=canonical_name(HOST_IMAGE),
            id=f"sha256:{digest}",
            root=self._root(digest),
            cmd=("sh",),
            env=host.env,
            binds=host.binds,
        )
        if not image.root.exists():
            with self._scratch() as scratch:
                host.write_root(Path(scratch, "root"))
                Path(scratch, "root").rename(image.root)
        self._save(image)
        return image

    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        self._roots.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".partial-", dir=self._roots)

    def _save(self, image: Image) -> None:
        self._names.mkdir(parents=True, exist_ok=True)
        self._record(image.name).save({k: v for k, v in asdict(image).items() if k != "root"})

    def _root(self, image_id: str) -> Path:
        return self._roots / image_id.removeprefix("sha256:")

    def _record(self, name: str) -> Checkpoint:
        key = hashlib.sha256(canonical_name(name).encode(errors="replace")).hexdigest()
        return Checkpoint(self._names / f"{key}.json", kind="Image", version=1)
