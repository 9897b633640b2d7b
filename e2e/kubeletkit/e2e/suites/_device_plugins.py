"""What the device plugin suites share."""

from kubeletkit.e2e.harness import Case, Skip, eventually
from kubeletkit.internal.kube import url
from kubeletkit.internal.model import name, namespace
from kubeletkit.podresources import AsyncClient

SAMPLE = "kubeletkit.e2e.programs.sample_plugin"


def borrow(case: Case, resource: str) -> None:
    """Use a resource name for this case, and take it off the node afterwards.

    Only a restart makes a kubelet drop a departed plugin's capacity in under five minutes.
    """
    if case.node.allocatable(resource):
        raise Skip(f"another plugin already offers {resource} on this node")

    async def give_back() -> None:
        await case.node.restart()
        await case.node.offers(resource, 0)

    case.defer(give_back)


async def no_stale_pods_are_listed(case: Case) -> None:
    """Both versions of `List` show no pod but those the node really has: on an idle node, none."""
    if missing := case.node.target.lacks.get("sockets"):
        case.skip_check("the pod resources API", missing)
        return

    async def look() -> None:
        pods = await case.client.list(url("pods"), fieldSelector=f"spec.nodeName={case.node.name}")
        known = {(namespace(pod), name(pod)) for pod in pods}
        async with AsyncClient(case.node.paths) as kubelet:
            listed = [*await kubelet.list(api="v1"), *await kubelet.list(api="v1alpha1")]
        assert {(pod.namespace, pod.name) for pod in listed} <= known

    await eventually(look, "List to show no stale pod", within=60)
