"""Who holds what, and how that changes from one list of pods to the next.

A kubelet that has just started answers before it has heard of its pods, so its first lists are
empty or short. Whatever was held before a restart is therefore *in doubt*, not released, until

- it is listed again, and is then an ordinary holding; or
- its device or CPU is listed under another holder; or
- the kubelet has been listing pods for SETTLE seconds, and still leaves it out.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kubeletkit.core import Quantity
from kubeletkit.podresources._values import Memory, Pod

SETTLE = 30.0

Kind = Literal["device", "cpu", "memory", "claim"]


@dataclass(frozen=True, slots=True)
class Assignment:
    """What one container holds of one resource.

    | `kind` | `resource`                 | each of `ids`        |
    |--------|----------------------------|----------------------|
    | device | the plugin's resource name | the device's ID      |
    | cpu    | `cpu`                      | the CPU's number     |
    | memory | such as `hugepages-1Gi`    | `SIZE@NUMA`: `2Gi@0` |
    | claim  | the ResourceClaim's name   | `driver/pool/device` |

    `container` is empty for CPUs and memory that a pod holds and its containers share.
    """

    namespace: str
    pod: str
    container: str
    kind: Kind
    resource: str
    ids: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Event(Assignment):
    """An assignment that was seen to begin or to end."""

    type: Literal["assigned", "released"]


class Holding(NamedTuple):
    """One ID of an assignment."""

    namespace: str
    pod: str
    container: str
    kind: Kind
    resource: str
    id: str


@dataclass(frozen=True, slots=True)
class Holdings:
    """What is held, as far as a watcher can tell. `doubtful` is a part of `held`."""

    held: frozenset[Holding] = frozenset()
    doubtful: frozenset[Holding] = frozenset()
    listing_since: float | None = None

    def interrupted(self) -> "Holdings":
        """What is known after the kubelet has, or may have, restarted."""
        return Holdings(self.held, doubtful=self.held)

    def updated(self, pods: tuple[Pod, ...], now: float) -> "Holdings":
        listed = frozenset(holdings(pods))
        since = None
        if pods:
            since = now if self.listing_since is None else self.listing_since
        if not self.doubtful or (since is not None and now - since >= SETTLE):
            return Holdings(listed)
        # Claims and a NUMA node's memory can have many holders, so a second proves nothing.
        taken = {(h.resource, h.id) for h in listed if h.kind in ("device", "cpu")}
        doubtful = frozenset(h for h in self.doubtful - listed if (h.resource, h.id) not in taken)
        return Holdings(listed | doubtful, doubtful, since)


def holdings(pods: Iterable[Pod]) -> Iterator[Holding]:
    for pod in pods:
        for container in pod.containers:
            holder = pod.namespace, pod.name, container.name
            for device in container.devices:
                yield Holding(*holder, "device", device.resource, device.id)
            for cpu in container.cpus:
                yield Holding(*holder, "cpu", "cpu", str(cpu))
            yield from _blocks(holder, _sizes(container.memory))
            for claim in container.claims:
                for claimed in claim.devices:
                    yield Holding(*holder, "claim", claim.name, claimed.id)
        for cpu in pod.cpus.difference(*(container.cpus for container in pod.containers)):
            yield Holding(pod.namespace, pod.name, "", "cpu", "cpu", str(cpu))
        given = _sizes(block for container in pod.containers for block in container.memory)
        yield from _blocks((pod.namespace, pod.name, ""), _sizes(pod.memory) - given)


def _sizes(blocks: Iterable[Memory]) -> Counter[tuple[str, str]]:
    sizes: Counter[tuple[str, str]] = Counter()
    for block in blocks:
        sizes[block.type, ",".join(map(str, block.numa_nodes))] += block.size
    return sizes


def _blocks(holder: tuple[str, str, str], sizes: Counter[tuple[str, str]]) -> Iterator[Holding]:
    for (kind, numa), size in sizes.items():
        yield Holding(*holder, "memory", kind, f"{Quantity.from_bytes(size)}@{numa}")


def assignments(held: Iterable[Holding]) -> tuple[Assignment, ...]:
    ids: dict[tuple[str, str, str, Kind, str], set[str]] = {}
    for holding in held:
        ids.setdefault(holding[:5], set()).add(holding.id)
    return tuple(
        Assignment(*key, tuple(sorted(ids[key], key=int if key[3] == "cpu" else str)))
        for key in sorted(ids)
    )


def events(before: frozenset[Holding], after: frozenset[Holding]) -> Iterator[Event]:
    """Releases come first, so that one who replays them never sees a device with two holders."""
    for a in assignments(before - after):
        yield Event(a.namespace, a.pod, a.container, a.kind, a.resource, a.ids, "released")
    for a in assignments(after - before):
        yield Event(a.namespace, a.pod, a.container, a.kind, a.resource, a.ids, "assigned")
