"""What a user chooses about a cluster."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from kubeletkit.core import UsageError
from kubeletkit.internal.releases import check_gates, resolve_version

_MAX_SETTINGS = 32 << 10

# These keep the node on loopback, authenticated, and inside its own cgroups and folders: the
# kubelet deletes whatever it does not know in podLogsDir.
_RESERVED_KEYS = (
    "address",
    "authentication",
    "authorization",
    "cgroupDriver",
    "cgroupRoot",
    "containerRuntimeEndpoint",
    "healthzPort",
    "podLogsDir",
    "port",
    "readOnlyPort",
    "tlsCertFile",
    "tlsPrivateKeyFile",
)


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    """How to build a cluster. Bad values raise `UsageError`.

    Attributes:
        node: What runs the pods. None gives the control plane alone.
        config: Fields of a KubeletConfiguration, laid over the cluster's defaults.
        machine: Hardware for the built-in node to simulate, as SOCKETSxCORESxTHREADS.
        feature_gates: Each reaches the components that know it.
        kubernetes: The version to run, such as "1.37" or "1.37.3". The default is 1.34.3.
        kubernetes_bin: A folder with another release's programs, in place of the pinned ones.
        timeout: Seconds that a start or a restart may take, downloads aside.
    """

    node: Literal["builtin", "kubelet"] | None = "builtin"
    config: Mapping[str, Any] = field(default_factory=dict)
    machine: str | None = None
    feature_gates: Mapping[str, bool] = field(default_factory=dict)
    kubernetes: str | None = None
    kubernetes_bin: Path | None = None
    timeout: float = 180.0

    def __post_init__(self) -> None:
        if self.node not in ("builtin", "kubelet", None):
            raise UsageError(f"the node must be builtin or kubelet, not {self.node!r}")
        if self.machine is not None and self.node != "builtin":
            raise UsageError("only the built-in node can simulate a machine")
        if not self.timeout > 0:
            raise UsageError(f"the timeout must be positive, not {self.timeout}")
        check_gates(self.feature_gates)
        _check_config(self.config)
        if len(json.dumps([dict(self.config), dict(self.feature_gates)])) > _MAX_SETTINGS:
            raise UsageError(f"the configuration and gates exceed {_MAX_SETTINGS >> 10} KiB")
        if self.kubernetes is not None:
            if self.kubernetes_bin is not None:
                raise UsageError("choose a Kubernetes version or a folder of programs, not both")
            object.__setattr__(self, "kubernetes", resolve_version(self.kubernetes))
        if self.kubernetes_bin is not None:
            object.__setattr__(self, "kubernetes_bin", Path(self.kubernetes_bin).resolve())


def to_json(options: ClusterOptions) -> dict[str, Any]:
    return vars(options) | {
        "config": dict(options.config),
        "feature_gates": dict(options.feature_gates),
        "kubernetes_bin": options.kubernetes_bin and str(options.kubernetes_bin),
    }


def _check_config(config: Mapping[str, Any]) -> None:
    if not isinstance(config, Mapping):
        raise UsageError("the kubelet configuration must be a mapping")
    if (kind := config.get("kind", "KubeletConfiguration")) != "KubeletConfiguration":
        raise UsageError(f"the configuration is a {kind!r}, not a KubeletConfiguration")
    if reserved := [key for key in _RESERVED_KEYS if key in config]:
        raise UsageError(
            f"the cluster sets {', '.join(reserved)} itself, to keep the node private; "
            "leave that out of the kubelet configuration"
        )
    check_gates(config.get("featureGates", {}))
    try:
        json.dumps(dict(config), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"the kubelet configuration is not plain data: {error}") from None
