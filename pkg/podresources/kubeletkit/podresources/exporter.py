"""Assignments as Prometheus metrics, and as a report for those who read the node from afar.

A scrape reads the last poll, and never calls the kubelet. A report is asked for by a person who
has often just started a pod, so it is taken afresh, though no more often than a watch may poll.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass, field, replace

from kubeletkit.core import KubeletKitError, KubeletPaths, Quantity
from kubeletkit.internal.model import Json
from kubeletkit.internal.rpc import socket_id
from kubeletkit.internal.tasks import Tasks
from kubeletkit.internal.tasks.status import Metric, parse_address, serve_status
from kubeletkit.podresources._assignments import Holding, Holdings
from kubeletkit.podresources._client import AsyncClient
from kubeletkit.podresources._polling import MIN_INTERVAL, Poll, poll
from kubeletkit.podresources._values import Pod, Resources
from kubeletkit.podresources.numa import Cpu, cpu_topology
from kubeletkit.podresources.report import PATH, Report, take_report

_REPORT_SECONDS = 3.0
"""How long a report waits for the kubelet before the last known one is served."""


@contextlib.asynccontextmanager
async def export(
    paths: KubeletPaths, address: str, *, interval: float, timeout: float
) -> AsyncIterator[str]:
    """Serves /metrics, /holdings and /healthz, and yields their HOST:PORT.

    A bare port is on loopback. Raises if the kubelet does not answer at the start. After that, an
    outage keeps the last known assignments and marks them stale. /healthz stays well: a restart
    would only lose them.
    """
    host, port = parse_address(address)
    if ":" not in address:
        host = "127.0.0.1"
    host = f"[{host}]" if host and ":" in host else host or ""
    snapshot = _Snapshot(AsyncClient(paths, timeout=timeout), cpu_topology(paths.root))
    async with (
        snapshot.client as client,
        contextlib.aclosing(poll(snapshot.list, client.socket, interval)) as polls,
    ):

        async def follow() -> None:
            async for latest in polls:
                await snapshot.update(latest)

        await snapshot.update(await anext(polls))
        async with (
            serve_status(
                f"{host}:{port}", lambda: None, snapshot.metrics, {PATH: snapshot.report}
            ) as port,
            Tasks() as tasks,
        ):
            tasks.spawn(follow())
            yield f"{host}:{port}"


@dataclass
class _Snapshot:
    client: AsyncClient
    cpus: tuple[Cpu, ...]
    known: Holdings = field(default_factory=Holdings)
    pods: tuple[Pod, ...] = ()
    allocatable: Resources | None = None
    up: bool = False
    last_success: float = 0.0
    _polled_socket: object = None
    _asking: asyncio.Lock = field(default_factory=asyncio.Lock)
    _reported: tuple[float, Report] | None = None

    async def list(self) -> tuple[Pod, ...]:
        asked = socket_id(self.client.socket)
        self.pods, self._polled_socket = await self.client.list(), asked
        return self.pods

    async def update(self, latest: Poll) -> None:
        self.known, self.up = latest
        if self.up:
            self.last_success = time.time()
            # An old kubelet has no such call, and the next poll reports any outage.
            with contextlib.suppress(KubeletKitError):
                self.allocatable = await self.client.allocatable()

    async def report(self) -> Json:
        async with self._asking:
            if not self._reported or time.monotonic() - self._reported[0] >= MIN_INTERVAL:
                try:
                    async with asyncio.timeout(_REPORT_SECONDS):
                        report = await take_report(self.client, self.cpus)
                    restarted = socket_id(self.client.socket) != self._polled_socket
                    report = replace(report, stale=restarted or bool(self.known.doubtful))
                except (KubeletKitError, TimeoutError):
                    report = Report(self.pods, self.allocatable, self.cpus, stale=True)
                self._reported = time.monotonic(), report
            return self._reported[1].to_json()

    def metrics(self) -> Iterable[Metric]:
        held, allocatable = sorted(self.known.held), self.allocatable or Resources()
        for kind, what in (("device", "device"), ("cpu", "exclusive CPU"), ("claim", "DRA device")):
            yield _facts(
                f"{kind}_assigned",
                f"The container holds this {what}.",
                (_labels(holding) for holding in held if holding.kind == kind),
            )
        yield _facts(
            "device_allocatable",
            "The device is healthy, in use or not.",
            (
                {"resource": d.resource, "device": d.id, "numa": _numa(d.numa_nodes)}
                for d in allocatable.devices
            ),
        )
        yield _facts(
            "cpu_allocatable",
            "The CPU can be handed out exclusively, in use or not.",
            ({"cpu": str(cpu)} for cpu in sorted(allocatable.cpus)),
        )
        # A metric of its own, since one more label would make new series of those above.
        yield _facts("cpu_info", "Where the CPU is. Join on cpu.", map(_cpu_labels, self.cpus))
        yield Metric(
            "kubeletkit_memory_assigned_bytes",
            "gauge",
            "Memory or huge pages that the container holds on these NUMA nodes.",
            [
                (_labels(holding), Quantity(holding.id.partition("@")[0]).value)
                for holding in held
                if holding.kind == "memory"
            ],
        )
        yield Metric(
            "kubeletkit_memory_allocatable_bytes",
            "gauge",
            "Memory or huge pages that can be pinned on the NUMA node, in use or not.",
            [({"type": m.type, "numa": _numa(m.numa_nodes)}, m.size) for m in allocatable.memory],
        )
        stale = not self.up or bool(self.known.doubtful)
        for name, text, value in (
            ("up", "Whether the kubelet answered the last poll.", self.up),
            ("stale", "Whether some assignments are only the last known ones.", stale),
            (
                "last_success_timestamp_seconds",
                "When the kubelet last answered.",
                self.last_success,
            ),
        ):
            yield Metric(f"kubeletkit_podresources_{name}", "gauge", text, [({}, float(value))])


def _facts(name: str, text: str, series: Iterable[Mapping[str, str]]) -> Metric:
    return Metric(f"kubeletkit_{name}", "gauge", text, [(labels, 1) for labels in series])


def _numa(nodes: Iterable[int]) -> str:
    return ",".join(map(str, nodes))


def _cpu_labels(cpu: Cpu) -> dict[str, str]:
    place = {"cpu": cpu.id, "numa": cpu.numa_node, "socket": cpu.socket, "core": cpu.core}
    return {label: "" if value is None else str(value) for label, value in place.items()}


def _labels(held: Holding) -> dict[str, str]:
    holder = {"namespace": held.namespace, "pod": held.pod, "container": held.container}
    if held.kind == "device":
        return holder | {"resource": held.resource, "device": held.id}
    if held.kind == "cpu":
        return holder | {"cpu": held.id}
    if held.kind == "memory":
        return holder | {"type": held.resource, "numa": held.id.partition("@")[2]}
    # Of the three names, only a pool's may contain a slash.
    driver, _, rest = held.id.partition("/")
    pool, _, device = rest.rpartition("/")
    return holder | {"claim": held.resource, "driver": driver, "pool": pool, "device": device}
