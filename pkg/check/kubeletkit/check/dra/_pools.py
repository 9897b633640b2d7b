"""ResourceSlices as the scheduler reads them."""

from collections.abc import Iterable
from dataclasses import dataclass

from kubeletkit.internal.model import Json


@dataclass(frozen=True)
class Pool:
    """The slices of a pool's newest generation."""

    name: str
    slices: list[Json]

    @property
    def counts(self) -> set[int]:
        return {found["spec"]["pool"]["resourceSliceCount"] for found in self.slices}

    @property
    def complete(self) -> bool:
        return self.counts == {len(self.slices)}

    @property
    def devices(self) -> list[str]:
        return [d["name"] for found in self.slices for d in found["spec"].get("devices") or ()]


def pools(slices: Iterable[Json], driver: str) -> list[Pool]:
    by_name: dict[str, dict[int, list[Json]]] = {}
    for found in slices:
        if found["spec"]["driver"] == driver:
            pool = found["spec"]["pool"]
            by_name.setdefault(pool["name"], {}).setdefault(pool["generation"], []).append(found)
    return [Pool(name, each[max(each)]) for name, each in sorted(by_name.items())]


def device_ids(found: Iterable[Pool]) -> set[str]:
    """Each device as `pool/device`."""
    return {f"{pool.name}/{device}" for pool in found for device in pool.devices}
