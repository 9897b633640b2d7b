"""Unpacked images on disk: `roots/DIGEST/` holds the files, and `names/HASH.json` a name's record.

A root is complete before it is renamed into place and never changes afterwards, so one process
can load images while another runs them.
"""

import hashlib
import json
import re
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from kubeletkit.images.archive import Archive, Packed
from kubeletkit.images.host import HOST_IMAGE, HostImage, host_image
from kubeletkit.images.layers import apply_layer
from kubeletkit.images.tar import ArchiveError, Budget, Tar
from kubeletkit.internal.store import Checkpoint

MAX_BYTES = 16 << 30
MAX_ENTRIES = 1_000_000

_NAME = re.compile(r"[\w.-]+(:\d+)?(/[a-z0-9][a-z0-9._-]*)+(:\w[\w.-]*|@\w+:[0-9a-f]+)", re.ASCII)
# What `tarfile`, `gzip` and the file system make of damaged input.
_DAMAGE = (tarfile.TarError, zlib.error, EOFError, OSError, ValueError, IndexError, RecursionError)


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
        record |= {key: tuple(value) for key, value in record.items() if isinstance(value, list)}
        return Image(root=self._root(record["id"]), **record)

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

    def load(
        self,
        archive: Path,
        name: str | None = None,
        *,
        max_bytes: int = MAX_BYTES,
        max_entries: int = MAX_ENTRIES,
    ) -> list[Image]:
        """Add the images of an OCI or `docker save` archive, under their names or else `name`.

        The limits hold for the archive, and again for its layers together. Raises `ArchiveError`,
        and then no name has changed.
        """
        self._roots.mkdir(0o700, parents=True, exist_ok=True)
        with read_archive(archive, name, self._roots, Budget(max_bytes, max_entries)) as packed:
            budget = Budget(max_bytes, max_entries)
            with self._scratch() as scratch:
                for image in packed:
                    self._unpack(image, Path(scratch, "root"), budget)
            images = [
                Image(each, image.id, self._root(image.id), **image.defaults)
                for image in packed
                for each in image.names
            ]
            for loaded in images:
                self._save(loaded)
        return images

    def _unpack(self, image: Packed, draft: Path, budget: Budget) -> None:
        root = self._root(image.id)
        if root.exists():
            return
        draft.mkdir()
        draft.chmod(0o755)
        for layer in image.read_layers(budget):
            apply_layer(layer, draft)
        try:
            draft.rename(root)
        except OSError:
            if not root.exists():  # Otherwise another process loaded it meanwhile.
                raise
            shutil.rmtree(draft)

    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        self._roots.mkdir(0o700, parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".partial-", dir=self._roots)

    def _save(self, image: Image) -> None:
        self._names.mkdir(parents=True, exist_ok=True)
        self._record(image.name).save({k: v for k, v in asdict(image).items() if k != "root"})

    def _root(self, image_id: str) -> Path:
        return self._roots / image_id.removeprefix("sha256:")

    def _record(self, name: str) -> Checkpoint:
        key = hashlib.sha256(canonical_name(name).encode(errors="replace")).hexdigest()
        return Checkpoint(self._names / f"{key}.json", kind="Image", version=1)


@contextmanager
def read_archive(
    archive: Path, name: str | None, scratch_parent: Path, budget: Budget | None = None
) -> Iterator[list[Packed]]:
    """The archive's images under their final names. Their files last until the block ends.

    Raises `ArchiveError`, also for damage that the block finds while it reads them.
    """
    try:
        with (
            tempfile.TemporaryDirectory(prefix=".partial-", dir=scratch_parent) as scratch,
            archive.open("rb") as file,
        ):
            tar = Tar(file, budget or Budget(MAX_BYTES, MAX_ENTRIES))
            packed = Archive(tar, Path(scratch)).images()
            count = len({image.id for image in packed})
            yield [replace(image, names=_names(image, name, count)) for image in packed]
    except _DAMAGE as error:
        cause = str(error)
        if isinstance(error, tarfile.ReadError):
            cause = f"it is not a whole tar file ({error})"
        raise ArchiveError(f"cannot load {archive}: {cause}") from error


def check_layers(
    images: Iterable[Packed], *, max_bytes: int = MAX_BYTES, max_entries: int = MAX_ENTRIES
) -> None:
    """Apply `load`'s limits and digests to layers that another program will unpack."""
    budget = Budget(max_bytes, max_entries)
    for image in {image.id: image for image in images}.values():
        for layer in image.read_layers(budget):
            for _ in layer.members():
                pass


def _names(image: Packed, given: str | None, image_count: int) -> tuple[str, ...]:
    if given is not None and image_count > 1:
        raise ArchiveError(f"it holds {image_count} images, so one name cannot be given")
    names = image.names if given is None else [given]
    if not names:
        raise ArchiveError("its image has no name; give it one with --as NAME")
    for name in names:
        if len(name) > 512 or not _NAME.fullmatch(canonical_name(name)):
            raise ArchiveError(f"{name[:200]!r} is not an image name, such as example.com/app:v1")
        if canonical_name(name) == canonical_name(HOST_IMAGE):
            raise ArchiveError(f"the name {HOST_IMAGE} is reserved")
    return tuple(map(canonical_name, names))
