"""What is mounted in a container: host paths, device files and its own cgroup. These block."""

import errno
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kubeletkit.internal import linux
from kubeletkit.internal.cdi import DeviceNode, Mount
from kubeletkit.internal.cgroups import Cgroup
from kubeletkit.runtime import StartFailure
from kubeletkit.runtime.spec import clean

_ALWAYS_ALLOWED = {f"/dev/{n}" for n in ("null", "zero", "full", "random", "urandom", "tty")}
_NOT_THE_HOSTS = {"pts", "shm", "mqueue", "console", "ptmx"}


def bind(source: Path | str, target: str, *, writable: bool = True) -> Mount:
    return Mount(os.fspath(source), clean(target), ("rbind", "rw" if writable else "ro"))


def create_sources(mounts: Sequence[Mount]) -> None:
    """A missing host path becomes a directory, as containerd makes it."""
    for mount in mounts:
        if not os.path.lexists(mount.host_path):
            os.makedirs(mount.host_path, 0o755, exist_ok=True)


def create_filesystem(path: Path, kind: str, options: str) -> None:
    """A directory that exists is left alone: it was made before the node restarted."""
    if not path.exists():
        path.mkdir(parents=True)
        try:
            linux.mount(path, kind, kind, options=options)
        except OSError:
            path.rmdir()
            raise


def unmounting(remove: Callable[[], None]) -> None:
    """Repeat `remove`, which deletes a tree, and detach each mount that stops it.

    Those are memory volumes, and what containers have left mounted in a Bidirectional volume.
    """
    while True:
        try:
            return remove()
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            # Or else the unmounting would spread to the mounts that these are copies of.
            linux.mount(error.filename, flags=linux.Mount.PRIVATE | linux.Mount.RECURSIVE)
            linux.unmount(error.filename)


def uncovered(ours: Sequence[Mount], asked: Sequence[Mount]) -> list[Mount]:
    """Those of `ours` not below one of `asked`, in whose source they would leave a mount point."""
    taken = tuple(f"{clean(mount.container_path)}/" for mount in asked)
    return [mount for mount in ours if not mount.container_path.startswith(taken)]


def without_devices(mount: Mount, granted: Sequence[DeviceNode]) -> Mount:
    """Refuse to open devices that were mounted but not granted, as a device cgroup would."""
    source = mount.host_path
    usable = source in _ALWAYS_ALLOWED or clean(mount.container_path) == "/dev"
    if usable or any(Path(d.host_path or d.path).is_relative_to(source) for d in granted):
        return mount
    return replace(mount, options=(*mount.options, "nodev"))


def split_closed(devices: Sequence[DeviceNode]) -> tuple[list[DeviceNode], list[Mount]]:
    """The devices that may be opened, and mounts that show the others but refuse to open them."""
    usable, closed = [], []
    for device in devices:
        source = device.host_path or device.path
        # On a real node, too, permissions bind neither a FIFO nor what every container has.
        free = device.type == "p" or Path(source).is_fifo() or source in _ALWAYS_ALLOWED
        if free or device.access.strip("m"):
            usable.append(device)
        else:
            shown = (
                "/dev/null" if device.major is not None and not Path(source).exists() else source
            )
            closed.append(Mount(shown, clean(device.path), ("rbind", "nodev")))
    return usable, closed


def device_files(
    devices: Sequence[DeviceNode], *, may_make: bool
) -> tuple[list[Mount], list[DeviceNode]]:
    """Split devices into those to bind from the host, and those that must be made afresh."""
    binds, nodes = [], []
    for device in devices:
        source = device.host_path or device.path
        described = device.type == "p" or (device.type is not None and device.major is not None)
        if described and may_make:
            nodes.append(device)
            continue
        try:
            found = os.stat(source)
        except OSError as error:
            fix = "; only a node started by root can make one" if described else ""
            cause = f"stat {source}: {os.strerror(error.errno or 0).lower()}{fix}"
            raise StartFailure.create(f"failed to generate spec: {cause}") from error
        kind = {stat.S_IFCHR: "c", stat.S_IFBLK: "b"}.get(stat.S_IFMT(found.st_mode))
        if not (kind or stat.S_ISDIR(found.st_mode) or stat.S_ISFIFO(found.st_mode)):
            raise StartFailure.create(f"failed to generate spec: {source}: not a device node")
        if kind and may_make and (device.file_mode, device.uid, device.gid) != (None, None, None):
            mode = stat.S_IMODE(found.st_mode) if device.file_mode is None else device.file_mode
            major, minor = os.major(found.st_rdev), os.minor(found.st_rdev)
            nodes.append(replace(device, type=kind, major=major, minor=minor, file_mode=mode))
        else:
            binds.append(bind(source, device.path))
    return binds, nodes


def host_devices(directory: str = "/dev") -> Iterator[Mount]:
    """Every device of the machine, for a privileged container."""
    for parent, children, names in os.walk(directory):
        children[:] = [child for child in children if child not in _NOT_THE_HOSTS]
        for path in (Path(parent, name) for name in names if name not in _NOT_THE_HOSTS):
            if not path.is_symlink() and (path.is_char_device() or path.is_block_device()):
                yield bind(path, str(path))


def cgroup_mounts(cgroup: Cgroup) -> Iterator[Mount]:
    """Show a container its own cgroup where programs look for their limits."""
    if cgroup.version == 2:
        yield bind(cgroup.directory("memory"), "/sys/fs/cgroup", writable=False)
        return
    yield Mount("tmpfs", "/sys/fs/cgroup", ("nosuid", "noexec", "nodev", "mode=755"), "tmpfs")
    for hierarchy, directory in cgroup.directories.items():
        for controller in hierarchy.split(","):
            yield bind(directory, f"/sys/fs/cgroup/{controller}", writable=False)
