"""Linux's system calls for processes, namespaces and mounts, on any build of Python.

Python offers a call only if the C library that it was compiled against had it. The portable builds
(conda-forge's, and python-build-standalone, which uv and rules_python download) are compiled
against a very old one, and so lack `os.pidfd_open`, `os.memfd_create`, `posix_spawn(setsid=True)`
and more. This module asks the C library that is loaded at run time instead. It needs Linux 5.4,
and glibc 2.27 or musl. Every failure is an `OSError`.
"""

import asyncio
import contextlib
import ctypes
import enum
import fcntl
import os
import signal
import socket
import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

_MACHINE = os.uname().machine
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(_MACHINE, _MACHINE)
"""This machine's processor, as Kubernetes and images name it."""

_libc = ctypes.CDLL(None, use_errno=True)

# glibc wraps these two only from 2.36 on. Every architecture of Kubernetes numbers them alike.
_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN = 424, 434
_P_PIDFD = 3
_MFD_CLOEXEC = 0x1
_MNT_DETACH, _UMOUNT_NOFOLLOW = 0x2, 0x8
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SPAWN_SETSIGDEF, _SPAWN_SETSIGMASK, _SPAWN_SETSID = 0x4, 0x8, 0x80
_SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFNETMASK, _IFF_UP = 0x8914, 0x8916, 0x891C, 0x1
_OVERLAYFS_SUPER_MAGIC = 0x794C7630

# Room for any structure that only the C library looks into. The largest here has 336 bytes.
_Opaque = ctypes.c_long * 128


class Namespace(enum.IntFlag):
    MOUNT = 0x20000
    CGROUP = 0x2000000
    UTS = 0x4000000
    IPC = 0x8000000
    USER = 0x10000000
    PID = 0x20000000
    NETWORK = 0x40000000


class Mount(enum.IntFlag):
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


def spawn(argv: Sequence[str | Path], env: Mapping[str, str], files: Mapping[int, int]) -> int:
    """Start a program in a session of its own, with no signal ignored or blocked. Returns its PID.

    It is looked up on our own PATH. `files` maps its descriptors to ours, and a standard stream
    that is left out is /dev/null.
    """
    pid, actions, attributes, signals = ctypes.c_int(), _Opaque(), _Opaque(), _Opaque()
    arguments, variables = _strings(argv), _strings(f"{name}={env[name]}" for name in env)

    def call(name: str, *parameters: object) -> None:
        if number := getattr(_libc, name)(*parameters):  # This family returns its errno.
            raise OSError(number, os.strerror(number), str(argv[0]))

    with contextlib.ExitStack() as stack:
        call("posix_spawn_file_actions_init", actions)
        stack.callback(_libc.posix_spawn_file_actions_destroy, actions)
        for theirs, ours in files.items():
            # A copy above all of theirs, so that no dup2 overwrites the source of a later one.
            copy = fcntl.fcntl(ours, fcntl.F_DUPFD_CLOEXEC, max(2, *files) + 1)
            stack.callback(os.close, copy)
            call("posix_spawn_file_actions_adddup2", actions, copy, theirs)
        for theirs in {0, 1, 2} - files.keys():
            call("posix_spawn_file_actions_addopen", actions, theirs, b"/dev/null", os.O_RDWR, 0)
        call("posix_spawnattr_init", attributes)
        stack.callback(_libc.posix_spawnattr_destroy, attributes)
        call("posix_spawnattr_setsigmask", attributes, signals)
        _libc.sigfillset(signals)
        call("posix_spawnattr_setsigdefault", attributes, signals)
        call(
            "posix_spawnattr_setflags",
            attributes,
            _SPAWN_SETSID | _SPAWN_SETSIGMASK | _SPAWN_SETSIGDEF,
        )
        call(
            "posix_spawnp",
            ctypes.byref(pid),
            arguments[0],
            actions,
            attributes,
            arguments,
            variables,
        )
    return pid.value


def pidfd_open(pid: int) -> int:
    """A descriptor that names a process even if its PID is reused, and is readable at its end."""
    return _call("pidfd_open", pid, 0, number=_SYS_PIDFD_OPEN)


def send_signal(pidfd: int, number: int) -> None:
    """Signal a process, unless it has ended."""
    with contextlib.suppress(ProcessLookupError):
        _call("pidfd_send_signal", pidfd, number, 0, 0, number=_SYS_PIDFD_SEND_SIGNAL)


def reap(pidfd: int) -> int | None:
    """Block until a child ends, and return its exit code as a shell would. None for a stranger."""
    try:
        result = os.waitid(_P_PIDFD, pidfd, os.WEXITED)
    except ChildProcessError:
        return None
    assert result is not None
    return result.si_status + (0 if result.si_code == os.CLD_EXITED else 128)


async def readable(descriptor: int) -> None:
    """Wait until a descriptor is readable, in one task at a time."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when `parent`, which has just forked it, ends."""
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def adopt_orphans() -> None:
    """Make this process the parent of every descendant whose own parent ends."""
    _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def memfd_create(name: str) -> int:
    """A descriptor of an empty file in memory."""
    return _call("memfd_create", name.encode(), _MFD_CLOEXEC)


def unshare(namespaces: int) -> None:
    """Move the calling thread into new namespaces. For `Namespace.PID`, move its next children."""
    _call("unshare", namespaces)


def setns(descriptor: int) -> None:
    _call("setns", descriptor, 0)


def mount(
    target: Path | str,
    source: Path | str = "none",
    kind: str | None = None,
    flags: Mount = Mount.NONE,
    options: str = "",
) -> None:
    names = (os.fsencode(source), os.fsencode(target), kind and kind.encode())
    _call("mount", *names, flags, os.fsencode(options), path=target)


def unmount(target: Path | str) -> None:
    """Detach a tree at once, even if it is in use. A symlink is not followed."""
    _call("umount2", os.fsencode(target), _MNT_DETACH | _UMOUNT_NOFOLLOW, path=target)


def is_overlay(path: Path) -> bool:
    """Whether a path, or its nearest parent that exists, is on an overlay file system."""
    existing = next(each for each in (path, *path.parents) if os.path.exists(each))
    status = _Opaque()  # A struct statfs, which starts with the type.
    return _libc.statfs(os.fsencode(existing), status) == 0 and status[0] == _OVERLAYFS_SUPER_MAGIC


def bring_up_loopback(*addresses: str) -> None:
    """Start a new network namespace's loopback link, with further addresses of its own."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        for index, address in enumerate(addresses):
            for request, value in ((_SIOCSIFADDR, address), (_SIOCSIFNETMASK, "255.255.255.255")):
                fields = (f"lo:{index}".encode(), socket.AF_INET, socket.inet_aton(value))
                fcntl.ioctl(handle, request, struct.pack("16sH2x4s16x", *fields))


def _strings(texts: Iterable[str | Path]) -> ctypes.Array[ctypes.c_char_p]:
    encoded = [os.fsencode(text) for text in texts]
    if any(b"\0" in text for text in encoded):  # C would silently drop the rest.
        raise ValueError("embedded null byte")
    return (ctypes.c_char_p * (len(encoded) + 1))(*encoded)


def _call(
    name: str, /, *arguments: object, number: int | None = None, path: Path | str | None = None
) -> int:
    """Call the C library's function `name`, or else the system call `number`."""
    function = _libc.syscall if number else getattr(_libc, name)
    given = (number, *arguments) if number else arguments
    # ctypes would pass an int, and leave half of the register that the kernel reads undefined.
    result: int = function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in given))
    if result < 0:
        cause = ctypes.get_errno()
        raise OSError(cause, f"{name}: {os.strerror(cause)}", *([str(path)] if path else []))
    return result
