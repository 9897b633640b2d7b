"""The settings that the node acts on, with the kubelet's defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kubeletkit.machine.config import ResourceConfig
from kubeletkit.node.config._gates import DEFAULTS


@dataclass(frozen=True, kw_only=True)
class KubeletConfig(ResourceConfig):
    """Durations are in seconds."""

    feature_gates: Mapping[str, bool] = field(default_factory=DEFAULTS.copy)

    # The kubelet listens on every interface. A test node must not, unless it is told to.
    address: str = "127.0.0.1"
    port: int = 10250
    tls_cert_file: Path | None = None
    tls_private_key_file: Path | None = None
    client_ca_file: Path | None = None

    cluster_dns: Sequence[str] = ()
    cluster_domain: str = "cluster.local"

    cgroup_root: str | None = None
    max_container_restart_period: float = 300.0
    allowed_unsafe_sysctls: tuple[str, ...] = ()
