"""The OCI runtime specification of a container. No I/O.

It names no cgroup. The runtime moves the container into one between `create` and `start`, so that
a CPU limit of a few millicores does not throttle crun's own work.
"""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kubeletkit.internal.cdi import DeviceNode, Hook, Mount
from kubeletkit.internal.model import Json
from kubeletkit.runtime.security import Security

_MASKED = (
    *("/proc/acpi", "/proc/asound", "/proc/interrupts", "/proc/kcore", "/proc/keys"),
    *("/proc/latency_stats", "/proc/timer_list", "/proc/sched_debug", "/proc/scsi"),
    *("/sys/firmware", "/sys/devices/virtual/powercap"),
)
_READ_ONLY = ("/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger")
_INERT = ("nosuid", "noexec", "nodev")


@dataclass(frozen=True, slots=True)
class Plan:
    """Everything about a container that has been decided or looked up."""

    rootfs: str
    args: Sequence[str]
    env: Mapping[str, str]
    security: Security
    cwd: str = "/"
    terminal: bool = False
    oom_score_adj: int = 0
    namespaces: Mapping[str, str | None] = field(default_factory=dict)
    """By OCI type, the file of a namespace to join, or None for a new one."""
    mounts: Sequence[Mount] = ()
    """Of two at one path, the later wins."""
    devices: Sequence[DeviceNode] = ()
    """Nodes to make. Each has its type and numbers."""
    hooks: Sequence[Hook] = ()
    annotations: Mapping[str, str] = field(default_factory=dict)


def oci_spec(plan: Plan) -> Json:
    hooks: dict[str, list[Json]] = {}
    for hook in plan.hooks:
        entry = {"path": hook.path, "args": [*hook.args] or [hook.path], "env": _pairs(hook.env)}
        timeout = {"timeout": hook.timeout} if hook.timeout else {}
        hooks.setdefault(hook.name, []).append(entry | timeout)
    return {
        "ociVersion": "1.0.0",
        "root": {"path": plan.rootfs, "readonly": plan.security.read_only_root},
        "process": _process(plan),
        "mounts": _mounts(plan),
        "hooks": hooks,
        # crun takes orders from these prefixes; containerd would not pass them on.
        "annotations": {
            key: value
            for key, value in plan.annotations.items()
            if not key.startswith(("run.oci.", "module.wasm.", "org.systemd.", "org.criu."))
        },
        "linux": {
            "namespaces": [
                {"type": kind} | ({"path": path} if path else {})
                for kind, path in {"mount": None, **plan.namespaces}.items()
            ],
            "devices": [_device(device) for device in plan.devices],
            "rootfsPropagation": "rshared" if propagates(plan.mounts, "shared") else "rslave",
            "maskedPaths": [*_MASKED] if plan.security.masked_proc else [],
            "readonlyPaths": [*_READ_ONLY] if plan.security.masked_proc else [],
        },
    }


def clean(path: str) -> str:
    """A container's path, absolute and with no `..`."""
    return posixpath.normpath("/" + path.lstrip("/"))


def propagates(mounts: Sequence[Mount], *modes: str) -> bool:
    """Whether one of them is in one of these modes, such as `shared`, recursively or not."""
    return any(mode in m.options or f"r{mode}" in m.options for m in mounts for mode in modes)


def _options(mount: Mount) -> list[str]:
    """A bind follows the node's later mounts only if it asks to."""
    chosen = propagates([mount], "private", "slave", "shared", "unbindable")
    return [*mount.options, *["rprivate"] * (mount.type in (None, "bind") and not chosen)]


def _process(plan: Plan) -> Json:
    security = plan.security
    bounding = sorted(f"CAP_{name}" for name in security.capabilities)
    return {
        "terminal": plan.terminal,
        "user": {"uid": security.uid, "gid": security.gid, "additionalGids": [*security.groups]},
        "args": [*plan.args],
        "env": _pairs(plan.env),
        "cwd": clean(plan.cwd),
        "capabilities": {"bounding": bounding, "effective": bounding, "permitted": bounding},
        "noNewPrivileges": security.no_new_privileges,
        "oomScoreAdj": plan.oom_score_adj,
    }


def _mounts(plan: Plan) -> list[Json]:
    given = {clean(mount.container_path): mount for mount in plan.mounts}
    kernel = {mount.container_path: mount for mount in _kernel_mounts(plan)}
    by_path = {p: m for p, m in kernel.items() if posixpath.dirname(p) not in given} | given
    # Parents go first, or they would hide their children.
    return [
        {
            "destination": path,
            "source": mount.host_path,
            "type": mount.type or "bind",
            "options": _options(mount),
        }
        for path, mount in sorted(by_path.items(), key=lambda item: item[0].count("/"))
    ]


def _kernel_mounts(plan: Plan) -> Iterator[Mount]:
    yield Mount("proc", "/proc", _INERT, "proc")
    yield Mount("sysfs", "/sys", (*_INERT, "rw" if plan.security.privileged else "ro"), "sysfs")
    yield Mount("tmpfs", "/dev", ("nosuid", "strictatime", "mode=755", "size=65536k"), "tmpfs")
    terminals = ("nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620")
    yield Mount("devpts", "/dev/pts", terminals, "devpts")
    if "ipc" in plan.namespaces:
        yield Mount("mqueue", "/dev/mqueue", _INERT, "mqueue")


def _device(device: DeviceNode) -> Json:
    return {
        "path": clean(device.path),
        "type": device.type,
        "major": device.major or 0,
        "minor": device.minor or 0,
        "fileMode": 0o666 if device.file_mode is None else device.file_mode,
        "uid": device.uid or 0,
        "gid": device.gid or 0,
    }


def _pairs(env: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in env.items()]
