"""A Workload, its PodGroup and their members, as a scenario sees them."""

from typing import Self

from kubeletkit.e2e.harness import Case, eventually, pod
from kubeletkit.e2e.suites.drivers import manifest, served_api, using
from kubeletkit.internal.model import Json, name, uid

API = "scheduling.k8s.io/v1beta1"
_ALPHA_API = "scheduling.k8s.io/v1alpha2"  # Kubernetes 1.36, beside the real kubelet.
GATE = "DRAWorkloadResourceClaims"
GROUP_LABEL = "kubeletkit.dev/pod-group"
ENTRY = {"name": "my-inline-claim", "resourceClaimTemplateName": "template"}


async def switch(case: Case, *, group_claims: bool) -> None:
    await case.node.set_feature_gates({"GenericWorkload": True, GATE: group_claims})


class Group:
    """A PodGroup with one claim entry, which its members repeat.

    It is polled: a watch would break each time the gates are switched.
    """

    def __init__(self, case: Case, created: Json, has_field: bool) -> None:
        self.name = name(created)
        self.reservation = {
            "apiGroup": "scheduling.k8s.io",
            "resource": "podgroups",
            "name": self.name,
            "uid": uid(created),
        }
        self._path = case.url("podgroups", self.name, api=created["apiVersion"])
        self._entries = created["spec"].get("resourceClaims", [])
        self._case = case
        self._has_field = has_field

    @classmethod
    async def create(cls, case: Case) -> Self:
        template = {"schedulingPolicy": {"basic": {}}, "resourceClaims": [ENTRY]}
        workload = {"podGroupTemplates": [{"name": "group", **template}]}
        reference = {"workloadName": "workload", "templateName": "group"}
        await case.apply(manifest("Workload", "workload", workload, API))
        created = await case.apply(
            manifest("PodGroup", "group", {**template, "workloadRef": reference}, API)
        )
        group = cls(case, created, await _has_field(case))
        case.defer(group._clean_up)
        return group

    @classmethod
    async def create_alone(cls, case: Case) -> Self:
        """One with no Workload, in a cluster whose gates are on and stay on."""
        api = API if await case.client.find(f"/apis/{API}") else _ALPHA_API
        spec = {"schedulingPolicy": {"basic": {}}, "resourceClaims": [ENTRY]}
        created = await case.apply(manifest("PodGroup", "group", spec, api))
        return cls(case, created, await _has_field(case))

    def member(self, name: str) -> Json:
        """A pod of this group whose container uses the group's claim."""
        joined: Json = {"labels": {GROUP_LABEL: self.name}}
        if self._has_field:
            joined = {"schedulingGroup": {"podGroupName": self.name}}
        return pod(name, using(ENTRY["name"]), resourceClaims=self._entries, **joined)

    async def claim_statuses(self) -> list[Json]:
        async def look() -> list[Json]:
            return list(
                (await self._case.client.get(self._path))["status"]["resourceClaimStatuses"]
            )

        return await eventually(look, "the group's status to name a claim")

    async def delete(self) -> None:
        async def gone() -> None:
            assert not await self._case.client.find(self._path), "it is still there"

        await self._case.client.delete(self._path)
        await eventually(gone, "the group's removal")

    async def _clean_up(self) -> None:
        """With the gates off, nothing would free the group or its claim."""
        await switch(self._case, group_claims=True)
        await self.delete()
        claims = await self._case.watch("resourceclaims", await served_api(self._case.node))
        await claims.until(
            lambda now: all(
                self.reservation not in claim["status"].get("reservedFor", ())
                for claim in now.values()
            ),
            "the group's reservation to end",
        )


async def _has_field(case: Case) -> bool:
    """Whether the API server keeps `spec.schedulingGroup`."""
    probe = case.placed(pod("probe", schedulingGroup={"podGroupName": "probe"}))
    answer = await case.client.create(case.url("pods"), probe, dryRun="All")
    return "schedulingGroup" in answer["spec"]
