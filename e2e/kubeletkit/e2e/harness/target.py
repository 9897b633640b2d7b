"""What differs between the nodes under test: how to reach, restart and reconfigure one."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kubeletkit.core import KubeletPaths
from kubeletkit.internal.cgroups import Cgroup


@dataclass(kw_only=True)
class Target(abc.ABC):
    kubeconfig: Path
    context: str | None = None
    node_name: str
    other_nodes: Sequence[str] = ()
    image: str
    paths: KubeletPaths
    cgroup: Cgroup | None
    """The cgroup that holds `kubepods`, as seen from here."""
    lacks: Mapping[str, str]
    """For each ability in `needs` that is missing, the reason to skip with."""
    temporary: bool = False
    """The cluster ends with the run, so an interrupted case need not tidy it."""
    logs: Mapping[str, Path] = field(default_factory=dict)

    @abc.abstractmethod
    async def restart(self, **how: Any) -> None:
        """Returns once the kubelet has been started again. `how` is as for `Node.restart`."""

    @abc.abstractmethod
    async def reconfigure(self, changes: Mapping[str, Any], machine: str | None) -> None:
        """Restart with the original configuration plus `changes`, and no CPU checkpoint."""

    async def set_feature_gates(self, changes: Mapping[str, bool]) -> None:
        """Restart what must restart, with the original gates plus `changes`."""
        raise AssertionError(self.lacks["switch_gates"])

    async def feature_gates(self) -> Mapping[str, bool] | None:
        """The kubelet's gates, if it does not publish them among its metrics."""
        return None

    def runtime_pid(self) -> int | None:
        """The process that starts the node's containers, where we know it."""
        return None

    def drop_cpu_checkpoint(self) -> None:
        """A kubelet refuses to start on the checkpoint of another policy or machine."""
        for name in ("cpu_manager_state", "memory_manager_state"):
            (self.paths.root / name).unlink(missing_ok=True)


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A KubeletConfiguration with `changes` on top. Maps, such as `featureGates`, merge."""
    result = dict(base)
    for key, value in changes.items():
        both_maps = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if both_maps else value
    return result
