"""The settings that the node acts on, with the kubelet's defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

from kubeletkit.core import Quantity
from kubeletkit.node.config._gates import DEFAULTS


@dataclass(frozen=True, kw_only=True)
class KubeletConfig:
    """Durations are in seconds. `eviction_memory` is an amount, or a share of the capacity."""

    feature_gates: Mapping[str, bool] = field(default_factory=DEFAULTS.copy)

    # The kubelet listens on every interface. A test node must not, unless it is told to.
    address: str = "127.0.0.1"
    port: int = 10250
    tls_cert_file: Path | None = None
    tls_private_key_file: Path | None = None
    client_ca_file: Path | None = None

    cgroup_root: str | None = None
    max_container_restart_period: float = 300.0

    max_pods: int = 110
    pods_per_core: int = 0
    kube_reserved: Mapping[str, Quantity] = field(default_factory=dict)
    system_reserved: Mapping[str, Quantity] = field(default_factory=dict)
    eviction_memory: Quantity | Fraction = field(default_factory=lambda: Quantity("100Mi"))

    cpu_manager_policy: str = "none"
    reserved_system_cpus: frozenset[int] = frozenset()
    full_pcpus_only: bool = False
    strict_cpu_reservation: bool = False
    topology_manager_policy: str = "none"
    topology_manager_scope: str = "container"

    def reserved(self, resource: str) -> Quantity:
        """What is kept from pods. A list of reserved CPUs overrides any amount of CPU."""
        if resource == "cpu" and self.reserved_system_cpus:
            return Quantity(len(self.reserved_system_cpus))
        zero = Quantity(0)
        return self.kube_reserved.get(resource, zero) + self.system_reserved.get(resource, zero)
