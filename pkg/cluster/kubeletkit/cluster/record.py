"""Every fact about one cluster. Its processes share them through the record, cluster.json."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from kubeletkit.cluster import _cgroups
from kubeletkit.cluster._errors import ClusterError
from kubeletkit.cluster._options import ClusterOptions, to_json
from kubeletkit.cluster.folder import Folder
from kubeletkit.core import UsageError
from kubeletkit.internal import releases

# Each is a free port on loopback, chosen when the cluster starts.
PORTS = ("apiserver", "node", "podgroups")


@dataclass(frozen=True)
class Setup:
    id: str
    folder: Folder
    options: ClusterOptions
    kubernetes_version: str
    programs: Mapping[str, str]
    ports: Mapping[str, int]
    cgroups: Mapping[str, str]
    """The node's cgroup by hierarchy. Empty where limits cannot be enforced."""

    on_overlay: bool
    """Whether the folder is on an overlay file system, as in a container."""

    keep_folder: bool
    """Whether the folder was there before the cluster, and so outlives it."""

    @property
    def release(self) -> releases.Release:
        major, minor, _ = self.kubernetes_version.split(".")
        return int(major), int(minor)

    @property
    def server(self) -> str:
        return f"https://127.0.0.1:{self.ports['apiserver']}"

    @property
    def gates(self) -> dict[str, bool]:
        return releases.with_defaults(self.options.feature_gates, self.options.node)

    @property
    def kubernetes_gates(self) -> dict[str, bool]:
        return releases.for_kubernetes(self.gates, self.release)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"folder": str(self.folder.path), "options": to_json(self.options)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        values = {name: data[name] for name in cls.__dataclass_fields__}
        values["folder"] = Folder(Path(data["folder"]))
        values["options"] = ClusterOptions(**data["options"])
        values["cgroups"] = {name: os.fspath(path) for name, path in data["cgroups"].items()}
        return cls(**values)

    @classmethod
    def read(cls, folder: Folder) -> Self:
        try:
            return cls.from_json(folder.read())
        except (AttributeError, KeyError, TypeError, UsageError) as error:
            raise ClusterError(
                f"{folder.record} is damaged ({error}), so it is left alone"
            ) from None

    def is_current(self) -> bool:
        """Whether the folder still holds this cluster, and not nothing or a later one."""
        try:
            return bool(self.folder.read().get("id") == self.id)
        except ClusterError:
            return False

    def clean_up(self) -> None:
        """Removes the cgroups and files, once no process is left. It can be repeated."""
        _cgroups.remove(self.cgroups)
        if self.is_current():
            self.folder.remove(keep_empty=self.keep_folder)
