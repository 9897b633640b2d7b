"""The sample DRA driver as a scenario sees it: its pods, its slices, and claims on its devices."""

import re
from collections.abc import Sequence
from typing import Any, Self

from kubeletkit.e2e.harness import Case, container, needs, pod, python_pod
from kubeletkit.e2e.harness.api import url
from kubeletkit.e2e.harness.node import Node
from kubeletkit.e2e.harness.waiting import Objects, Watched
from kubeletkit.internal.model import Json

API = "resource.k8s.io/v1"
_BETA_API = "resource.k8s.io/v1beta2"  # The same fields, in Kubernetes 1.33.

_RULES = [
    {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]},
    {"apiGroups": ["resource.k8s.io"], "resources": ["resourceclaims"], "verbs": ["get"]},
    {
        "apiGroups": ["resource.k8s.io"],
        "resources": ["resourceslices"],
        "verbs": ["list", "watch", "create", "update", "delete"],
    },
]


async def served_api(node: Node) -> str:
    server, _ = await node.features()
    return API if "DRAv1" in server else _BETA_API


async def _is_served(node: Node) -> str | None:
    return await needs.api(await served_api(node))(node)


NEEDS = [_is_served, needs.feature("DynamicResourceAllocation")]


class SampleDriver:
    """A driver that only this case uses, with a DeviceClass of the same name.

    Its devices are `dev-0`, `dev-1` and so on. `claims` and `slices` are under a watch.
    """

    def __init__(
        self, case: Case, name: str, count: int, api: str, claims: Watched, slices: Watched
    ) -> None:
        self.case = case
        self.name = name
        self.count = count
        self.api = api
        self.claims = claims
        self.slices = slices
        self._account = ""

    @classmethod
    async def declare(cls, case: Case, count: int = 1, class_config: Json | None = None) -> Self:
        """Create the DeviceClass, and start no instance."""
        name = f"{case.namespace}.example.com"
        selector = f"spec.driver={name}"
        api = await served_api(case.node)
        slices = await case.watch("resourceslices", api, namespaced=False, fieldSelector=selector)
        driver = cls(case, name, count, api, await case.watch("resourceclaims", api), slices)
        spec = {
            "selectors": [{"cel": {"expression": f'device.driver == "{name}"'}}],
            "config": [driver.opaque(class_config)] if class_config else [],
        }
        await case.apply(manifest("DeviceClass", name, spec, api))
        # The kubelet would do it too, but only half a minute later.
        everything = url("resourceslices", api=api)
        case.defer(lambda: case.client.delete(everything, fieldSelector=selector))
        return driver

    @classmethod
    async def deploy(cls, case: Case, count: int = 1, class_config: Json | None = None) -> Self:
        """Create the DeviceClass and the pod `driver`, and wait until the devices are published."""
        driver = await cls.declare(case, count, class_config)
        await driver.start()
        await driver.published()
        return driver

    async def start(self, instance: str = "driver") -> None:
        """Start an instance, in a pod of that name, and wait until the kubelet has accepted it."""
        self._account = self._account or await self.case.service_account(_RULES)
        await self.case.start(
            python_pod(
                instance,
                "kubeletkit.e2e.programs.sample_driver",
                self.name,
                str(self.count),
                restart="Always",
                serviceAccountName=self._account,
            )
        )
        await self.registered(instance)

    async def registered(self, instance: str = "driver", times: int = 1) -> None:
        """Wait until a kubelet has accepted the instance for that many times."""
        await self.case.logged(instance, "is registered with the kubelet", times=times)

    async def published(
        self, count: int | None = None, *, unlike: Objects | None = None
    ) -> Objects:
        """The slices, once they offer `count` devices, or all, and none is among `unlike`."""
        wanted = self.count if count is None else count
        old = {found["metadata"]["uid"] for found in (unlike or {}).values()}

        def check(slices: Objects) -> Objects:
            devices = (d for found in slices.values() for d in found["spec"].get("devices") or ())
            offered = sum(map(_is_offered, devices))
            assert offered == wanted, f"there are {offered}"
            assert old.isdisjoint(s["metadata"]["uid"] for s in slices.values()), "they are the old"
            return dict(slices)

        return await self.slices.until(check, f"slices with {wanted} devices")

    async def calls(self, instance: str = "driver") -> list[tuple[str, str]]:
        """What the hooks of an instance have done, such as `("prepared", claim name)`."""
        return re.findall(r" (prepared|unprepared) \S+/(\S+)", await self.case.logs(instance))

    def opaque(self, parameters: Json, *requests: str) -> Json:
        """An entry of a claim's `config`, for these requests or else for all."""
        scope = {"requests": list(requests)} if requests else {}
        return {"opaque": {"driver": self.name, "parameters": parameters}, **scope}

    def claim(self, name: str, *config: Json, requests: Sequence[str] = ("device",)) -> Json:
        """A ResourceClaim for one device a request, to pass to `case.apply`."""
        wanted = [{"name": each, "exactly": {"deviceClassName": self.name}} for each in requests]
        spec = {"devices": {"requests": wanted, "config": config}}
        return manifest("ResourceClaim", name, spec, self.api)

    def template(self, name: str, *config: Json) -> Json:
        """A ResourceClaimTemplate for one device."""
        spec = {"spec": self.claim(name, *config)["spec"]}
        return manifest("ResourceClaimTemplate", name, spec, self.api)


def _is_offered(device: Json) -> bool:
    """Where the API server keeps taints, an unhealthy device has one and stays in its slice."""
    return all(taint["effect"] == "None" for taint in device.get("taints") or ())


def using(*uses: str, name: str = "main") -> Json:
    """A container that uses these entries of its pod, each `entry` or `entry/request`."""
    claims = [dict(zip(("name", "request"), use.split("/"), strict=False)) for use in uses]
    return container(name) | {"resources": {"claims": claims}}


def pod_with(
    name: str, *, claim: str = "", template: str = "", entry: str = "device", **options: Any
) -> Json:
    """A pod whose one container uses a claim, named directly or made from a template."""
    source = {"resourceClaimName": claim} if claim else {"resourceClaimTemplateName": template}
    return pod(name, using(entry), resourceClaims=[{"name": entry, **source}], **options)


def manifest(kind: str, name: str, spec: Json, api: str = API) -> Json:
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name}, "spec": spec}
