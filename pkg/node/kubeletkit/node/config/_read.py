"""Reads a KubeletConfiguration. As for the kubelet, a zero or an empty text means the default."""

import ipaddress
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path

from kubeletkit.core import Quantity, UsageError
from kubeletkit.internal.documents import Fields, load_document
from kubeletkit.internal.model.cpuset import parse_cpus
from kubeletkit.internal.text import parse_duration
from kubeletkit.node.config._gates import DEFAULTS, read_gates
from kubeletkit.node.config._settings import KubeletConfig
from kubeletkit.node.config._unused import UNUSED_KEYS, check_unused
from kubeletkit.node.config._values import amount, not_implemented, threshold
from kubeletkit.runtime import sysctls

_USED_KEYS = """
    apiVersion kind featureGates address port tlsCertFile tlsPrivateKeyFile authentication
    cgroupRoot clusterDNS clusterDomain crashLoopBackOff maxPods podsPerCore kubeReserved
    systemReserved evictionHard cpuManagerPolicy cpuManagerPolicyOptions reservedSystemCPUs
    topologyManagerPolicy topologyManagerScope topologyManagerPolicyOptions allowedUnsafeSysctls
"""
_EVICTION_SIGNALS = """
    memory.available allocatableMemory.available pid.available nodefs.available nodefs.inodesFree
    imagefs.available imagefs.inodesFree containerfs.available containerfs.inodesFree
"""
_OTHER_CPU_OPTIONS = (
    "align-by-socket",
    "distribute-cpus-across-cores",
    "distribute-cpus-across-numa",
    "prefer-align-cpus-by-uncorecache",
)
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
    _check_topology_options(fields.section("topologyManagerPolicyOptions"))

    def file(section: Fields, key: str) -> Path | None:
        given = section.text(key, "")
        return (folder / given).absolute() if given else None

    authentication = fields.section("authentication")
    authentication.only(["x509", "webhook", "anonymous"])
    x509 = authentication.section("x509")
    x509.only(["clientCAFile"])
    cpu_policy = _choice(fields, "cpuManagerPolicy", ("none", "static"))
    cpu_options = _cpu_options(fields, cpu_policy)
    return KubeletConfig(
        feature_gates=DEFAULTS
        | read_gates(fields.section("featureGates"))
        | read_gates(Fields(gates, "--feature-gates")),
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
        full_pcpus_only=cpu_options.get("full-pcpus-only", bool, False),
        strict_cpu_reservation=cpu_options.get("strict-cpu-reservation", bool, False),
        topology_manager_policy=_choice(fields, "topologyManagerPolicy", _TOPOLOGY_POLICIES),
        topology_manager_scope=_choice(fields, "topologyManagerScope", ("container", "pod")),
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


def _cpu_options(fields: Fields, policy: str) -> Fields:
    options = fields.section("cpuManagerPolicyOptions")
    options.only(["full-pcpus-only", "strict-cpu-reservation", *_OTHER_CPU_OPTIONS])
    if options.raw and policy != "static":
        raise fields.error("cpuManagerPolicyOptions", "these need cpuManagerPolicy: static")
    for option in _OTHER_CPU_OPTIONS:
        if options.get(option, bool, False):
            raise not_implemented(options, option, "this option")
    return options


def _check_topology_options(options: Fields) -> None:
    options.only(["prefer-closest-numa-nodes", "max-allowable-numa-nodes"])
    if options.get("prefer-closest-numa-nodes", bool, False):
        raise not_implemented(options, "prefer-closest-numa-nodes", "this option")
    if options.get("max-allowable-numa-nodes", int, 8) != 8:
        raise not_implemented(options, "max-allowable-numa-nodes", "a limit other than 8")
