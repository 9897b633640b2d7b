"""A resource's CDI file, which says where each allocated device is now.

The kubelet replays only a CDI name, and the runtime looks it up at every start of the container.
"""

import contextlib
import os
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from kubeletkit.core import UsageError
from kubeletkit.deviceplugin.host._config import HostResource
from kubeletkit.deviceplugin.host._grants import Grant, Host
from kubeletkit.deviceplugin.host._scan import File
from kubeletkit.internal.cdi import CdiError, ContainerEdits, DeviceNode, Mount
from kubeletkit.internal.cdi.files import load_spec, spec_path, write_spec
from kubeletkit.internal.cdi.names import parse_name
from kubeletkit.internal.cdi.spec import Spec
from kubeletkit.internal.store import discard

# Not the resource's name, since not every one is a valid kind.
_KIND = "kubeletkit.invalid/device"


def cdi_name(files: Sequence[File], host: Host, grants: Iterable[Grant]) -> str:
    """The shares of a device have one name, which keeps the file small."""
    known = (grant.cdi for grant in set(grants) if grant.cdi and host.reach(grant) == list(files))
    return min(known, default=f"{_KIND}=d{os.urandom(8).hex()}")


class CdiFile:
    def __init__(self, directory: Path, resource: HostResource) -> None:
        self._directory = directory
        self._resource = resource
        self._identifier = f"{resource.name[-100:]}-{zlib.crc32(resource.name.encode()):08x}"

    def check_directory(self) -> None:
        with contextlib.suppress(OSError):
            self._directory.mkdir(parents=True, exist_ok=True)
        if not (self._directory.is_dir() and os.access(self._directory, os.W_OK)):
            raise UsageError(
                f"--cdi needs to write to {self._directory}: mount the node's CDI directory there, "
                "or name it in $CDI_ROOT"
            )

    def update(self, host: Host, grants: Iterable[Grant]) -> None:
        """Define only these, so that the runtime refuses a device that is not there."""
        devices = {
            parse_name(grant.cdi).device: self._edits(files)
            for grant in set(grants)
            if grant.cdi and (files := host.reach(grant))
        }
        path = spec_path(self._directory, _KIND, self._identifier)
        if not devices:
            discard(path)
            return
        spec = Spec(_KIND, devices)
        # A runtime reads all CDI files again whenever one is written.
        with contextlib.suppress(CdiError):
            if load_spec(path) == spec:
                return
        write_spec(self._directory, spec, self._identifier)

    def _edits(self, files: Sequence[File]) -> ContainerEdits:
        permissions = self._resource.permissions
        options = ("rbind", "rw" if "w" in permissions else "ro")
        names = [(file, path) for file in files for path in file.paths]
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
