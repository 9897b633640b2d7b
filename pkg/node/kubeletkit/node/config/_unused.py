"""The fields that the node does not act on: those it must refuse, and those it may ignore."""

from collections.abc import Callable
from typing import Annotated, Any

from kubeletkit.internal.convert import Via
from kubeletkit.internal.documents import Fields
from kubeletkit.internal.text import parse_duration
from kubeletkit.node.config._values import not_implemented

_IGNORED: dict[Any, str] = {
    bool: """
        rotateCertificates serverTLSBootstrap enableDebuggingHandlers enableContentionProfiling
        serializeImagePulls mergeDefaultEvictionSettings enableControllerAttachDetach
        protectKernelDefaults makeIPTablesUtilChains failSwapOn enableSystemLogHandler
        enableSystemLogQuery enableProfilingHandler enableDebugFlagsHandler seccompDefault
        kernelMemcgNotification localStorageCapacityIsolation failCgroupV1 runOnce
        singleProcessOOMKill
    """,
    int: """
        readOnlyPort registryPullQPS registryBurst eventRecordQPS eventBurst healthzPort
        oomScoreAdj nodeLeaseDurationSeconds imageGCHighThresholdPercent
        imageGCLowThresholdPercent nodeStatusMaxImages maxOpenFiles kubeAPIQPS kubeAPIBurst
        maxParallelImagePulls evictionMaxPodGracePeriod iptablesMasqueradeBit iptablesDropBit
        containerLogMaxFiles containerLogMaxWorkers
    """,
    Annotated[float, Via(str, parse_duration)]: """
        syncFrequency fileCheckFrequency httpCheckFrequency streamingConnectionIdleTimeout
        nodeStatusReportFrequency imageMinimumGCAge imageMaximumGCAge volumeStatsAggPeriod
        cpuManagerReconcilePeriod runtimeRequestTimeout evictionPressureTransitionPeriod
        containerLogMonitorInterval shutdownGracePeriod shutdownGracePeriodCriticalPods
        nodeStatusUpdateFrequency
    """,
    str: """
        podLogsDir tlsMinVersion imagePullCredentialsVerificationPolicy healthzBindAddress
        kubeletCgroups systemCgroups hairpinMode podCIDR resolvConf contentType
        containerLogMaxSize configMapAndSecretChangeDetectionStrategy systemReservedCgroup
        kubeReservedCgroup showHiddenMetricsForVersion volumePluginDir providerID
        containerRuntimeEndpoint imageServiceEndpoint memoryThrottlingFactor
        memoryReservationPolicy
    """,
    list[str]: """
        tlsCipherSuites tlsCurvePreferences preloadedImagesVerificationAllowlist
    """,
    dict: """
        staticPodURLHeader authorization evictionSoft evictionSoftGracePeriod
        evictionMinimumReclaim logging tracing userNamespaces
    """,
    list[dict[str, Any]]: "shutdownGracePeriodByPodPriority",
}


def _is_on(fields: Fields, key: str) -> bool:
    return fields.get(key, bool)


# For each field: whether it asks for nothing but what the node does anyway, and what else it is.
_REFUSED: dict[str, tuple[Callable[[Fields, str], bool], str]] = {
    "cgroupDriver": (
        lambda f, key: f.choice(key, ("cgroupfs", "systemd")) == "cgroupfs",
        "the systemd cgroup driver",
    ),
    "cgroupsPerQOS": (_is_on, "running without QoS cgroups"),
    "cpuCFSQuota": (_is_on, "running without CPU quotas"),
    "cpuCFSQuotaPeriod": (
        lambda f, key: round(f.parsed(key, parse_duration), 6) in (0, 0.1),
        "a quota period other than 100ms",
    ),
    "enableServer": (_is_on, "running without its server"),
    "enforceNodeAllocatable": (
        lambda f, key: set(f.get(key, list[str], ())) <= {"pods", "none"},
        "limits on reserved cgroups",
    ),
    "memorySwap": (
        lambda f, key: f.section(key).text("swapBehavior", "") in ("", "NoSwap"),
        "swap",
    ),
    "podPidsLimit": (lambda f, key: f.get(key, int) <= 0, "a limit on process ids"),
    "qosReserved": (lambda f, key: not f.section(key).raw, "reservations for QoS classes"),
    "registerNode": (_is_on, "running unregistered"),
    "registerWithTaints": (lambda f, key: not f.sections(key), "registering with taints"),
    "staticPodPath": (lambda f, key: not f.text(key), "static pods"),
    "staticPodURL": (lambda f, key: not f.text(key), "static pods"),
}

_TYPES = {key: kind for kind, keys in _IGNORED.items() for key in keys.split()}

UNUSED_KEYS = frozenset([*_TYPES, *_REFUSED])


def check_unused(fields: Fields) -> None:
    """Raises UsageError for a value of the wrong type, or one that the node cannot honour."""
    for key, kind in _TYPES.items():
        if _is_set(fields, key):
            fields.get(key, kind)
    for key, (is_harmless, what) in _REFUSED.items():
        if _is_set(fields, key) and not is_harmless(fields, key):
            raise not_implemented(fields, key, what)


def _is_set(fields: Fields, key: str) -> bool:
    return key in fields and fields.raw[key] != ""
