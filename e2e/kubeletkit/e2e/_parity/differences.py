"""Where the built-in node, which behaves as 1.37, is meant to differ from an older kubelet."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from kubeletkit.e2e._harness.scenario import Version, parse_version
from kubeletkit.e2e._parity.subject import Observation


@dataclass(frozen=True)
class Intended:
    """`keys` is a pattern of the observations that are not compared with a kubelet before `since`.

    With none, the subjects steer around the difference, as `what` says.
    """

    since: str
    what: str
    keys: str = ""


INTENDED = (
    Intended(
        "1.37",
        "A resource outlives one of its two plugins. Here the survivor registers again.",
    ),
    Intended(
        "1.36",
        "Container statuses show the health of their devices.",
        keys="pod/*/allocatedResourcesStatus",
    ),
)


def unexplained(
    ours: Observation, theirs: Observation, kubelet: Version
) -> Mapping[str, tuple[object, object]]:
    """The keys on which the two differ for no known reason, with both values."""
    excused = [row.keys for row in INTENDED if kubelet < parse_version(row.since)]
    return {
        key: (ours.get(key), theirs.get(key))
        for key in sorted(ours.keys() | theirs.keys())
        if ours.get(key) != theirs.get(key)
        and not any(fnmatchcase(key, pattern) for pattern in excused)
    }
