"""PodGroups on a local cluster, against its real API server, scheduler and garbage collector.

Pods are bound to a Node that is only an object, so that hundreds cost no containers.
"""

import asyncio
import contextlib
import json
import secrets
import time

import kubernetes
import pytest

from kubeletkit.cluster import ClusterOptions, local_cluster
from kubeletkit.e2e.harness import Watched, eventually, together
from kubeletkit.e2e.harness.api import ApiError, connect, url
from kubeletkit.internal.tasks import Tasks

from .clusters import kubectl

API, DRA = "scheduling.k8s.io/v1beta1", "resource.k8s.io/v1"
ON = {"GenericWorkload": True, "DRAWorkloadResourceClaims": True}
ENTRY = {"name": "gpu", "resourceClaimTemplateName": "template"}
BASIC = {"schedulingPolicy": {"basic": {}}}
PROTECTION = "scheduling.k8s.io/podgroup-protection"


@pytest.fixture(scope="module")
def cluster():
    with asyncio.Runner() as runner:
        stack = contextlib.AsyncExitStack()
        options = ClusterOptions(feature_gates=ON, timeout=300)
        yield runner.run(stack.enter_async_context(local_cluster(options)))
        runner.run(stack.aclose())


class Space:
    """A namespace, and a Node and a DeviceClass of the same name with one device."""

    def __init__(self, client, tasks):
        self.name = f"test-{secrets.token_hex(3)}"
        self.client = client
        self._tasks = tasks

    async def open(self):
        name, create = self.name, self.client.create
        metadata, driver = {"name": name, "labels": {"space": name}}, f"{name}.example.com"
        await create(url("namespaces"), {"metadata": metadata})
        await create(url("nodes"), {"metadata": metadata, "status": {"capacity": {"pods": "999"}}})
        devices = {
            "driver": driver,
            "nodeName": name,
            "pool": {"name": name, "resourceSliceCount": 1},
            "devices": [{"name": "dev-0"}],
        }
        await create(url("resourceslices", api=DRA), {"metadata": metadata, "spec": devices})
        await create(url("deviceclasses", api=DRA), {"metadata": metadata, "spec": {}})
        self.wish = {"devices": {"requests": [{"name": "r", "exactly": {"deviceClassName": name}}]}}
        # Parameters that no JSON round trip leaves as they are.
        opaque = {"driver": driver, "parameters": {"z": "<", "a": 1.0}}
        self.wish["devices"]["config"] = [{"opaque": opaque}]
        await self.create("resourceclaimtemplates", "template", {"spec": self.wish}, DRA)
        await eventually(
            lambda: self.client.get(self.url("serviceaccounts", "default")), "an account"
        )
        self.pods = await self.watch("pods", "v1")
        self.claims = await self.watch("resourceclaims", DRA)
        self.groups = await self.watch("podgroups", API)

    def url(self, resource, name=None, api="v1"):
        return url(resource, self.name, name, api=api)

    async def watch(self, resource, api):
        watched = Watched(self.client, self.url(resource, api=api))
        self._tasks.spawn(watched.run())
        await watched.synced.wait()
        return watched

    async def create(self, resource, name, spec, api):
        body = {"metadata": {"name": name}, "spec": spec}
        return await self.client.create(self.url(resource, api=api), body)

    async def group(self, name="group", entries=(ENTRY,), **spec):
        """Returns the reservation that stands for the new group."""
        made = await self.create(
            "podgroups", name, {**BASIC, "resourceClaims": entries, **spec}, API
        )
        identity = {"name": name, "uid": made["metadata"]["uid"]}
        return {"apiGroup": "scheduling.k8s.io", "resource": "podgroups", **identity}

    async def pod(self, name, group="group", entry=ENTRY, **spec):
        labels = {"kubeletkit.dev/pod-group": group} if group else {}
        spec = {
            "containers": [{"name": "c", "image": "kubeletkit.invalid/none"}],
            "resourceClaims": [entry],
            "nodeSelector": {"space": self.name},
            "terminationGracePeriodSeconds": 0,
            **spec,
        }
        body = {"metadata": {"name": name, "labels": labels}, "spec": spec}
        return await self.client.create(self.url("pods"), body)

    async def bound(self, count, within=120):
        def check(pods):
            bound = sum("nodeName" in pod["spec"] for pod in pods.values())
            assert bound == count, f"{bound} are"
            return True

        await self.pods.until(check, f"{count} pods to be bound", within=within)

    async def reserved(self, *consumers):
        def check(claims):
            assert [reservations(claim) for claim in claims.values()] == [list(consumers)]
            return True

        await self.claims.until(check, f"one claim, reserved for {consumers}")


def reservations(claim):
    return claim["status"].get("reservedFor", [])


def for_pod(pod):
    return {"resource": "pods", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]}


@pytest.fixture
async def space(cluster):
    await cluster.set_feature_gates(ON)
    async with connect(cluster.kubeconfig) as client, Tasks() as tasks:
        space = Space(client, tasks)
        await space.open()
        yield space


async def test_300_members_are_bound_on_one_claim_that_only_ever_holds_the_group(space):
    group, seen = await space.group(), []

    async def record():
        async with space.client.watch(claims, resourceVersion=start, timeoutSeconds=300) as changes:
            async for _, claim in changes:
                seen.append(claim)

    claims = space.url("resourceclaims", api=DRA)
    await space.reserved()
    start = (await space.client.get(claims))["metadata"]["resourceVersion"]
    began = time.monotonic()
    async with Tasks() as tasks:
        tasks.spawn(record())
        for first in range(0, 300, 20):
            await together(*(space.pod(f"member-{n}") for n in range(first, first + 20)))
        await space.bound(300, within=280)
        elapsed = time.monotonic() - began
        (claim,) = await space.client.list(claims)

        async def caught_up():
            assert seen[-1]["metadata"]["resourceVersion"] == claim["metadata"]["resourceVersion"]

        await eventually(caught_up, "the watch to show the claim as it is")
    print(f"300 members bound in {elapsed:.1f} s; the claim was written {len(seen)} times")
    assert reservations(claim) == [group]
    assert {each["metadata"]["uid"] for each in seen} == {claim["metadata"]["uid"]}
    assert all(reservations(each) in ([], [group]) for each in seen)
    told = [{"name": "gpu", "resourceClaimName": claim["metadata"]["name"]}]
    await space.pods.until(
        lambda pods: all(pod["status"]["resourceClaimStatuses"] == told for pod in pods.values()),
        "every member's status to name the claim",
    )


async def test_kubectl_manages_groups(cluster, space):
    def run(*arguments, stdin=None):
        return asyncio.to_thread(kubectl, cluster, "-n", space.name, *arguments, stdin=stdin)

    def manifest(priority):
        head = {"apiVersion": API, "kind": "PodGroup", "metadata": {"name": "g"}}
        return json.dumps({**head, "spec": {**BASIC, "priority": priority}})

    assert "podgroup.scheduling.k8s.io/g created" in await run("apply", "-f-", stdin=manifest(1))
    assert "configured" in await run("apply", "-f-", stdin=manifest(2))
    await run("apply", "--server-side", "--force-conflicts", "-f-", stdin=manifest(3))
    await run("patch", "podgroup", "g", "-p", '{"metadata": {"finalizers": ["example.com/f"]}}')
    shown = await run("get", "podgroups", "-ojson", "--show-managed-fields")
    assert "kubeletkit.dev" not in shown
    (group,) = json.loads(shown)["items"]
    assert (group["apiVersion"], group["spec"]["priority"]) == (API, 3)
    assert group["metadata"]["finalizers"] == [PROTECTION, "example.com/f"]
    assert (await run("get", "podgroups")).split()[:3] == ["NAME", "AGE", "g"]
    assert "system-node-critical" in await run("get", "priorityclasses")
    await run(
        "patch",
        "podgroup",
        "g",
        "--type=json",
        '-p=[{"op":"remove","path":"/metadata/finalizers/1"}]',
    )
    await run("delete", "podgroup", "g")
    assert not await run("get", "podgroups")


async def test_the_manifest_of_a_rewritten_member_can_be_applied_again(cluster, space):
    await space.group()
    metadata = {
        "name": "p",
        "namespace": space.name,
        "labels": {"kubeletkit.dev/pod-group": "group"},
    }
    spec = {
        "containers": [{"name": "c", "image": "kubeletkit.invalid/none"}],
        "resourceClaims": [ENTRY],
        "nodeSelector": {"space": space.name},
    }
    manifest = json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    for flags in ((), (), ("--server-side", "--force-conflicts")):
        await asyncio.to_thread(kubectl, cluster, "apply", *flags, "-f-", stdin=manifest)
    (entry,) = (await space.client.get(space.url("pods", "p")))["spec"]["resourceClaims"]
    await space.claims.until(
        lambda claims: list(claims) == [entry["resourceClaimName"]], "its claim"
    )


async def test_a_namespace_goes_with_its_group_members_and_claim(space):
    group = await space.group()
    await space.pod("member")
    await space.reserved(group)
    await space.client.delete(url("namespaces", name=space.name))

    async def removed():
        assert not await space.client.find(url("namespaces", name=space.name))

    await eventually(removed, "the namespace's removal")


async def test_the_official_client_manages_groups_and_workloads(cluster, space):
    def use(api, namespace):
        template = {"name": "t", **BASIC}
        head = {"apiVersion": API, "metadata": {"name": "x"}}
        workload = {**head, "kind": "Workload", "spec": {"podGroupTemplates": [template]}}
        assert api.create_namespaced_workload(namespace, workload).api_version == API
        # As for any built-in kind, a body need not say what it is.
        model = kubernetes.client.V1beta1PodGroup.from_dict(
            {"metadata": {"name": "x"}, "spec": BASIC}
        )
        api.create_namespaced_pod_group(namespace, model)
        for kind in ("PodGroupInitiallyScheduled", "DisruptionTarget"):
            when = {"lastTransitionTime": "2026-01-01T00:00:00Z"}
            condition = {"type": kind, "status": "True", "reason": "R", "message": "", **when}
            api.patch_namespaced_pod_group_status(
                "x", namespace, {"status": {"conditions": [condition]}}
            )
        group = api.read_namespaced_pod_group("x", namespace)
        assert len(group.status.conditions) == 2
        group.metadata.labels = {"a": "b"}
        api.replace_namespaced_pod_group("x", namespace, group)
        assert len(api.list_pod_group_for_all_namespaces(label_selector="a=b").items) == 1
        watch = kubernetes.watch.Watch().stream(api.list_namespaced_workload, namespace)
        with contextlib.closing(watch):
            assert next(watch)["object"].spec.pod_group_templates[0].name == "t"
            api.delete_namespaced_workload("x", namespace)
            assert next(watch)["type"] == "DELETED"
        with pytest.raises(kubernetes.client.ApiException, match=r"workloads\.scheduling\.k8s\.io"):
            api.read_namespaced_workload("x", namespace)

    with kubernetes.config.new_client_from_config(str(cluster.kubeconfig)) as client:
        await asyncio.to_thread(use, kubernetes.client.SchedulingV1beta1Api(client), space.name)


async def test_rbac_decides_who_may_use_groups(cluster, space):
    def as_user(*arguments):
        return asyncio.to_thread(kubectl, cluster, "-n", space.name, "--as=user", *arguments)

    await space.group()
    with pytest.raises(AssertionError, match="Forbidden"):
        await as_user("get", "podgroups")
    for grant in (
        ("role", "r", "--verb=list", "--resource=podgroups.scheduling.k8s.io"),
        ("rolebinding", "r", "--role=r", "--user=user"),
    ):
        await asyncio.to_thread(kubectl, cluster, "-n", space.name, "create", *grant)
    assert "group" in await eventually(lambda: as_user("get", "podgroups"), "the role to apply")
    with pytest.raises(AssertionError, match="Forbidden"):
        await as_user("delete", "podgroup", "group")


async def test_bad_input_is_refused_with_its_cause(space):
    async def refused(attempt, cause):
        with pytest.raises(ApiError, match=cause):
            await attempt

    await refused(space.group(schedulingPolicy={}), "exactly one of basic and gang")
    await refused(space.group(schedulingPolicy={"gang": {"minCount": 0}}), "minCount")
    await refused(space.group(entries=[{"name": "x"}]), "exactly one of resourceClaimName")
    await refused(space.group(entries=[ENTRY | {"name": "../x"}]), r"resourceClaims\[0\].name")
    await refused(space.group(entries=[ENTRY | {"name": n} for n in "abcde"]), "at most 4")
    await refused(space.pod("early"), 'PodGroup "group" not found: create it before')
    await space.group()
    await space.pod("member")
    patch, group = space.client.patch, space.url("podgroups", "group", API)
    await refused(patch(group, {"spec": {"resourceClaims": None}}), "resourceClaims is immutable")
    await refused(patch(group, {"spec": {"$patch": "replace"}}, "strategic"), "not supported")
    await refused(patch(space.url("pods", "member"), {"metadata": {"labels": None}}), "immutable")


async def test_a_member_protects_its_group_whose_end_frees_a_named_claim(space):
    entry = {"name": "gpu", "resourceClaimName": "named"}
    await space.create("resourceclaims", "named", space.wish, DRA)
    group = await space.group(entries=[entry])
    await space.pod("member", entry=entry)
    await space.reserved(group)
    await space.client.delete(space.url("podgroups", "group", API))
    await space.groups.hold(lambda groups: "group" in groups, "the group stays", seconds=2)
    await space.client.delete(space.url("pods", "member"))
    await space.groups.until(lambda groups: not groups, "the group's removal")
    await space.claims.until(
        lambda all: not all["named"]["status"] and "finalizers" not in all["named"]["metadata"],
        "the claim to be deallocated",
    )


async def test_a_pod_that_names_its_node_is_reserved_for_and_released(cluster, space):
    # Without the claims webhook, the allocation keeps its parameters as they were sent.
    await cluster.set_feature_gates({"GenericWorkload": True})
    entry = {"name": "gpu", "resourceClaimName": "named"}
    await space.create("resourceclaims", "named", space.wish, DRA)
    await space.pod("scheduled", group=None, entry=entry)
    await space.bound(1)
    first = for_pod(space.pods.objects["scheduled"])
    second = for_pod(await space.pod("placed", None, entry, nodeName=space.name))
    await space.reserved(first, second)
    await space.client.delete(space.url("pods", "scheduled"))
    await space.reserved(second)


async def test_a_group_joins_a_claim_that_another_pod_got_first(space):
    entry = {"name": "gpu", "resourceClaimName": "named"}
    await space.create("resourceclaims", "named", space.wish, DRA)
    group = await space.group(entries=[entry])
    first = await space.pod("first", group=None, entry=entry)
    await space.bound(1)
    await space.pod("member", entry=entry)
    await space.reserved(for_pod(first), group)


async def test_a_member_joins_a_claim_that_was_allocated_with_the_gate_off(cluster, space):
    await cluster.set_feature_gates({"GenericWorkload": True})
    entry = {"name": "gpu", "resourceClaimName": "named"}
    await space.create("resourceclaims", "named", space.wish, DRA)
    first = await space.pod("first", group=None, entry=entry)
    await space.bound(1)
    await cluster.set_feature_gates(ON)
    await space.group(entries=[entry])
    member = await space.pod("member", entry=entry)
    await space.bound(2)
    await space.reserved(for_pod(first), for_pod(member))


async def test_a_member_made_with_the_gate_off_is_bound_once_it_is_on(cluster, space):
    group = await space.group()
    await space.reserved()
    await cluster.set_feature_gates({"GenericWorkload": True})
    await space.group("late")
    assert (
        "resourceClaims"
        not in (await space.client.get(space.url("podgroups", "late", API)))["spec"]
    )
    assert (await space.pod("member"))["spec"]["schedulingGates"]
    await cluster.set_feature_gates(ON)
    await space.bound(1)
    await space.reserved(group)


async def test_switched_off_the_layer_blocks_nothing_and_loses_nothing(cluster, space):
    group = await space.group()
    await cluster.set_feature_gates({})
    assert await space.client.find(f"/apis/{API}") is None
    await space.pod("member")
    doomed = url("namespaces", name=f"{space.name}-doomed")
    await space.client.create(url("namespaces"), {"metadata": {"name": f"{space.name}-doomed"}})
    await space.client.delete(doomed)

    async def removed():
        assert not await space.client.find(doomed)

    await eventually(removed, "a namespace's removal")
    await cluster.set_feature_gates(ON)
    kept = await space.client.get(space.url("podgroups", "group", API))
    assert kept["metadata"]["uid"] == group["uid"]
