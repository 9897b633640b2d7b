"""What one release's API server does with a resize, read from the table of releases."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from kubeletkit.internal import releases

POD_LEVEL = "InPlacePodLevelResourcesVerticalScaling"
INIT_CONTAINERS = "InPlacePodVerticalScalingInitContainers"


@dataclass(frozen=True)
class Rules:
    """With no release, it allows whatever any release does."""

    release: releases.Release | None
    gates: Mapping[str, bool]

    @classmethod
    def of(cls, version: str | None, gates: Mapping[str, bool] | None = None) -> Self:
        releases.check_gates(gates or {})
        return cls(None if version is None else releases.parse_release(version), gates or {})

    def has(self, feature: str) -> bool:
        """Whether the server is known to have a gate or fact of the table."""
        return self.release is not None and releases.has(feature, self.release, self.gates)

    def lacks(self, feature: str) -> str | None:
        """What the server needs for a feature, if it is known not to have it."""
        return self.release and releases.lacks(feature, self.release, self.gates)

    def knows(self, gate: str) -> bool:
        """Whether the release has the gate at all, on or off."""
        return self.release is None or releases.has(gate, self.release, {gate: True})

    @property
    def serves_resize(self) -> bool:
        return not (self.lacks("ResizeSubresource") or self.lacks("InPlacePodVerticalScaling"))
