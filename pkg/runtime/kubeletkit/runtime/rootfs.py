"""A container's own writable root, made from an image that never changes. These block."""

import os
import re
import shutil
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

_MAX_ACCOUNTS_BYTES = 1 << 20


def create(image: Image, directory: Path, *, rootless: bool) -> Path:
    """Make the root inside `directory`, which must not exist."""
    root = directory / "root"
    directory.mkdir()
    if image.binds:  # The host image's root is a few entries, quicker to copy than to mount.
        _copy_skeleton(image.root, root)
        return root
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
    mounts = {path: Mount(path, path, ("rbind", "ro", "nodev")) for path in present}
    covered = [Path(other.container_path) for other in others if other.container_path != "/dev"]
    for other in others if image.binds else ():
        inside = "/" / resolve_within(root, other.container_path).relative_to(root)
        above = next((str(parent) for parent in inside.parents if str(parent) in mounts), None)
        if above is None or inside.exists():
            continue
        if any(p in covered for p in inside.parents if p.is_relative_to(above)):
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


def accounts(image: Image) -> Accounts:
    def read(path: str) -> str:
        with suppress(OSError):
            if (file := resolve_within(image.root, path)).is_file():
                with file.open(errors="replace") as text:
                    return text.read(_MAX_ACCOUNTS_BYTES)
        return ""

    return Accounts(image.user, read("/etc/passwd"), read("/etc/group"))


def _copy_skeleton(source: Path | str, target: Path | str) -> None:
    os.mkdir(target)
    os.chmod(target, os.stat(source).st_mode)
    with os.scandir(source) as entries:
        for entry in entries:
            copy = os.path.join(target, entry.name)
            if entry.is_dir(follow_symlinks=False):
                _copy_skeleton(entry.path, copy)
            else:
                shutil.copy(entry.path, copy, follow_symlinks=False)


def _escape(path: Path) -> str:
    return re.sub(r"([\\:,])", r"\\\1", str(path))
