"""What a user chooses about a cluster."""

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from kubeletkit.cluster._kubelet_config import check_config
from kubeletkit.core import UsageError
from kubeletkit.internal.releases import check_gates, resolve_version

FIRST_NODE = "kubeletkit"
MAX_NODES = 16

_MAX_SETTINGS = 32 << 10
_RELEASED = ("node", "config", "machine", "feature_gates", "kubernetes_bin", "timeout")


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    """How to build a cluster. Bad values raise `UsageError`.

    Attributes:
        node: What runs the pods. None gives the control plane alone.
        nodes: How many, up to 16. They are named kubeletkit, kubeletkit-2 and so on.
        config: Fields of a KubeletConfiguration, laid over the cluster's defaults.
        adapt_config: `config` and `configs` are a real node's, whole. What a local node cannot
            take from them is set aside, and named in a warning of the logger `kubeletkit.cluster`.
        machine: Hardware to simulate: a shape such as "2x4x2", a shipped machine such as
            "gpu-server", or the path of a machine file, which the cluster copies.
        configs: By node name, what takes the place of `config` on that node.
        machines: By node name, what takes the place of `machine`. None is the real machine.
        feature_gates: Each reaches the components that know it.
        kubernetes: The version to run, such as "1.37" or "1.37.3". The default is 1.34.3.
        kubernetes_bin: A folder with another release's programs, in place of the pinned ones.
        timeout: Seconds that a start or a restart may take, downloads aside.
    """

    node: Literal["builtin", "kubelet"] | None = "builtin"
    nodes: int = 1
    config: Mapping[str, Any] = field(default_factory=dict)
    machine: str | None = None
    configs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    machines: Mapping[str, str | None] = field(default_factory=dict)
    feature_gates: Mapping[str, bool] = field(default_factory=dict)
    kubernetes: str | None = None
    kubernetes_bin: Path | None = None
    timeout: float = 180.0
    adapt_config: bool = False

    def __post_init__(self) -> None:
        if self.node not in ("builtin", "kubelet", None):
            raise UsageError(f"the node must be builtin or kubelet, not {self.node!r}")
        if type(self.nodes) is not int or not 1 <= self.nodes <= MAX_NODES:
            raise UsageError(f"a cluster can have 1 to {MAX_NODES} nodes, not {self.nodes!r}")
        if self.node is None and self.nodes > 1:
            raise UsageError(f"the control plane alone cannot have {self.nodes} nodes")
        if not (isinstance(self.configs, Mapping) and isinstance(self.machines, Mapping)):
            raise UsageError("configs and machines must be mappings, with node names as keys")
        for name in (*self.configs, *self.machines):
            check_node_name(self, name)
        object.__setattr__(self, "machine", _machine(self.machine))
        object.__setattr__(self, "machines", {n: _machine(m) for n, m in self.machines.items()})
        if {self.machine, *self.machines.values()} != {None} and self.node is None:
            raise UsageError("the control plane alone has no node to simulate a machine")
        if not self.timeout > 0:
            raise UsageError(f"the timeout must be positive, not {self.timeout}")
        check_gates(self.feature_gates)
        configs = self.config, *self.configs.values()
        for config in configs:
            check_config(config, whole=self.adapt_config)
        if len(json.dumps([*map(dict, configs), dict(self.feature_gates)])) > _MAX_SETTINGS:
            raise UsageError(f"the configuration and gates exceed {_MAX_SETTINGS >> 10} KiB")
        if self.kubernetes is not None:
            if self.kubernetes_bin is not None:
                raise UsageError("choose a Kubernetes version or a folder of programs, not both")
            object.__setattr__(self, "kubernetes", resolve_version(self.kubernetes))
        if self.kubernetes_bin is not None:
            object.__setattr__(self, "kubernetes_bin", Path(self.kubernetes_bin).resolve())


def _machine(spec: object) -> str | None:
    if isinstance(spec, os.PathLike):
        return str(Path(spec).absolute())  # Never to be taken for a shape or a name.
    if spec is None or isinstance(spec, str):
        return spec
    raise UsageError(f"a machine is a shape, a name or a path, not a {type(spec).__name__}")


def numbered(name: str, number: int) -> str:
    """The name of a node, or of something that each node has. The first's has no suffix."""
    return name if number == 1 else f"{name}-{number}"


def node_names(options: ClusterOptions) -> list[str]:
    return [numbered(FIRST_NODE, n + 1) for n in range(options.nodes if options.node else 0)]


def check_node_name(options: ClusterOptions, name: str) -> None:
    if name not in (names := node_names(options)):
        others = f"only {', '.join(names)}" if names else "nor any other"
        raise UsageError(f"this cluster has no node {name!r}, {others}")


def of_node(options: ClusterOptions, name: str) -> ClusterOptions:
    """The options with one node's own `config` and `machine`."""
    config = options.configs.get(name, options.config)
    machine = options.machines.get(name, options.machine)
    return dataclasses.replace(options, config=config, machine=machine, configs={}, machines={})


def with_setting(
    options: ClusterOptions, name: str, setting: Literal["config", "machine"], value: Any
) -> ClusterOptions:
    """Changes a setting for one node. That of an only node is the cluster's."""
    by_node = f"{setting}s"
    changes: dict[str, Any] = {by_node: {**getattr(options, by_node), name: value}}
    if options.nodes == 1:
        changes = {setting: value, by_node: {}}
    return dataclasses.replace(options, **changes)


def to_json(options: ClusterOptions) -> dict[str, Any]:
    """Leaves out later options that are not set, since an older supervisor would refuse them."""
    plain = vars(options) | {
        "config": dict(options.config),
        "configs": {name: dict(config) for name, config in options.configs.items()},
        "machines": dict(options.machines),
        "feature_gates": dict(options.feature_gates),
        "kubernetes_bin": options.kubernetes_bin and str(options.kubernetes_bin),
    }
    defaults = vars(ClusterOptions())
    return {
        key: value for key, value in plain.items() if key in _RELEASED or value != defaults[key]
    }
