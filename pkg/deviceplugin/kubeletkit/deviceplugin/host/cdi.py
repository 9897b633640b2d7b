"""A resource's CDI file, which says where each allocated device is now.

The kubelet replays only a CDI name, and the runtime looks it up at every start of the container.
"""

import contextlib
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from kubeletkit.core import UsageError
from kubeletkit.deviceplugin.host._config import HostResource
from kubeletkit.deviceplugin.host._grants import Grant, Host
from kubeletkit.deviceplugin.host.scan import File
from kubeletkit.internal.cdi import CdiError, ContainerEdits, DeviceNode, Mount
from kubeletkit.internal.cdi.files import load_spec, spec_path, write_spec
from kubeletkit.internal.cdi.names import parse_name
from kubeletkit.internal.cdi.spec import Spec
from kubeletkit.internal.store import discard

# Not the resource's name, since not every one is a valid kind.
KIND = "kubeletkit.invalid/device"


def cdi_name(files: Sequence[File], host: Host, grants: Iterable[Grant]) -> str:
    """The shares of a device have one name, which keeps the file small."""
    known = (grant.cdi for grant in set(grants) if grant.cdi and host.reach(grant) == list(files))
    return min(known, default=f"{KIND}=d{os.urandom(8).hex()}")


class CdiFile:
    def __init__(self, directory: Path, resource: HostResource, flag: str = "--cdi") -> None:
        self._directory = directory
        self._resource = resource
        self._flag = flag
        name = resource.name + flag.removeprefix("--cdi")  # A plugin and a driver may both run.
        self._identifier = f"{name[-100:]}-{zlib.crc32(name.encode()):08x}"

    def check_directory(self) -> None:
        with contextlib.suppress(OSError):
            self._directory.mkdir(parents=True, exist_ok=True)
        if not (self._directory.is_dir() and os.access(self._directory, os.W_OK)):
            raise UsageError(
                f"{self._flag} needs to write to {self._directory}: mount the node's CDI "
                "directory there, or name it in $CDI_ROOT"
            )

    def update(self, host: Host, grants: Iterable[Grant]) -> None:
        reached = {grant.cdi: host.reach(grant) for grant in set(grants) if grant.cdi}
        self.define({parse_name(name).device: files for name, files in reached.items() if files})

    def define(self, named: Mapping[str, Sequence[File]]) -> None:
        """Define only these, so that the runtime refuses a device that is not there."""
        devices = {name: self._edits(files) for name, files in named.items()}
        path = spec_path(self._directory, KIND, self._identifier)
        if not devices:
            discard(path)
            return
        spec = Spec(KIND, devices)
        # A runtime reads all CDI files again whenever one is written.
        with contextlib.suppress(CdiError):
            if load_spec(path) == spec:
                return
        write_spec(self._directory, spec, self._identifier)

    def _edits(self, files: Sequence[File]) -> ContainerEdits:
        permissions = self._resource.permissions
        options = ("rbind", "rw" if "w" in permissions else "ro")
        names = [(file, path) for file in files for _, path in file.places]
        return ContainerEdits(
            # Runtimes do not follow a link in a device's host path.
            device_nodes=[
                DeviceNode(path, host_path=file.real_path, permissions=permissions)
                for file, path in names
                if file.is_device
            ],
            mounts=[
                Mount(file.real_path, path, options) for file, path in names if not file.is_device
            ],
        )
