"""Linux namespaces and mounts, for a process that is about to become a private machine.

Call `unshare` first, in a process with one thread. Nothing here is then seen by the host.
"""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from kubeletkit.core import KubeletKitError
from kubeletkit.internal import linux
from kubeletkit.internal.linux import Mount, Namespace, mount

_SWITCHES = {
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "user.max_user_namespaces": ("0", "15000"),
}


def unshare(namespaces: Namespace) -> None:
    """Enters a new mount namespace and the others named. An ordinary user becomes its root.

    Raises `KubeletKitError` with the remedy where the machine forbids it.
    """
    with _explained():
        become_root()
        linux.unshare(namespaces | Namespace.MOUNT)
        mount("/", flags=Mount.PRIVATE | Mount.RECURSIVE)


def become_root() -> None:
    """Makes an ordinary user the root of a new user namespace. Raises as `unshare` does."""
    uid, gid = os.geteuid(), os.getegid()
    if uid:
        with _explained():
            linux.unshare(Namespace.USER)
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"0 {uid} 1")
            Path("/proc/self/gid_map").write_text(f"0 {gid} 1")
            linux.unshare(Namespace.UTS)  # AppArmor may allow the above, but not its use.


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    uid = os.geteuid()
    try:
        yield
    except OSError as error:
        kind = "user namespaces" if uid else "namespaces"
        raise KubeletKitError(
            f"this machine forbids {kind} ({error.strerror}). {remedy(uid)}"
        ) from None


def remedy(uid: int, sysctls: Path = Path("/proc/sys")) -> str:
    """Says how to allow namespaces for this user on this machine."""
    for name, (forbids, allows) in _SWITCHES.items() if uid else ():
        with contextlib.suppress(OSError):
            if (sysctls / name.replace(".", "/")).read_text().strip() == forbids:
                return f"Allow them with `sudo sysctl -w {name}={allows}`, or run as root."
    return "In a container, start it with --privileged." + (" Else run as root." if uid else "")


def bind(source: Path | str, target: Path, *, read_only: bool = False) -> None:
    """Shows a file or folder at `target` too, which is created if it is missing."""
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.mkdir() if os.path.isdir(source) else target.touch()
    mount(target, source, flags=Mount.BIND | Mount.RECURSIVE)
    if read_only:
        mount(target, flags=Mount.BIND | Mount.REMOUNT | Mount.READ_ONLY)


def detach(target: Path | str) -> None:
    """Unmounts a tree. A user namespace may not unmount what it inherited: that is left."""
    with contextlib.suppress(OSError):
        linux.unmount(target)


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
