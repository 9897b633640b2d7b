"""Kubernetes versions, and the faults that some of them are known to have."""

import re
from dataclasses import dataclass

from kubeletkit.core import UsageError

Version = tuple[int, int]


def parse_version(text: str) -> Version:
    """The major and minor number of a version such as `v1.34.3+k3s1`."""
    match = re.match(r"v?([0-9]{1,4})\.([0-9]{1,4})", text)
    if not match:
        raise UsageError(f"{text!r} is not a Kubernetes version such as v1.34.3")
    return int(match[1]), int(match[2])


@dataclass(frozen=True)
class KnownFault:
    """A fault of the kubelets from version `since` up to, but not including, `fixed_in`.

    Where no fix is known, it is expected of `since` alone.

    `symptom` is a regular expression that the failure must match, so that an unrelated failure
    of the same step is not excused.
    """

    what: str
    fixed_in: str | None = None
    since: str = "1.0"
    symptom: str = ""

    def affects(self, version: Version) -> bool:
        if self.fixed_in is None:
            return version == parse_version(self.since)
        return parse_version(self.since) <= version < parse_version(self.fixed_in)

    def explains(self, failure: AssertionError) -> bool:
        return re.search(self.symptom, str(failure)) is not None


class KnownFaultSeen(Exception):
    """Ends a case whose step failed just as this kubelet's version is known to."""
