"""A container's own writable root, made from an image that never changes. These block."""

import functools
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kubeletkit.images.confined import resolve_within
from kubeletkit.images.store import Image
from kubeletkit.internal import linux
from kubeletkit.internal.cdi import Mount
from kubeletkit.internal.linux import processes
from kubeletkit.internal.linux.trees import remove_tree
from kubeletkit.runtime.security import Accounts
from kubeletkit.runtime.spec import clean

_MAX_ACCOUNTS_BYTES = 1 << 20


def create(image: Image, directory: Path, *, rootless: bool) -> Path:
    """Make the root inside `directory`, which must not exist."""
    root = directory / "root"
    directory.mkdir()
    upper, work = directory / "upper", directory / "work"
    for path in (root, upper, work):
        path.mkdir()
        path.chmod(0o755)
    layers = f"lowerdir={_escape(image.root)},upperdir={_escape(upper)},workdir={_escape(work)}"
    try:
        # Without `volatile`, unmounting waits for the whole disk to be flushed.
        options = layers + ",volatile" + ",userxattr" * rootless
        linux.mount(root, "overlay", "overlay", options=options)
    except OSError:  # An old kernel, or a state directory that is itself on an overlay.
        if failure := processes.run(["cp", "-a", "--", f"{image.root}/.", root]):
            raise OSError(f"cannot copy the image: {failure}") from None
    return root


def make_mount_point(root: Path) -> None:
    """crun makes the mount that holds a root private, which would cut off the volumes on it."""
    if not os.path.ismount(root):
        linux.mount(root, root, flags=linux.Mount.BIND)


def remove(directory: Path) -> None:
    with suppress(OSError):  # It is not always a mount.
        linux.unmount(directory / "root")
    remove_tree(directory)


def image_mounts(image: Image, root: Path, others: Sequence[Mount]) -> list[Mount]:
    """The host image's binds. One that lacks a mount point for `others` gets it by an overlay."""
    present = filter(os.path.exists, image.binds)  # One deleted folder must not stop every pod.
    mounts = {path: _read_only(path) for path in present}
    covered = {clean(other.container_path) for other in others} - {"/dev"}
    for other in others if image.binds else ():
        inside, parents = _resolve(image.root, other.container_path)
        above = next((parent for parent in parents if parent in mounts), None)
        if above is None or os.path.exists(inside):
            continue
        if covered.intersection(parents[: parents.index(above) + 1]):
            continue
        point = resolve_within(root, os.path.realpath(inside))
        point.parent.mkdir(parents=True, exist_ok=True)
        if other.type is None and not os.path.isdir(other.host_path):
            point.touch()
        else:
            point.mkdir(exist_ok=True)
        layers = f"lowerdir={_escape(root / above.lstrip('/'))}:{_escape(Path(above))}"
        mounts[above] = Mount("overlay", above, ("ro", "nodev", layers), "overlay")
    return list(mounts.values())


@functools.lru_cache
def _read_only(path: str) -> Mount:
    return Mount(path, path, ("rbind", "ro", "nodev"))


@functools.lru_cache
def _resolve(root: Path, path: str) -> tuple[str, tuple[str, ...]]:
    """Where `path` leads in an image, and the folders above that, the nearest first."""
    inside = "/" / resolve_within(root, path).relative_to(root)
    return str(inside), tuple(map(str, inside.parents))


def accounts(image: Image) -> Accounts:
    return Accounts(image.user, _read(image.root, "/etc/passwd"), _read(image.root, "/etc/group"))


@functools.lru_cache(16)
def _read(root: Path, path: str) -> str:
    with suppress(OSError):
        if (file := resolve_within(root, path)).is_file():
            with file.open(errors="replace") as text:
                return text.read(_MAX_ACCOUNTS_BYTES)
    return ""


def _escape(path: Path) -> str:
    return re.sub(r"([\\:,])", r"\\\1", str(path))
