"""Where the built-in node, which behaves as 1.37, is meant to differ from an older kubelet."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from kubeletkit.e2e.harness.versions import Version, parse_version
from tools.qa.parity.subject import Observation


@dataclass(frozen=True)
class Intended:
    """A change that came with the release `since`, or with None an upstream bug that we left out.

    `keys` is a pattern of the observations that are therefore not compared. With none, the
    subjects steer around the difference, as `what` says.
    """

    since: str | None
    what: str
    keys: str = ""


INTENDED = (
    Intended(
        "1.37",
        "A resource outlives one of its two plugins. Here both stop together.",
    ),
    Intended(
        "1.37",
        "A refused plugin does not hide the exit of a good one. Here a good one registers next.",
    ),
    Intended(
        "1.36",
        "Container statuses show the health of their devices.",
        keys="pod/*/allocatedResourcesStatus",
    ),
    Intended(
        "1.37",
        "Admitted pods are counted by where they state their resources.",
        keys="metric/kubelet_pod_level_resources_admission_total*",
    ),
    Intended(
        "1.37",
        "Deferred resizes are timed.",
        keys="metric/kubelet_pod_deferred_resize_duration_seconds*",
    ),
    Intended(
        None,
        "A restart spares every running pod. Unless the plugin is back first, the kubelet kills "
        "one whose finished init container had a device (kubernetes/kubernetes#124345), or that "
        "started before its resource existed. Here those are deleted before a restart.",
    ),
    Intended(
        None,
        "A restart leaves a rejected pod as it is; the kubelet invents states for its containers.",
        keys="pod/*/rejected/*",
    ),
    Intended(
        None,
        "A restart keeps the pods that are placed. The kubelet admits them anew, and rejects some. "
        "Here those are counted, and deleted on both nodes.",
    ),
    Intended(
        None,
        "CPUs are spread over the NUMA nodes that were found best. Where the kubelet picks four or "
        "more, it overwrites its last pick with a later candidate. Here requests are smaller.",
    ),
    Intended(
        None,
        "The CPU manager's gauges show its state. The kubelet's count a reused CPU twice, and "
        "never fall to 0 for a NUMA node. Here they are compared after each start.",
    ),
)


def unexplained(
    ours: Observation, theirs: Observation, kubelet: Version
) -> Mapping[str, tuple[object, object]]:
    """The keys on which the two differ for no known reason, with both values."""
    excused = [row.keys for row in INTENDED if not row.since or kubelet < parse_version(row.since)]
    return {
        key: (ours.get(key), theirs.get(key))
        for key in sorted(ours.keys() | theirs.keys())
        if ours.get(key) != theirs.get(key)
        and not any(fnmatchcase(key, pattern) for pattern in excused)
    }
