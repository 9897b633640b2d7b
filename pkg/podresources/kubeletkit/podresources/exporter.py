"""Assignments as Prometheus metrics. A scrape reads the last poll, and never calls the kubelet."""

import contextlib
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass, field

from kubeletkit.core import KubeletKitError, KubeletPaths
from kubeletkit.internal.tasks import Tasks
from kubeletkit.internal.tasks.status import Metric, parse_address, serve_status
from kubeletkit.podresources._assignments import Holding, Holdings
from kubeletkit.podresources._client import AsyncClient
from kubeletkit.podresources._polling import Poll, poll
from kubeletkit.podresources._values import Resources


@contextlib.asynccontextmanager
async def export(
    paths: KubeletPaths, address: str, *, interval: float, timeout: float
) -> AsyncIterator[str]:
    """Serves /metrics and /healthz, and yields their HOST:PORT. A bare port is on loopback.

    Raises if the kubelet does not answer at the start. After that, an outage keeps the last known
    assignments and marks them stale. /healthz stays well: a restart would only lose them.
    """
    host, port = parse_address(address)
    if ":" not in address:
        host = "127.0.0.1"
    host = f"[{host}]" if host and ":" in host else host or ""
    snapshot = _Snapshot()
    async with (
        AsyncClient(paths, timeout=timeout) as client,
        contextlib.aclosing(poll(client.list, client.socket, interval)) as polls,
    ):

        async def follow() -> None:
            async for latest in polls:
                await snapshot.update(latest, client)

        await snapshot.update(await anext(polls), client)
        async with (
            serve_status(f"{host}:{port}", lambda: None, snapshot.metrics) as port,
            Tasks() as tasks,
        ):
            tasks.spawn(follow())
            yield f"{host}:{port}"


@dataclass
class _Snapshot:
    known: Holdings = field(default_factory=Holdings)
    allocatable: Resources = field(default_factory=Resources)
    up: bool = False
    last_success: float = 0.0

    async def update(self, latest: Poll, client: AsyncClient) -> None:
        self.known, self.up = latest
        if self.up:
            self.last_success = time.time()
            # An old kubelet has no such call, and the next poll reports any outage.
            with contextlib.suppress(KubeletKitError):
                self.allocatable = await client.allocatable()

    def metrics(self) -> Iterable[Metric]:
        held = sorted(self.known.held)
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
                {"resource": d.resource, "device": d.id, "numa": ",".join(map(str, d.numa_nodes))}
                for d in self.allocatable.devices
            ),
        )
        yield _facts(
            "cpu_allocatable",
            "The CPU can be handed out exclusively, in use or not.",
            ({"cpu": str(cpu)} for cpu in sorted(self.allocatable.cpus)),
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


def _labels(held: Holding) -> dict[str, str]:
    holder = {"namespace": held.namespace, "pod": held.pod, "container": held.container}
    if held.kind == "device":
        return holder | {"resource": held.resource, "device": held.id}
    if held.kind == "cpu":
        return holder | {"cpu": held.id}
    # Of the three names, only a pool's may contain a slash.
    driver, _, rest = held.id.partition("/")
    pool, _, device = rest.rpartition("/")
    return holder | {"claim": held.resource, "driver": driver, "pool": pool, "device": device}
