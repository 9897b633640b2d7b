"""Linux namespaces and mounts, for a process that is about to become a private machine.

Call `unshare` first, in a process with one thread. Nothing here is then seen by the host.
"""

import contextlib
import ctypes
import enum
import fcntl
import os
import shutil
import signal
import socket
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from kubeletkit.cluster._errors import ClusterError

_libc = ctypes.CDLL(None, use_errno=True)


class Namespace(enum.IntFlag):
    MOUNT = 0x20000
    CGROUP = 0x2000000
    UTS = 0x4000000
    IPC = 0x8000000
    USER = 0x10000000
    PID = 0x20000000
    NETWORK = 0x40000000


class Flag(enum.IntFlag):
    NONE = 0
    READ_ONLY = 0x1
    NO_SUID = 0x2
    NO_DEVICES = 0x4
    NO_EXEC = 0x8
    REMOUNT = 0x20
    BIND = 0x1000
    MOVE = 0x2000
    RECURSIVE = 0x4000
    PRIVATE = 0x40000
    SHARED = 0x100000


_SWITCHES = {
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "user.max_user_namespaces": ("0", "15000"),
}


def unshare(namespaces: Namespace) -> None:
    """Enters a new mount namespace and the others named. An ordinary user becomes its root.

    Raises `ClusterError` with the remedy where the machine forbids it.
    """
    uid, gid = os.geteuid(), os.getegid()
    try:
        _call("unshare", namespaces | Namespace.MOUNT | (Namespace.USER if uid else 0))
        if uid:
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"0 {uid} 1")
            Path("/proc/self/gid_map").write_text(f"0 {gid} 1")
        mount("/", flags=Flag.PRIVATE | Flag.RECURSIVE)
    except OSError as error:
        kind = "user namespaces" if uid else "namespaces"
        raise ClusterError(
            f"this machine forbids {kind} ({error.strerror}). {remedy(uid)}"
        ) from None


def remedy(uid: int, sysctls: Path = Path("/proc/sys")) -> str:
    """Says how to allow namespaces for this user on this machine."""
    for name, (forbids, allows) in _SWITCHES.items() if uid else ():
        with contextlib.suppress(OSError):
            if (sysctls / name.replace(".", "/")).read_text().strip() == forbids:
                return f"Allow them with `sudo sysctl -w {name}={allows}`, or run as root."
    return "In a container, start it with --privileged." + (" Else run as root." if uid else "")


def mount(
    target: Path | str,
    source: Path | str = "none",
    kind: str | None = None,
    flags: Flag = Flag.NONE,
    options: str = "",
) -> None:
    arguments = (os.fsencode(source), os.fsencode(target), kind and kind.encode())
    _call("mount", *arguments, ctypes.c_ulong(flags), options.encode(), path=target)


def bind(source: Path | str, target: Path, *, read_only: bool = False) -> None:
    """Shows a file or folder at `target` too, which is created if it is missing."""
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.mkdir() if os.path.isdir(source) else target.touch()
    mount(target, source, flags=Flag.BIND | Flag.RECURSIVE)
    if read_only:
        mount(target, flags=Flag.BIND | Flag.REMOUNT | Flag.READ_ONLY)


def detach(target: Path | str) -> None:
    """Unmounts a tree. A user namespace may not unmount what it inherited: that is left."""
    with contextlib.suppress(OSError):
        _call("umount2", os.fsencode(target), 2)


def cover(folder: Path, keep: Iterable[Path] = ()) -> None:
    """Puts an empty, writable folder over `folder`. Those of `keep` that lie in it stay visible."""
    below = {path for path in keep if folder in path.parents and path.exists()}
    with _held(folder) as original:
        mount(folder, "tmpfs", "tmpfs", options="mode=755")
        for path in sorted(below):
            if below.isdisjoint(path.parents):
                _keep(original / path.relative_to(folder), path)


def make_private(folder: Path) -> None:
    """Gives this namespace an empty `folder` of its own, even if the host has none."""
    if not folder.is_dir():
        # No mount point may be made on the host, so the parent is rebuilt entry by entry.
        entries = list(folder.parent.iterdir())
        links = {entry: os.readlink(entry) for entry in entries if entry.is_symlink()}
        cover(folder.parent, (entry for entry in entries if entry not in links))
        for link, target in links.items():
            link.symlink_to(target)
        folder.mkdir()
    cover(folder)


def hide_kubelet(root: Path, cdi: Path, keep: Iterable[Path] = ()) -> None:
    """Shows `root` as /var/lib/kubelet and `cdi` as /var/run/cdi, and hides a real kubelet.

    The rest of /var/lib, /run, /var/log and /etc/cdi is empty and private, but for `keep`.
    """
    kept = [path.resolve() for path in (root, cdi, Path("/etc/resolv.conf"), *keep)]
    # A home folder in /var/lib, as CI servers have, stays whole: its links lead all over it.
    kept += [Path(*path.parts[:4]) for path in kept if path.is_relative_to("/var/lib")]
    with _held(root) as held_root, _held(cdi) as held_cdi:
        for folder in {
            Path(name).resolve() for name in ("/run", "/var/run", "/var/lib", "/var/log")
        }:
            if folder.is_dir():
                cover(folder, kept)
        make_private(Path("/etc/cdi"))
        bind(held_root, Path("/var/lib/kubelet"))
        bind(held_cdi, Path("/var/run").resolve() / "cdi")


def bring_up_loopback(*addresses: str) -> None:
    """Starts a new network namespace's loopback link, with further addresses of its own."""
    set_flags, set_address, set_mask, up = 0x8914, 0x8916, 0x891C, 0x1
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))
        for index, address in enumerate(addresses):
            for request, value in ((set_address, address), (set_mask, "255.255.255.255")):
                fields = (f"lo:{index}".encode(), socket.AF_INET, socket.inet_aton(value))
                fcntl.ioctl(handle, request, struct.pack("16sH2x4s16x", *fields))


def is_overlay(path: Path) -> bool:
    """Whether a path, or its nearest parent that exists, is on an overlay file system."""
    existing = next(each for each in (path, *path.parents) if os.path.exists(each))
    status = (ctypes.c_long * 32)()  # A struct statfs, which starts with the type.
    return _libc.statfs(os.fsencode(existing), status) == 0 and status[0] == 0x794C7630


def die_with_parent(parent: int) -> None:
    """Has the kernel kill this process when `parent`, which has just forked it, ends."""
    _call("prctl", 1, signal.SIGKILL, 0, 0, 0)  # PR_SET_PDEATHSIG
    if os.getppid() != parent:
        os._exit(1)


def adopt_orphans() -> None:
    """Makes this process the parent of every descendant whose own parent ends."""
    _call("prctl", 36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER


def _keep(source: Path, target: Path) -> None:
    # A bound file dies when the host replaces it, as ldconfig does with /etc/ld.so.cache.
    if source.is_file() and os.access(source, os.R_OK):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)
    else:
        bind(source, target)


@contextlib.contextmanager
def _held(path: Path) -> Iterator[Path]:
    """Yields a name for `path` that still works once the path is covered."""
    descriptor = os.open(path, os.O_PATH)
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def _call(name: str, *arguments: object, path: Path | str | None = None) -> None:
    if getattr(_libc, name)(*arguments) != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}", path and str(path))
