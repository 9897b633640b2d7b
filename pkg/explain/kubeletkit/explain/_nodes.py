"""Which nodes a pod may use, and which devices each of them reaches."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from kubeletkit.explain._requests import taint_text, tolerated
from kubeletkit.explain._snapshot import status
from kubeletkit.internal.model import Json, name
from kubeletkit.internal.model.devices import Device, DeviceIndex, selects

WIDEN = "change the pod's nodeSelector, affinity or tolerations, or the node"

_CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}


def exclusion(pod: Json, node: Json, claims: Iterable[Json] = ()) -> str | None:
    """Why the pod cannot go to the node, by labels, taints and allocated claims alone."""
    spec, labels = pod["spec"], node["metadata"].get("labels") or {}
    for key, value in (spec.get("nodeSelector") or {}).items():
        if labels.get(key) != value:
            return f"lacks the label {key}={value} of the pod's nodeSelector"
    affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution")
    if required and not selects(required, node):
        return "does not match the pod's node affinity"
    own = node.get("spec") or {}
    if own.get("unschedulable") and not tolerated(_CORDON, spec.get("tolerations")):
        return "is cordoned"
    for taint in own.get("taints") or ():
        if not tolerated(taint, spec.get("tolerations")):
            return f"has the taint {taint_text(taint)}"
    for claim in claims:
        selector = (status(claim).get("allocation") or {}).get("nodeSelector")
        if selector and not selects(selector, node):
            return f"is not where claim {name(claim)} is already allocated"
    return None


def group_devices(index: DeviceIndex) -> dict[str, list[Device]]:
    """Devices that the same nodes reach, under a node's name or else a selector's JSON."""
    groups = defaultdict(list)
    for pool in index.pools.values():
        for device in pool.devices:
            groups[device.node or json.dumps(device.placement.get("nodeSelector"))].append(device)
    return dict(groups)


def reach(nodes: Sequence[Json], groups: Mapping[str, Sequence[Device]]) -> dict[str, list[str]]:
    """The groups that each node reaches."""
    reached = {name(node): [name(node)] * (name(node) in groups) for node in nodes}
    labelled = defaultdict(list)
    for node in nodes:
        for label in (node["metadata"].get("labels") or {}).items():
            labelled[label].append(node)
    for key, (device, *_) in groups.items():
        if device.node:
            continue
        # With a selector for each rack or node, trying each on every node would be quadratic.
        terms = (device.placement.get("nodeSelector") or {}).get("nodeSelectorTerms") or [{}]
        first = (terms[0].get("matchExpressions") or [{}])[0]
        likely = nodes
        if len(terms) == 1 and first.get("operator") == "In":
            likely = [
                node for value in set(first["values"]) for node in labelled[first["key"], value]
            ]
        for node in filter(device.reaches, likely):
            reached[name(node)].append(key)
    return reached
