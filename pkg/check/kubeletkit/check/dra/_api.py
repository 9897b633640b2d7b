"""The API objects around the driver: its Node, its slices, and claims that pods hold."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from kubeletkit.check.dra._inputs import Inputs, Sourced, class_names
from kubeletkit.check.dra._pools import Pool
from kubeletkit.check.host import NODE_NAME
from kubeletkit.core import UsageError
from kubeletkit.dra import rules
from kubeletkit.dra.protocol import RESOURCE_API
from kubeletkit.internal.kube import ApiError, Client, Informer, url
from kubeletkit.internal.model import Json, name, uid
from kubeletkit.internal.tasks import Backoff

NAMESPACE = "default"
# The API server needs a moment to serve a kind whose CRD has just been applied.
_NEW_KIND_SECONDS = 10.0


@dataclass(frozen=True)
class Claim:
    """A ResourceClaim, with a pod of the same name that uses it."""

    name: str
    uid: str
    allocation: Json


class Api:
    """`informers` must be run by the owner. They call `on_change` at each change."""

    def __init__(self, client: Client, on_change: Callable[[], None]) -> None:
        self._client = client
        self._slices = Informer(client, _url("resourceslices"), lambda *_: on_change())
        self._claims = Informer(client, _claim_url(), lambda *_: on_change())
        self._pods = Informer(client, url("pods", NAMESPACE), lambda *_: on_change())
        self.informers = self._slices, self._claims, self._pods
        self.node_uid = ""

    async def set_up(self, inputs: Inputs) -> None:
        """Make the Node and the user's objects. Raises UsageError for those that are refused."""
        node = {
            "metadata": {"name": NODE_NAME, "labels": {"kubernetes.io/hostname": NODE_NAME}},
            "status": {
                "capacity": {"cpu": "4", "memory": "8Gi", "pods": "110"},
                "conditions": [{"type": "Ready", "status": "True"}],
            },
        }
        await self._ensure(url("nodes"), node)
        self.node_uid = uid(await self._client.get(url("nodes", name=NODE_NAME)))
        await self._ensure(url("serviceaccounts", NAMESPACE), {"metadata": {"name": "default"}})
        labels = {"resource.kubernetes.io/admin-access": "true"}
        await self._client.patch(
            url("namespaces", name=NAMESPACE), {"metadata": {"labels": labels}}
        )
        first = ("CustomResourceDefinition", "Namespace")
        for manifest in sorted(inputs.objects, key=lambda each: each.body["kind"] not in first):
            with _as_usage_error(manifest):
                await self._apply(manifest.body)
        for claim in inputs.claims:
            with _as_usage_error(claim):
                body = {"metadata": {"name": "trial"}, "spec": claim.body}
                await self._client.create(
                    _claim_url(), body, dryRun="All", fieldValidation="Strict"
                )

    def slices(self) -> list[Json]:
        return sorted(self._slices.objects.values(), key=name)

    def pools(self, driver: str, ignored: set[str]) -> list[Pool]:
        """As the scheduler reads them, but without the slices whose UIDs are `ignored`."""
        by_name: dict[str, dict[int, list[Json]]] = {}
        for found in self.slices():
            if found["spec"]["driver"] == driver and uid(found) not in ignored:
                pool = found["spec"]["pool"]
                generations = by_name.setdefault(pool["name"], {})
                generations.setdefault(pool["generation"], []).append(found)
        return [Pool(key, each[max(each)]) for key, each in sorted(by_name.items())]

    async def delete_slices(self) -> set[str]:
        """Delete the node's slices as a kubelet does, and return their UIDs."""
        gone = await self._client.delete(
            _url("resourceslices"), fieldSelector=f"spec.nodeName={NODE_NAME}"
        )
        return set(map(uid, (gone or {}).get("items") or ()))

    async def request(self, driver: str, spec: Json) -> Json:
        """Create a claim and a pod for the scheduler, with any DeviceClass that is missing."""
        selectors = [{"cel": {"expression": f'device.driver == "{driver}"'}}]
        for missing in class_names(spec):
            body = {"metadata": {"name": missing}, "spec": {"selectors": selectors}}
            await self._ensure(_url("deviceclasses"), body)
        return (await self._create(spec, node=None))[0]

    def allocation(self, claim: Json) -> Json | None:
        return rules.allocation(self._claims.objects.get(uid(claim), {}))

    def refusal(self, claim: Json) -> str | None:
        """The scheduler's last reason not to allocate `claim`."""
        for pod in (pod for pod in self._pods.objects.values() if name(pod) == name(claim)):
            for condition in pod["status"].get("conditions", ()):
                if condition["type"] == "PodScheduled" and condition["status"] == "False":
                    return str(condition.get("message", ""))
        return None

    async def create_allocated(
        self, spec: Json, allocation: Json, statuses: Sequence[Json] = ()
    ) -> Claim:
        """A new claim with an allocation that the scheduler has made before.

        Asking again for each claim would cost a second of the scheduler's back-off every time.
        """
        claim, pod = await self._create(spec, node=NODE_NAME)
        consumer = {"resource": "pods", "name": name(pod), "uid": uid(pod)}
        status = {"allocation": allocation, "reservedFor": [consumer], "devices": list(statuses)}
        await self._client.patch(_claim_url(name(claim), "status"), {"status": status})
        return Claim(name(claim), uid(claim), allocation)

    async def statuses(self, claim: Claim) -> list[Json]:
        """Its `status.devices`, fresh from the API server."""
        return (await self._client.get(_claim_url(claim.name)))["status"].get("devices") or []

    async def try_statuses(self, claim: Claim, statuses: list[Json]) -> None:
        """Raises ApiError if the API server would refuse this `status.devices`."""
        body = {"status": {"devices": statuses}}
        await self._client.patch(_claim_url(claim.name, "status"), body, dryRun="All")

    async def release(self, names: Iterable[str]) -> None:
        """Delete claims and their pods. One that the scheduler allocated goes a moment later."""
        for each in names:
            await self._client.delete(url("pods", NAMESPACE, each), {"gracePeriodSeconds": 0})
            await self._client.delete(_claim_url(each))

    def has_claim(self, claim: str) -> bool:
        return any(name(found) == claim for found in self._claims.objects.values())

    async def _create(self, spec: Json, node: str | None) -> tuple[Json, Json]:
        body = {"metadata": {"generateName": "check-"}, "spec": spec}
        claim = await self._client.create(_claim_url(), body)
        main = {
            "name": "main",
            "image": "none.invalid",
            "imagePullPolicy": "Never",
            "resources": {"claims": [{"name": "c"}]},
        }
        pod = {
            "metadata": {"name": name(claim)},
            "spec": {
                "nodeName": node,
                "containers": [main],
                "resourceClaims": [{"name": "c", "resourceClaimName": name(claim)}],
            },
        }
        return claim, await self._client.create(url("pods", NAMESPACE), pod)

    async def _ensure(self, path: str, body: Json) -> None:
        try:
            await self._client.create(path, body)
        except ApiError as error:
            if error.status != 409:
                raise

    async def _apply(self, manifest: Json) -> None:
        api = str(manifest["apiVersion"])
        resource = await self._discover(api, manifest["kind"])
        namespace = manifest["metadata"].get("namespace") or NAMESPACE
        path = url(
            resource["name"], namespace if resource["namespaced"] else None, name(manifest), api=api
        )
        await self._client.patch(path, manifest, "apply", fieldManager="kubeletkit", force="true")

    async def _discover(self, api: str, kind: str) -> Json:
        backoff = Backoff(most=0.5)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_NEW_KIND_SECONDS):
                while True:
                    group: dict[str, list[Json]] = await self._client.find(url("", api=api)) or {}
                    for resource in group.get("resources", ()):
                        if resource["kind"] == kind and "/" not in resource["name"]:
                            return resource
                    await backoff.sleep()
        raise ApiError(404, f"there is no kind {kind} in {api}; --apply its CRD too")


@contextlib.contextmanager
def _as_usage_error(given: Sourced) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status == 0:
            raise
        raise UsageError(f"{given.source}: {error}") from None


def _url(resource: str) -> str:
    return url(resource, api=RESOURCE_API)


def _claim_url(claim: str | None = None, subresource: str | None = None) -> str:
    return url("resourceclaims", NAMESPACE, claim, subresource, api=RESOURCE_API)
