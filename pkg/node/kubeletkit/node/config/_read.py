"""Reads a KubeletConfiguration. As for the kubelet, a zero or an empty text means the default."""

import ipaddress
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path

from kubeletkit.core import Quantity, UsageError
from kubeletkit.internal.documents import Fields, load_document
from kubeletkit.internal.model.cpuset import parse_cpus
from kubeletkit.internal.model.hugepages import is_memory
from kubeletkit.internal.text import parse_duration
from kubeletkit.node.config._gates import DEFAULTS, read_gates
from kubeletkit.node.config._options import cpu_options, topology_options
from kubeletkit.node.config._settings import KubeletConfig
from kubeletkit.node.config._unused import UNUSED_KEYS, check_unused
from kubeletkit.node.config._values import amount, threshold
from kubeletkit.runtime import sysctls

_USED_KEYS = """
    apiVersion kind featureGates address port tlsCertFile tlsPrivateKeyFile authentication
    cgroupRoot clusterDNS clusterDomain crashLoopBackOff maxPods podsPerCore kubeReserved
    systemReserved evictionHard cpuManagerPolicy cpuManagerPolicyOptions reservedSystemCPUs
    topologyManagerPolicy topologyManagerScope topologyManagerPolicyOptions allowedUnsafeSysctls
    memoryManagerPolicy reservedMemory
"""
_EVICTION_SIGNALS = """
    memory.available allocatableMemory.available pid.available nodefs.available nodefs.inodesFree
    imagefs.available imagefs.inodesFree containerfs.available containerfs.inodesFree
"""
_TOPOLOGY_POLICIES = ("none", "best-effort", "restricted", "single-numa-node")
_MAX_INT32 = 2**31 - 1
_DEFAULT = KubeletConfig()


def load_config(path: Path | None, gates: Mapping[str, bool] | None = None) -> KubeletConfig:
    """The configuration in a file, or the defaults. `gates` override the file's.

    Raises UsageError, naming the key, for a wrong value or an option that is not implemented.
    """
    if path is None:
        return parse_config(None, gates)
    if (document := load_document(path)) is None:
        raise UsageError(f"{path} is empty; leave the file out to get the default configuration")
    return parse_config(document, gates, source=str(path), folder=Path(path).parent)


def parse_config(
    document: object,
    gates: Mapping[str, bool] | None = None,
    *,
    source: str = "KubeletConfiguration",
    folder: Path = Path(),
) -> KubeletConfig:
    """Like `load_config`, for a loaded document whose relative paths start at `folder`."""
    fields = Fields(document, source)
    fields.choice("kind", ["KubeletConfiguration"], None)
    fields.choice("apiVersion", ["kubelet.config.k8s.io/v1beta1"], None)
    fields.only([*_USED_KEYS.split(), *sorted(UNUSED_KEYS)])
    check_unused(fields)

    def file(section: Fields, key: str) -> Path | None:
        given = section.text(key, "")
        return (folder / given).absolute() if given else None

    authentication = fields.section("authentication")
    authentication.only(["x509", "webhook", "anonymous"])
    x509 = authentication.section("x509")
    x509.only(["clientCAFile"])
    cpu_policy = _choice(fields, "cpuManagerPolicy", ("none", "static"))
    topology_policy = _choice(fields, "topologyManagerPolicy", _TOPOLOGY_POLICIES)
    feature_gates = (
        DEFAULTS
        | read_gates(fields.section("featureGates"))
        | read_gates(Fields(gates, "--feature-gates"))
    )
    return KubeletConfig(
        feature_gates=feature_gates,
        address=fields.parsed("address", _address, "") or _DEFAULT.address,
        port=_count(fields, "port", most=65535) or _DEFAULT.port,
        tls_cert_file=file(fields, "tlsCertFile"),
        tls_private_key_file=file(fields, "tlsPrivateKeyFile"),
        client_ca_file=file(x509, "clientCAFile"),
        cluster_dns=tuple(fields.get("clusterDNS", list[str], [])),
        cluster_domain=fields.text("clusterDomain", "") or _DEFAULT.cluster_domain,
        cgroup_root=fields.parsed("cgroupRoot", _cgroup_path, "") or None,
        max_container_restart_period=_restart_period(fields.section("crashLoopBackOff")),
        allowed_unsafe_sysctls=_unsafe_sysctls(fields),
        max_pods=_count(fields, "maxPods") or _DEFAULT.max_pods,
        pods_per_core=_count(fields, "podsPerCore"),
        kube_reserved=_reservation(fields.section("kubeReserved")),
        system_reserved=_reservation(fields.section("systemReserved")),
        eviction_memory=_eviction_memory(fields),
        cpu_manager_policy=cpu_policy,
        reserved_system_cpus=fields.parsed("reservedSystemCPUs", parse_cpus, frozenset[int]()),
        **cpu_options(fields, cpu_policy, topology_policy, feature_gates),
        memory_manager_policy=_choice(fields, "memoryManagerPolicy", ("None", "Static")),
        reserved_memory=_reserved_memory(fields),
        topology_manager_policy=topology_policy,
        topology_manager_scope=_choice(fields, "topologyManagerScope", ("container", "pod")),
        **topology_options(fields.section("topologyManagerPolicyOptions")),
    )


def _choice(fields: Fields, key: str, choices: Sequence[str]) -> str:
    """The first is the default."""
    return fields.choice(key, choices) if fields.text(key, "") else choices[0]


def _count(fields: Fields, key: str, most: int = _MAX_INT32) -> int:
    count = fields.get(key, int, 0)
    if not 0 <= count <= most:
        raise fields.error(key, f"expected a number from 0 to {most}, got {count}")
    return count


def _unsafe_sysctls(fields: Fields) -> tuple[str, ...]:
    patterns = tuple(map(sysctls.dotted, fields.get("allowedUnsafeSysctls", list[str], ())))
    for pattern in patterns:
        if not sysctls.namespace_of(pattern):
            why = f'the sysctls "{pattern}" are not known to be namespaced'
            raise fields.error("allowedUnsafeSysctls", why)
    return patterns


def _address(text: str) -> str:
    return text and str(ipaddress.ip_address(text))


def _cgroup_path(text: str) -> str:
    if ".." in text.split("/") or not text.isprintable():
        raise ValueError(f"expected a cgroup path without '..', got {text!r}")
    return text


def _restart_period(back_off: Fields) -> float:
    key = "maxContainerRestartPeriod"
    back_off.only([key])
    period = back_off.parsed(key, parse_duration, _DEFAULT.max_container_restart_period)
    if not 1 <= period <= 300:
        raise back_off.error(key, f"expected 1s to 300s, got {back_off.text(key)}")
    return period


def _reservation(reserved: Fields) -> dict[str, Quantity]:
    reserved.only(["cpu", "memory", "ephemeral-storage", "pid"])
    return {resource: reserved.parsed(resource, amount) for resource in reserved}


def _eviction_memory(fields: Fields) -> Quantity | Fraction:
    signals = fields.section("evictionHard")
    signals.only(_EVICTION_SIGNALS.split())
    thresholds = {signal: signals.parsed(signal, threshold) for signal in signals}
    # Setting any threshold drops the defaults of all the others.
    with_defaults = "evictionHard" not in fields or fields.get(
        "mergeDefaultEvictionSettings", bool, False
    )
    unset = _DEFAULT.eviction_memory if with_defaults else Quantity(0)
    return thresholds.get("memory.available", unset)


def _reserved_memory(fields: Fields) -> dict[tuple[int, str], Quantity]:
    reserved: dict[tuple[int, str], Quantity] = {}
    for entry in fields.sections("reservedMemory"):
        entry.only(["numaNode", "limits"])
        node, limits = _count(entry, "numaNode"), entry.section("limits")
        for kind in limits:
            where = f'for NUMA node {node} and resource "{kind}"'
            if not is_memory(kind):
                raise limits.error(kind, "only memory and hugepages-<size> can be reserved")
            if (node, kind) in reserved:
                raise limits.error(kind, f"the reserved memory has a duplicate value {where}")
            reserved[node, kind] = limits.parsed(kind, amount)
            if not reserved[node, kind]:
                raise limits.error(kind, f"reserved memory may not be zero {where}")
    return reserved
