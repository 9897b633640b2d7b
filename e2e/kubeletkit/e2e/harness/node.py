"""The node under test: its API object under a watch, and the few things done to it from outside."""

import asyncio
import contextlib
import json
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from decimal import Decimal
from typing import Any, TypeVar

from kubeletkit.core import KubeletKitError
from kubeletkit.e2e.harness.api import ApiError, Client, connect, url
from kubeletkit.e2e.harness.features import Features, of_api_server, published_gates
from kubeletkit.e2e.harness.foreign import foreign_target
from kubeletkit.e2e.harness.pods import amounts, is_ready, phase, requested
from kubeletkit.e2e.harness.target import Target
from kubeletkit.e2e.harness.versions import parse_version
from kubeletkit.e2e.harness.waiting import PATIENCE, Objects, Watched, eventually
from kubeletkit.e2e.settings import Foreign, Settings
from kubeletkit.internal.model import Json
from kubeletkit.internal.tasks import Tasks
from kubeletkit.internal.text import parse_duration

T = TypeVar("T")

_PERIODS_IN_A_HOLD = 3
_LOCAL_STATUS_PERIOD = 1.0
_DEFAULT_STATUS_PERIOD = 10.0


class Node:
    """Shared by all cases. Whatever a case changes through it is undone when that case ends."""

    def __init__(self, target: Target, client: Client, watched: Watched, hold: float) -> None:
        self.target = target
        self.client = client
        self.name = target.node_name
        self.paths = target.paths
        """The kubelet's folders as seen from here. Declare `needs.sockets`."""
        self.hold_seconds = hold
        self.version_text: str = watched.objects[self.name]["status"]["nodeInfo"]["kubeletVersion"]
        self.version = parse_version(self.version_text)
        self._proxy = url("nodes", None, self.name, "proxy")
        self._watched = watched
        self._advertised = Counter[str]()
        self._advertising = asyncio.Lock()
        self._undo: dict[str, Callable[[], Awaitable[None]]] = {}
        self._features: tuple[Features, Features] | None = None
        self._asking = asyncio.Lock()

    @property
    def object(self) -> Json:
        """The Node as last seen."""
        return self._watched.objects[self.name]

    @property
    def names(self) -> list[str]:
        """This node, then the others on which a case may put pods with `on_node`."""
        return [self.name, *self.target.other_nodes]

    @property
    def summary(self) -> str:
        runtime = self.object["status"]["nodeInfo"]["containerRuntimeVersion"]
        return f"kubelet {self.version_text}, {runtime}"

    def capacity(self, resource: str) -> int:
        """In whole units, and 0 if the node does not list it."""
        return int(amounts(self.object["status"].get("capacity")).get(resource, 0))

    def allocatable(self, resource: str) -> Decimal:
        return amounts(self.object["status"].get("allocatable")).get(resource, Decimal())

    async def free(self, resource: str) -> Decimal:
        """What is allocatable, less what the node's unfinished pods request."""
        pods = await self.client.list(url("pods"), fieldSelector=f"spec.nodeName={self.name}")
        unfinished = [pod for pod in pods if phase(pod) not in ("Succeeded", "Failed")]
        return self.allocatable(resource) - sum(requested(pod, resource) for pod in unfinished)

    async def until(
        self, check: Callable[[Json], T | None], what: str, *, within: float = PATIENCE
    ) -> T:
        """As `Watched.until`, for the Node object."""
        return await self._watched.until(lambda all: check(all[self.name]), what, within=within)

    async def offers(self, resource: str, capacity: int, allocatable: int | None = None) -> None:
        """Wait until the node is Ready with these counts. `allocatable` defaults to `capacity`."""
        allocatable = capacity if allocatable is None else allocatable
        await self._watched.until(*self._offering(resource, capacity, allocatable))

    async def keeps_offering(
        self, resource: str, count: int, *, through: Awaitable[Any] | None = None
    ) -> None:
        """Hold that the node is Ready with all of `count`, while `through` runs and afterwards."""
        check, what = self._offering(resource, count, count)
        await self._watched.hold(check, what, seconds=self.hold_seconds, through=through)

    def _offering(self, resource: str, *wanted: int) -> tuple[Callable[[Objects], bool], str]:
        def check(_: Objects) -> bool:
            seen = self.capacity(resource), int(self.allocatable(resource))
            assert is_ready(self.object), "the node is not Ready"
            assert seen == wanted, "capacity is {} and allocatable is {}".format(*seen)
            return True

        return check, "capacity {} and allocatable {} of {}".format(*wanted, resource)

    async def proxy(self, path: str) -> str:
        """The body of `GET path` on the kubelet, through the API server. Raises ApiError."""
        return await self.client.text(self._proxy + path)

    async def feature_gates(self) -> Mapping[str, bool]:
        """Every gate that the kubelet knows, and whether it is on."""
        if (gates := await self.target.feature_gates()) is not None:
            return gates
        return await published_gates(self.client, self._proxy + "/metrics")

    async def features(self) -> tuple[Features, Features]:
        """Those of the API server, and those of the kubelet."""
        async with self._asking:
            self._features = self._features or (
                await of_api_server(self.client),
                Features(self.version, await self.feature_gates()),
            )
            return self._features

    async def has(self, feature: str) -> bool:
        """Whether `needs.feature` would be met, for a step that differs between releases."""
        return all(feature in side for side in await self.features())

    async def restart(
        self,
        *,
        kill: bool = False,
        reboot: bool = False,
        while_stopped: Callable[[], Any] | None = None,
    ) -> None:
        """Restart the kubelet, and wait until it answers and the node is Ready.

        `kill` uses SIGKILL. `reboot` also ends every container, and empties /run and the CDI
        folder. Declare `needs.restart`, `needs.kill` or `needs.reboot`.
        """
        self._require("reboot" if reboot else "kill" if kill or while_stopped else "restart")
        await self.target.restart(kill=kill, reboot=reboot, while_stopped=while_stopped)
        await self._back()

    async def reconfigure(
        self, config: Mapping[str, Any] | None = None, *, machine: str | None = None
    ) -> None:
        """Restart with these KubeletConfiguration fields on top of the original ones.

        The CPU and memory checkpoints are deleted first. `machine`, such as "2x4x2", is simulated
        where the node can, and ignored where it cannot: declare `needs.cpus` or
        `needs.simulated_machine`, beside `needs.reconfigure`.
        """
        self._require("reconfigure")
        self._undo["config"] = lambda: self.target.reconfigure({}, None)
        await self.target.reconfigure(config or {}, machine)
        await self._back()

    async def set_feature_gates(self, gates: Mapping[str, bool]) -> None:
        """Run the cluster with these gates on top of the original. Declare `needs.switch_gates`."""
        self._require("switch_gates")
        self._undo["gates"] = lambda: self.target.set_feature_gates({})
        await self.target.set_feature_gates(gates)
        await self._back()

    async def restore(self) -> None:
        """Undo `reconfigure` and `set_feature_gates`."""
        while self._undo:
            await self._undo.popitem()[1]()
            await self._back()

    @contextlib.asynccontextmanager
    async def advertising(self, resource: str, count: int) -> AsyncIterator[None]:
        """List an extended resource by hand, for as long as any case is in this block."""
        self._advertised[resource] += 1
        try:
            async with self._advertising:
                if self.capacity(resource) != count:
                    await self._list_resource(resource, str(count))
                    await self.offers(resource, count)
            yield
        finally:
            self._advertised[resource] -= 1
            async with self._advertising:
                if not self._advertised[resource]:
                    await self.forget(resource)

    async def forget(self, resource: str) -> None:
        """Remove an extended resource from the Node, where it would otherwise stay at 0."""
        await self._list_resource(resource, None)

    async def _list_resource(self, resource: str, count: str | None) -> None:
        status = {"capacity": {resource: count}, "allocatable": {resource: count}}
        await self.client.patch(url("nodes", None, self.name, "status"), {"status": status})
        await self._catch_up()

    async def _back(self) -> None:
        self._features = None
        await eventually(lambda: self.proxy("/healthz"), "the kubelet to answer")
        await self._catch_up()
        await self.until(is_ready, "the node to be Ready")

    async def _catch_up(self) -> None:
        """Wait until the watch shows the Node as it is now, or a later one."""
        now = _revision(await self.client.get(url("nodes", name=self.name)))
        await self.until(lambda node: _revision(node) >= now, "the node's watch")

    def _require(self, ability: str) -> None:
        if missing := self.target.lacks.get(ability):
            raise KubeletKitError(f"the scenario does not declare needs.{ability}: it {missing}")


def _revision(obj: Json) -> int:
    return int(obj["metadata"]["resourceVersion"])


@contextlib.asynccontextmanager
async def open_node(settings: Settings) -> AsyncIterator[Node]:
    where = settings.where
    async with contextlib.AsyncExitStack() as stack:
        if isinstance(where, Foreign):
            target = await foreign_target(where)
        else:
            # Only this needs Linux; a node of one's own can be tested from anywhere.
            from kubeletkit.e2e.harness.local import local_target

            target = await stack.enter_async_context(local_target(where))
        client = await stack.enter_async_context(connect(target.kubeconfig, target.context))
        watched = Watched(client, url("nodes"), fieldSelector=f"metadata.name={target.node_name}")
        (await stack.enter_async_context(Tasks())).spawn(watched.run())
        try:
            await watched.until(
                lambda nodes: is_ready(nodes[target.node_name]),
                f"node {target.node_name} to be Ready",
                within=60,
            )
        except AssertionError as error:
            raise KubeletKitError(str(error)) from None
        node = Node(target, client, watched, settings.hold or 0)
        if settings.hold is None:
            foreign = isinstance(where, Foreign)
            period = await _status_period(node) if foreign else _LOCAL_STATUS_PERIOD
            node.hold_seconds = _PERIODS_IN_A_HOLD * period
        yield node


async def _status_period(node: Node) -> float:
    try:
        config = json.loads(await node.proxy("/configz"))["kubeletconfig"]
        return parse_duration(config["nodeStatusUpdateFrequency"]) or _DEFAULT_STATUS_PERIOD
    except (ApiError, KeyError, ValueError):
        return _DEFAULT_STATUS_PERIOD
