"""A TopologyAffinityError, worked out again from what the node's pods hold now.

The topology manager admits a container when one set of NUMA nodes has enough of each aligned
resource free, and for each of them is as narrow as it could be on an empty machine.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from kubeletkit.core import Quantity
from kubeletkit.explain._findings import Cause, Finding, count, some
from kubeletkit.explain._snapshot import Snapshot, full_name, status
from kubeletkit.internal import model
from kubeletkit.internal.model import Json, extended
from kubeletkit.internal.model.hints import numa_hints
from kubeletkit.podresources import Container, Resources
from kubeletkit.podresources.report import Report

_MAX_NODES = 8  # The topology manager's own limit, by default.

Stock = Counter[tuple[str, tuple[int, ...]]]
"""How much there is of a resource on some NUMA nodes, which for most is one."""


@dataclass(frozen=True)
class _Machine:
    whole: Stock
    free: Stock
    single: bool

    @property
    def nodes(self) -> list[int]:
        return sorted({node for _, nodes in self.whole for node in nodes})

    def aligned(self, needs: Mapping[str, int]) -> dict[str, int]:
        placed = {resource for resource, nodes in self.whole if nodes}
        return {key: size for key, size in needs.items() if size and key in placed}

    def width(self, resource: str, needed: int) -> int:
        """Over how many NUMA nodes the amount must spread, even on an empty machine."""
        sizes = sorted((_on(self.whole, resource, [n]) for n in self.nodes), reverse=True)
        return next((n for n in range(1, len(sizes)) if sum(sizes[:n]) >= needed), len(sizes))

    def place(self, needs: Mapping[str, int]) -> frozenset[int] | None:
        if not needs:
            return frozenset()
        choices = [frozenset([n]) for n in self.nodes]
        if not self.single and len(self.nodes) <= _MAX_NODES:
            hints = numa_hints(self.nodes, fits_when_empty=bool, fits_now=bool)
            choices = [hint.numa for hint in hints if hint.numa]
        widths = {self.width(resource, needed) for resource, needed in needs.items()}
        for nodes in choices:
            enough = all(_on(self.free, key, nodes) >= needed for key, needed in needs.items())
            if enough and widths <= {len(nodes)}:
                return nodes
        return None

    def take(self, needs: Mapping[str, int], nodes: Collection[int]) -> None:
        for resource, needed in needs.items():
            for key in self.free:
                if key[0] == resource and not set(key[1]).isdisjoint(nodes):
                    self.free[key] -= (taken := min(needed, self.free[key]))
                    needed -= taken


def explain_topology(pod: Json, cluster: Snapshot) -> Finding:
    node, report = pod["spec"]["nodeName"], cluster.report
    summary = f"{node} could not align its resources on a NUMA node"
    if not (report and report.allocatable and report.free):
        return Finding(
            Cause.TOPOLOGY, summary, ["cannot tell which ran short without the node's holdings"]
        )
    single = report.topology_policy == "single-numa-node"
    machine = _Machine(_stock(report.allocatable, report), _stock(report.free, report), single)
    pod = extended.unclaimed_pod(pod)
    whole = model.aggregate(pod, lambda container: _needs(pod, container))
    together = machine.aligned({key: size.value for key, size in whole.items()})
    stale = "the node has just restarted, so these figures may be wrong" * report.stale
    blind = "cannot tell which NUMA node a CPU is on" * (("cpu", ()) in machine.whole)
    found = None
    if report.topology_scope != "container" and machine.place(together) is None:
        found = _no_room("the pod", together, machine, pod, cluster)
    if report.topology_scope != "pod":
        if alone := _first_without_room(pod, machine, cluster):
            return alone.noting(stale, blind)
        if found and not report.topology_scope:
            found = found.noting("each container alone would fit: the node's scope may be `pod`")
    if found:
        return found.noting(stale, blind)
    wide = [key for key, needed in together.items() if machine.width(key, needed) > 1]
    if wide and not report.topology_policy:
        found = _no_room("the pod", together, machine, pod, cluster)
        return found.noting("it would fit over several, which single-numa-node does not allow")
    if blind or stale:
        return Finding(Cause.TOPOLOGY, summary).noting(stale, blind)
    now = "the state has changed since: by what pods hold now, it would fit"
    return Finding(Cause.CHANGED, f"{summary}, but {now}")


def _first_without_room(pod: Json, machine: _Machine, cluster: Snapshot) -> Finding | None:
    before, machine = machine.free, _Machine(machine.whole, machine.free.copy(), machine.single)
    containers = model.all_containers(pod)
    for container in containers:
        needs = machine.aligned({key: n.value for key, n in _needs(pod, container).items()})
        if (nodes := machine.place(needs)) is None:
            who = f"container {container['name']}" if len(containers) > 1 else "it"
            beside = machine.free != before
            found = _no_room(who, needs, machine, pod, cluster)
            return found.noting("these figures count the pod's earlier containers" * beside)
        if container in model.app_containers(pod) or model.is_sidecar(container):
            machine.take(needs, nodes)
    return None


def _no_room(
    who: str, needs: Mapping[str, int], machine: _Machine, pod: Json, cluster: Snapshot
) -> Finding:
    lacks = {
        node: {
            key: free for key, n in needs.items() if (free := _on(machine.free, key, [node])) < n
        }
        for node in machine.nodes
    }
    parts = [
        f"NUMA {node}: " + " and ".join(_lack(key, free, needs[key]) for key, free in short.items())
        for node, short in lacks.items()
        if short
    ]
    wants = ", ".join(_amount(key, needed) for key, needed in needs.items())
    lines = [
        f"TopologyAffinityError: {who} needs {wants} on one NUMA node of {pod['spec']['nodeName']}"
    ]
    fix = "end a holder, or ask for less"
    if wide := [key for key, needed in needs.items() if machine.width(key, needed) > 1]:
        most = max(_on(machine.whole, wide[0], [node]) for node in machine.nodes)
        lines.append(f"even when empty, no NUMA node has more than {_amount(wide[0], most)}")
        fix = "ask for less, or use a node whose topologyManagerPolicy is best-effort"
    elif report := cluster.report:
        held = [
            f"{'CPUs' if key == 'cpu' else key} of NUMA {node}: held by {some(names)}"
            for node, short in lacks.items()
            for key in short
            if (names := holders(report, key, node))
        ]
        lines += [*held[:4], *_newcomers(pod, report, cluster)]
    return Finding(Cause.TOPOLOGY, some(parts, _MAX_NODES, "; "), lines, fix)


def _newcomers(pod: Json, report: Report, cluster: Snapshot) -> Iterator[str]:
    rejected = status(pod).get("startTime") or pod["metadata"].get("creationTimestamp", "")
    holding = {
        f"{each.namespace}/{each.name}"
        for each in report.pods
        if any(c.devices or c.cpus or c.memory for c in each.containers)
    }
    later = [full_name(p) for p in cluster.pods or () if status(p).get("startTime", "") > rejected]
    if names := [each for each in later if each in holding]:
        yield f"the state has changed since: {some(names)} started after the rejection"


def holders(report: Report, resource: str, node: int | None = None) -> list[str]:
    """The pods that hold some of a resource, on that NUMA node or on any."""
    held = Counter[str]()
    for pod in report.pods:
        for (key, nodes), size in sum((_stock(c, report) for c in pod.containers), Stock()).items():
            if key == resource and (node is None or node in nodes):
                held[f"{pod.namespace}/{pod.name}"] += size
    return [f"{pod} ({_size(resource, size)})" for pod, size in held.most_common()]


def _needs(pod: Json, container: Json) -> model.Resources:
    """Only a Guaranteed pod gets CPUs and memory of its own, and only whole CPUs."""
    pinned = model.qos_class(pod) == "Guaranteed"
    return {
        key: size
        for key, size in model.requests(container).items()
        if "/" in key or (pinned and not (key == "cpu" and size.milli % 1000))
    }


def _stock(held: Resources | Container, report: Report) -> Stock:
    places = report.cpu_nodes
    stock = Stock((device.resource, device.numa_nodes) for device in held.devices)
    stock.update(("cpu", (places[cpu],) if cpu in places else ()) for cpu in held.cpus)
    for block in held.memory:
        stock[block.type, block.numa_nodes] += block.size
    return stock


def _on(stock: Stock, resource: str, nodes: Iterable[int]) -> int:
    wanted = set(nodes)
    return sum(n for (key, at), n in stock.items() if key == resource and wanted.intersection(at))


def _size(resource: str, size: int) -> str:
    return str(size if resource == "cpu" or "/" in resource else Quantity.from_bytes(size))


def _amount(resource: str, size: int) -> str:
    return count(size, "CPU") if resource == "cpu" else f"{_size(resource, size)} {resource}"


def _lack(resource: str, free: int, needed: int) -> str:
    have = _amount(resource, free) if free else f"no {'CPU' if resource == 'cpu' else resource}"
    return f"{have} free" + (f", {_size(resource, needed)} needed" if needed > 1 else "")
