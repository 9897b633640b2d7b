"""AP: the kubelet's `/allocatedPods` shows what it admitted, not what was asked for."""

import json

from kubeletkit.e2e.harness import Case, condition, container, needs, pod, scenario
from kubeletkit.internal.model import Json, name, namespace, uid

ENDPOINT = needs.gate("KubeletAllocatedPodsEndpoint")


def _check(allocated: Json, original: Json) -> None:
    assert (namespace(allocated), name(allocated)) == (namespace(original), name(original))
    assert not allocated.get("status")
    assert allocated["spec"] == original["spec"]


@scenario("AP-1", "the list holds a pod while it exists", needs=[ENDPOINT], security="baseline")
async def test_list(case: Case) -> None:
    async def listed() -> dict[str, Json]:
        reply = json.loads(await case.node.proxy("/allocatedPods"))
        assert reply["kind"] == "PodList"
        return {uid(item): item for item in reply.get("items") or ()}

    with case.step("a running pod is listed"):
        started = await case.start(pod("listed"))
        _check((await listed())[uid(started)], started)

    with case.step("a deleted pod is not"):
        await case.delete(started)
        assert uid(started) not in await listed()


@scenario(
    "AP-2", "a deferred resize does not show", needs=[needs.resize, ENDPOINT], security="baseline"
)
async def test_deferred_resize(case: Case) -> None:
    async def allocated() -> Json:
        reply: Json = json.loads(await case.node.proxy(f"/allocatedPods/{case.namespace}/grower"))
        return reply

    with case.step("a running pod is served"):
        # On an otherwise empty node, all of its CPU would fit.
        await case.start(pod("neighbour", container(cpu="10m/-")))
        started = await case.start(pod("grower", container(cpu="100m", memory="100Mi")))
        _check(await allocated(), started)

    with case.step("ask for all of the node's CPU"):
        size = container(cpu=str(case.node.allocatable("cpu")), memory="100Mi")["resources"]
        await case.client.update(
            case.url("pods", "grower", "resize"),
            lambda now: now["spec"]["containers"][0].update(resources=size),
        )
        await case.until(
            started,
            lambda now: (condition(now, "PodResizePending") or {})["reason"] == "Deferred",
            "deferred",
        )

    with case.step("the allocation is as before"):
        _check(await allocated(), started)
