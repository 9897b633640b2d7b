"""What the device plugin suites share."""

from kubeletkit.e2e.harness import Case, Skip, eventually
from kubeletkit.e2e.harness.api import url
from kubeletkit.e2e.suites._pod_resources import Api
from kubeletkit.internal.model import name, namespace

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
    """Both versions of `List` are empty. On somebody else's cluster they may show its pods."""
    if missing := case.node.target.lacks.get("sockets"):
        case.skip_check("the pod resources API", missing)
        return

    api = await Api.open(case)

    async def look() -> None:
        pods = await case.client.list(url("pods"), fieldSelector=f"spec.nodeName={case.node.name}")
        allowed = set() if case.node.target.temporary else {(namespace(p), name(p)) for p in pods}
        for reply in (await api.list(), await api.list_v1alpha1()):
            stale = {(pod.namespace, pod.name) for pod in reply.pod_resources} - allowed
            assert not stale, f"it shows {sorted(stale)}"

    await eventually(look, "List to show no stale pod", within=60)
