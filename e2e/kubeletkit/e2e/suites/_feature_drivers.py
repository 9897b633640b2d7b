"""The programs `feature_drivers` and `fabric_pool`, as a scenario sees them."""

import contextlib
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any, Self

from kubeletkit.core import KubeletKitError
from kubeletkit.e2e.harness import Case, condition, container_status, on_node, python_pod, together
from kubeletkit.e2e.harness.api import url
from kubeletkit.e2e.harness.waiting import Hopeless, Objects, Watched
from kubeletkit.e2e.suites.drivers import manifest, pod_with, served_api
from kubeletkit.internal.model import Json

_PROGRAMS = "kubeletkit.e2e.programs"
_KILLED = 137


def _rule(group: str, resource: str, verbs: str) -> Json:
    return {"apiGroups": [group], "resources": [resource], "verbs": verbs.split()}


# Just what the manual lists.
_RESOURCE = "resource.k8s.io"
_RULES = [
    _rule(_RESOURCE, "resourceslices", "list watch create update delete"),
    _rule(_RESOURCE, "resourceclaims/status", "patch update"),
]
_DRIVER_RULES = [
    *_RULES,
    _rule("", "nodes", "get"),
    _rule(_RESOURCE, "resourceclaims", "get"),
    _rule(_RESOURCE, "resourceclaims/driver", "associated-node:patch associated-node:update"),
]
_POOL_RULES = [
    *_RULES,
    _rule("", "configmaps", "get list create update delete"),
    _rule("coordination.k8s.io", "leases", "get list watch create update"),
    _rule(_RESOURCE, "resourceclaims", "get list watch"),
    _rule(_RESOURCE, "resourceclaims/driver", "arbitrary-node:patch arbitrary-node:update"),
]


class Drivers:
    """Both drivers in a pod `driver-NODE` on each of `nodes`, and one DeviceClass for both."""

    def __init__(
        self, case: Case, api: str, nodes: Sequence[str], claims: Watched, slices: Watched
    ) -> None:
        self.case = case
        self.name = f"{case.namespace}.example.com"
        self.nic = f"nic.{self.name}"
        self.api = api
        self.pods = [f"driver-{node}" for node in nodes]
        self.claims = claims
        self.slices = slices

    @classmethod
    async def deploy(cls, case: Case, nodes: Sequence[str] = ()) -> Self:
        """Returns once both have published on each node, by default the one under test."""
        api, nodes = await served_api(case.node), nodes or [case.node.name]
        slices = await case.watch("resourceslices", api, namespaced=False)
        self = cls(case, api, nodes, await case.watch("resourceclaims", api), slices)
        case.defer(self._delete_slices)
        await self.device_class(self.name, f'device.driver.endsWith("{self.name}")')
        account = await case.service_account(_DRIVER_RULES, "driver")

        async def start(pod: str, node: str) -> None:
            program = f"{_PROGRAMS}.feature_drivers"
            driver = python_pod(pod, program, self.name, serviceAccountName=account)
            await case.start(on_node(node, driver))
            await self.offered(lambda now: {"card-1", "nic-1"} <= now.keys(), "both", pool=node)

        await together(*map(start, self.pods, nodes))
        return self

    async def device_class(self, name: str, expression: str, **spec: Any) -> None:
        spec["selectors"] = [{"cel": {"expression": expression}}]
        await self.case.apply(manifest("DeviceClass", name, spec, self.api))

    async def offered(
        self, check: Callable[[Objects], object], what: str, pool: str = ""
    ) -> Objects:
        """The published devices of a pool by name, once `check` is true of them."""

        def look(slices: Objects) -> tuple[Objects]:
            devices = {
                device["name"]: device
                for spec in (each["spec"] for each in slices.values())
                if spec["driver"] in (self.name, self.nic)
                and spec["pool"]["name"] == (pool or self.case.node.name)
                for device in spec.get("devices") or ()
            }
            assert check(devices), f"they have {list(devices.values())}"
            return (devices,)

        return (await self.slices.until(look, f"the slices to show {what}"))[0]

    async def mark(self, mark: str) -> None:
        """Break a device of the first node, as in `card-0.tainted`."""
        await self.case.exec(self.pods[0], "touch", f"/tmp/{mark}")

    async def unmark(self, mark: str) -> None:
        await self.case.exec(self.pods[0], "rm", f"/tmp/{mark}")

    async def calls(self) -> list[list[str]]:
        """For each node, `prepared` and `unprepared` as often as the hooks have done that."""
        logs = await together(*map(self.case.logs, self.pods))
        return [re.findall(r" (prepared|unprepared) \S+/", log) for log in logs]

    def request(self, device: str, name: str = "device", **fields: Any) -> Json:
        """A request for any device whose name begins so. `fields` go into `exactly`."""
        chosen = f'device.attributes[device.driver].id.startsWith("{device}")'
        selectors = [{"cel": {"expression": chosen}}]
        exactly = {"deviceClassName": self.name, "selectors": selectors, **fields}
        return {"name": name, "exactly": exactly}

    async def claim(self, name: str, *requests: Json, **fields: Any) -> None:
        spec = {"devices": {"requests": requests, **fields}}
        await self.case.apply(manifest("ResourceClaim", name, spec, self.api))

    async def allocate(self, claim: str, device: str, **fields: Any) -> None:
        """Give a claim one of the first node's devices, in the scheduler's place."""
        result = {"request": "device", "driver": self.name, "pool": self.case.node.name}
        allocation = {
            "devices": {"results": [result | {"device": device, **fields}]},
            # Without one the scheduler adds its own, and may not, as an allocation cannot change.
            "allocationTimestamp": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
        }
        path = self.case.url("resourceclaims", claim, "status", api=self.api)
        await self.case.client.patch(path, {"status": {"allocation": allocation}})

    async def template(self, name: str, *requests: Json) -> None:
        spec = {"spec": {"devices": {"requests": requests}}}
        await self.case.apply(manifest("ResourceClaimTemplate", name, spec, self.api))

    async def user(self, name: str, *requests: Json, **fields: Any) -> Json:
        """Create a claim and a pod that uses it, both of this name, and wait for nothing."""
        await self.claim(name, *requests, **fields)
        return await self.case.create(pod_with(name, claim=name))

    async def is_refused(self, pod: str) -> None:
        """Wait until the scheduler has found no device for the pod."""

        def check(now: Json) -> bool:
            if now["spec"].get("nodeName"):
                raise Hopeless("it has been scheduled")
            return "cannot allocate all claims" in (condition(now, "PodScheduled") or {})["message"]

        await self.case.until(pod, check, "refused by the scheduler")

    async def _delete_slices(self) -> None:
        for driver in (self.name, self.nic):
            everything = url("resourceslices", api=self.api)
            await self.case.client.delete(everything, fieldSelector=f"spec.driver={driver}")


class Fabric:
    """The publishers of the drivers' network pool, each in a pod of its own."""

    def __init__(self, drivers: Drivers) -> None:
        self.pods: list[str] = []
        self._drivers = drivers
        self._case = drivers.case
        self._account = ""

    async def start(self, *flags: str) -> str:
        """Start one more, and return its pod's name without waiting for it."""
        self._account = self._account or await self._case.service_account(_POOL_RULES, "fabric")
        self.pods.append(pod := f"publisher-{len(self.pods)}")
        program = f"{_PROGRAMS}.fabric_pool", self._drivers.name, *flags
        await self._case.create(python_pod(pod, *program, serviceAccountName=self._account))
        return pod

    async def published(self) -> Json:
        devices = await self._drivers.offered(lambda now: now, "the pool", pool="fabric")
        return devices["channel"]

    async def kill(self, pod: str) -> None:
        with contextlib.suppress(KubeletKitError):  # The command dies with its container.
            await self._case.run(pod, "sh", "-c", "kill -USR1 1")
        await self.died(pod)

    async def died(self, pod: str) -> None:
        ended = container_status(await self._case.finished(pod))["state"]["terminated"]
        assert ended["exitCode"] == _KILLED, f"{pod} ended with {ended}"

    async def expire_lease(self) -> None:
        """Spare a dead publisher's successor the wait."""
        await self._case.client.delete(self._case.url("leases", api="coordination.k8s.io/v1"))

    async def work(self) -> list[str]:
        """What all of them have done to the hardware, in order."""
        logs = "".join(await together(*map(self._case.logs, self.pods)))
        return re.findall(r"(?m)^> ((?:dis)?connected .*)$", logs)

    async def is_clear(self) -> None:
        """Wait until no claim is recorded as attached."""
        records = await self._case.watch("configmaps", labelSelector="kubeletkit.dev/attachment-of")
        await records.until(lambda all: not all, "the records of attached claims to go")
