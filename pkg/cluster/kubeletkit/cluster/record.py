"""Every fact about one cluster. Its processes share them through the record, cluster.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from kubeletkit.cluster import _cgroups, _gates
from kubeletkit.cluster._errors import ClusterError
from kubeletkit.cluster._options import ClusterOptions, numbered, to_json
from kubeletkit.cluster.folder import Folder
from kubeletkit.core import UsageError
from kubeletkit.internal import releases
from kubeletkit.internal.convert import Style, Via, convert

# Each is a free port on loopback, chosen when the cluster starts. Further nodes add theirs.
PORTS = ("apiserver", "node", "podgroups")


@dataclass(frozen=True)
class Setup:
    id: str
    folder: Annotated[Folder, Via(str, lambda path: Folder(Path(path)))]
    options: Annotated[ClusterOptions, Via(dict, lambda given: ClusterOptions(**given))]
    kubernetes_version: str
    programs: Mapping[str, str]
    ports: Mapping[str, int]
    cgroups: Mapping[str, str]
    """The first node's cgroup by hierarchy. Empty where limits cannot be enforced."""

    on_overlay: bool
    """Whether the folder is on an overlay file system, as in a container."""

    keep_folder: bool
    """Whether the folder was there before the cluster, and so outlives it."""

    @property
    def release(self) -> releases.Release:
        return releases.parse_release(self.kubernetes_version)

    @property
    def server(self) -> str:
        return f"https://127.0.0.1:{self.ports['apiserver']}"

    @property
    def gates(self) -> dict[str, bool]:
        return _gates.complete(self.options.feature_gates, self.release, self.options.node)

    @property
    def kubernetes_gates(self) -> dict[str, bool]:
        return _gates.for_kubernetes(self.gates, self.release, self.options.node)

    def cgroups_of(self, number: int) -> dict[str, str]:
        """A node's cgroups, which lie beside the first's."""
        return {hierarchy: numbered(path, number) for hierarchy, path in self.cgroups.items()}

    def thaw(self) -> None:
        for index in range(self.options.nodes):
            _cgroups.thaw(self.cgroups_of(index + 1))

    def remove_cgroups(self) -> None:
        for index in range(self.options.nodes):
            _cgroups.remove(self.cgroups_of(index + 1))

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"folder": str(self.folder.path), "options": to_json(self.options)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return convert(cls, data, Style(skip_unknown=True))

    @classmethod
    def read(cls, folder: Folder) -> Self:
        try:
            return cls.from_json(folder.read())
        except (TypeError, UsageError) as error:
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
        self.remove_cgroups()
        if self.is_current():
            self.folder.remove(keep_empty=self.keep_folder)
