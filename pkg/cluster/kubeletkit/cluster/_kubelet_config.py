"""Which parts of a KubeletConfiguration are the user's, and which the cluster's."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from kubeletkit.core import UsageError
from kubeletkit.internal.releases import check_gates

Key = tuple[str, ...]
"""The way to a value, such as ("evictionHard", "nodefs.available")."""

KIND = "KubeletConfiguration"
CONFIGZ = "kubeletconfig"
"""The one key of a kubelet's answer to /configz."""

_ADAPT = "give a real node's configuration whole with --adapt-config (adapt_config=True in Python)"

# These keep the node on loopback, authenticated, and inside its own cgroups and folders: the
# kubelet deletes whatever it does not know in podLogsDir.
_RESERVED = """
    address authentication authorization cgroupDriver cgroupRoot containerRuntimeEndpoint
    healthzPort podLogsDir port readOnlyPort tlsCertFile tlsPrivateKeyFile
"""

_DISK = "the disk is the host's, and its filling up must not evict pods or delete images"

# A real node's values for these describe that node's surroundings. They include all of the above.
_OWNED = {
    "the cluster has its own network": """
        address port readOnlyPort healthzBindAddress healthzPort enableServer clusterDNS resolvConf
        podCIDR hairpinMode makeIPTablesUtilChains tracing
    """,
    "the cluster has its own certificates": """
        authentication authorization tlsCertFile tlsPrivateKeyFile tlsCipherSuites
        rotateCertificates serverTLSBootstrap
    """,
    "the node has its own cgroups": """
        cgroupDriver cgroupRoot kubeletCgroups systemCgroups kubeReservedCgroup systemReservedCgroup
    """,
    "the node has its own runtime and folders": """
        containerRuntimeEndpoint imageServiceEndpoint podLogsDir volumePluginDir staticPodPath
        staticPodURL staticPodURLHeader
    """,
    "the cluster registers and follows the node": """
        registerNode providerID nodeStatusUpdateFrequency runOnce showHiddenMetricsForVersion
    """,
    "the kernel and systemd are the host's": """
        protectKernelDefaults failSwapOn failCgroupV1 oomScoreAdj enableSystemLogQuery
        shutdownGracePeriod shutdownGracePeriodCriticalPods shutdownGracePeriodByPodPriority
    """,
    _DISK: """
        imageGCHighThresholdPercent imageGCLowThresholdPercent imageMaximumGCAge
        mergeDefaultEvictionSettings
    """,
}
_WITH_DISK_ENTRIES = """
    evictionHard evictionSoft evictionSoftGracePeriod evictionMinimumReclaim
    kubeReserved systemReserved
"""
_DISK_ENTRIES = ("nodefs.", "imagefs.", "containerfs.", "ephemeral-storage")


def check_config(config: Mapping[str, Any], *, whole: bool) -> None:
    """Of a `whole` one, which is yet to be adapted, this checks only the form."""
    if not isinstance(config, Mapping):
        raise UsageError("the kubelet configuration must be a mapping")
    try:
        json.dumps(dict(config), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"the kubelet configuration is not plain data: {error}") from None
    if whole:
        return
    if CONFIGZ in config:
        raise UsageError(f"the configuration is a kubelet's answer to /configz; {_ADAPT}")
    if (kind := config.get("kind", KIND)) != KIND:
        hint = f"; if it is kubeadm's, {_ADAPT}" if kind == "ConfigMap" else ""
        raise UsageError(f"the configuration is a {kind!r}, not a {KIND}{hint}")
    if reserved := [key for key in _RESERVED.split() if key in config]:
        raise UsageError(
            f"the cluster sets {', '.join(reserved)} itself, to keep the node private; "
            f"leave that out of the kubelet configuration, or {_ADAPT}"
        )
    if not re.fullmatch(r"[A-Za-z0-9.-]*", str(domain := config.get("clusterDomain") or "")):
        raise UsageError(f"the clusterDomain {domain!r} is not a DNS name")
    check_gates(config.get("featureGates", {}))


def owned(config: Mapping[str, Any]) -> Iterator[tuple[Key, str]]:
    """Each key of a real node's configuration that the cluster must own, and why."""
    for reason, keys in _OWNED.items():
        yield from (((key,), reason) for key in keys.split() if key in config)
    enforced = config.get("enforceNodeAllocatable")
    if isinstance(enforced, list) and any("-reserved" in str(each) for each in enforced):
        yield ("enforceNodeAllocatable",), "the node has its own cgroups"
    if config.get("singleProcessOOMKill") is False:  # The default on cgroup v2, and refused on v1.
        yield ("singleProcessOOMKill",), "the kernel and systemd are the host's"
    for key in _WITH_DISK_ENTRIES.split():
        if isinstance(entries := config.get(key), Mapping):
            yield from (((key, e), _DISK) for e in entries if str(e).startswith(_DISK_ENTRIES))


def without(config: Mapping[str, Any], key: Key) -> dict[str, Any]:
    first, rest = key[0], key[1:]
    if rest:
        return {**config, first: without(config[first], rest)}
    return {name: value for name, value in config.items() if name != first}
