"""Extended resources that a DRA driver serves in place of a device plugin.

The pod's spec looks the same either way. Where the scheduler chose DRA, it made one claim for the
whole pod, and wrote into the pod's status which of its requests stands for which resource of which
container.
"""

from kubeletkit.internal.model import Json, requests

CLASS_PREFIX = "deviceclass.resource.kubernetes.io/"
"""With a DeviceClass's name, a resource that nothing but DRA can serve."""


def claim_name(pod: Json) -> str | None:
    """The ResourceClaim that the scheduler made for the pod's extended resources."""
    return _status(pod).get("resourceClaimName")


def claimed(pod: Json, container: Json) -> dict[str, list[str]]:
    """The container's resources that come from that claim, each with its requests there."""
    found: dict[str, list[str]] = {}
    for mapping in _status(pod).get("requestMappings") or ():
        resource = mapping["resourceName"]
        if mapping["containerName"] == container["name"] and requests(container).get(resource):
            found.setdefault(resource, []).append(mapping["requestName"])
    return found


def unclaimed(pod: Json, container: Json) -> Json:
    """The container as the node's own accounts see it: asking for nothing that the claim serves."""
    if not (served := claimed(pod, container)):
        return container
    resources = dict(container["resources"])
    for side in resources.keys() & {"requests", "limits"}:
        resources[side] = {key: n for key, n in resources[side].items() if key not in served}
    return container | {"resources": resources}


def unclaimed_pod(pod: Json) -> Json:
    """The pod with every container `unclaimed`."""
    lists = {
        kind: [unclaimed(pod, container) for container in pod["spec"].get(kind) or ()]
        for kind in ("initContainers", "containers")
    }
    return pod | {"spec": pod["spec"] | lists}


def _status(pod: Json) -> Json:
    return (pod.get("status") or {}).get("extendedResourceClaimStatus") or {}
