"""A pod's kernel parameters. Only those that belong to one of its own namespaces can be set."""

from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path

from kubeletkit.internal import linux
from kubeletkit.internal.model import Json
from kubeletkit.internal.tasks.executor import in_daemon_thread

_SWAP = str.maketrans("./", "/.")
_PREFIXES = {"Net": ("net.",), "IPC": ("kernel.sem", "kernel.shm", "kernel.msg", "fs.mqueue.")}
_HOST_FIELDS = {"Net": "hostNetwork", "IPC": "hostIPC"}
_OCI_NAMES = {"Net": "network", "IPC": "ipc"}


def dotted(name: str) -> str:
    """A name may be spelled as a path. Dots and slashes then have each other's meaning."""
    return name.translate(_SWAP) if "/" in name.partition(".")[0] else name


def of_pod(pod: Json) -> dict[str, str]:
    listed = (pod["spec"].get("securityContext") or {}).get("sysctls") or ()
    return {dotted(each["name"]): each.get("value", "") for each in listed}


def namespace_of(name: str) -> str | None:
    """`Net` or `IPC`, or None for a parameter of the whole machine."""
    return next((kind for kind, prefixes in _PREFIXES.items() if name.startswith(prefixes)), None)


def objection(pod: Json, name: str) -> str | None:
    """Why setting it would reach beyond the pod, if it would."""
    if (kind := namespace_of(name)) is None or "//" in name:
        return f'"{name}" is not known to be namespaced'
    if pod["spec"].get(_HOST_FIELDS[kind]):
        return f'"{name}" not allowed with host {kind} enabled'
    return None


def apply(pod: Json, namespaces: Mapping[str, str | None]) -> None:
    """Set them in `namespaces`, which are files by OCI type. Blocks; raises `OSError`."""

    def inside() -> None:
        for name, value in of_pod(pod).items():
            namespace = namespaces.get(_OCI_NAMES.get(namespace_of(name) or "", ""))
            if (why := objection(pod, name)) or not namespace:
                raise OSError(f"forbidden sysctl: {why or name}")
            # /proc/sys shows each thread the parameters of the namespaces that it is in.
            with open(namespace, "rb") as file:
                linux.setns(file.fileno())
            try:
                Path("/proc/sys", name.translate(_SWAP)).write_text(value)
            except OSError as error:
                raise OSError(f"cannot set sysctl {name} to {value!r}: {error.strerror}") from error

    if of_pod(pod):
        in_daemon_thread(inside, Future[None]()).result()
