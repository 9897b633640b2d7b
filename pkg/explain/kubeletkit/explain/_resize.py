"""A resize that the node has not carried out, and the pods in its way."""

import re

from kubeletkit.core import Quantity
from kubeletkit.explain._findings import Cause, Finding, some
from kubeletkit.explain._snapshot import Snapshot, full_name, status
from kubeletkit.internal import model
from kubeletkit.internal.model import Json, is_finished, quantities, uid
from kubeletkit.resize import Outcome, verdict

SHORTAGE = re.compile(r"(\S+), requested: (\d+)(?:, used: (\d+))?, capacity: (\d+)")
_TAKE_BACK = "or resize it back"


def explain_resize(pod: Json, cluster: Snapshot) -> Finding | None:
    if status(pod).get("phase") != "Running":
        return None
    judged = verdict(pod, pod["metadata"].get("generation", 0))
    node, said = pod["spec"]["nodeName"], judged.message
    if judged.outcome is Outcome.WAITING:
        return Finding(Cause.NONE, f"a change to it is under way: {said}")
    if judged.outcome is Outcome.ERROR:
        fix = f"the node keeps trying; lower what the container uses, {_TAKE_BACK}"
        return Finding(Cause.RESIZE_ERROR, f"{node} could not apply its resize: {said}", fix=fix)
    if judged.outcome not in (Outcome.DEFERRED, Outcome.INFEASIBLE):
        return None
    deferred = judged.outcome is Outcome.DEFERRED
    cause = Cause.RESIZE_DEFERRED if deferred else Cause.RESIZE_INFEASIBLE
    if not (match := SHORTAGE.search(said)):
        fix = f"replace the pod with one of the new size, {_TAKE_BACK}"
        return Finding(cause, f"its resize is {judged.outcome}: {said}", fix=fix)
    resource = match[1]
    needed, used, size = (int(number or 0) for number in match.groups()[1:])
    asked, whole = f"{amount(resource, needed)} {resource}", amount(resource, size)
    if not deferred:
        summary = f"its resize to {asked} is infeasible: {node} has {whole} in all"
        return Finding(
            cause, summary, fix=f"ask for less, replace the pod on a larger node, {_TAKE_BACK}"
        )
    users, lines = largest_users(pod, resource, cluster), []
    if cluster.pods is not None:
        lines = [f"in its way: {some((f'{p} ({amount(resource, n)})' for p, n in users), 5)}"]
        if (now := sum(n for _, n in users)) != used:
            lines.append(
                f"the state has changed since the node judged it beside {amount(resource, used)}"
            )
            used = now
    room = amount(resource, max(size - used, 0))
    summary = f"its resize to {asked} is deferred: other pods leave {room} of {whole} on {node}"
    if (lack := needed + used - size) <= 0:
        return Finding(
            Cause.CHANGED, f"{summary}, which is enough", lines, "wait: the node tries again"
        )
    fix = f"free {amount(resource, lack)} {resource} on {node}, or ask for at most {room}"
    if len(model.all_containers(pod)) > 1 or pod["spec"].get("overhead"):
        fix += " for the pod as a whole"
    return Finding(cause, summary, lines, fix)


def amount(resource: str, number: int) -> str:
    """One of the node's figures, which for CPU are in millicores."""
    if resource == "cpu":
        return str(Quantity.from_milli(number))
    return str(number if resource == "pods" or "/" in resource else Quantity.from_bytes(number))


def largest_users(pod: Json, resource: str, cluster: Snapshot) -> list[tuple[str, int]]:
    """The node's other pods, with what it has allocated to each, in the node's units."""
    users = []
    for other in cluster.pods or ():
        same_node = other["spec"].get("nodeName") == pod["spec"]["nodeName"]
        if same_node and uid(other) != uid(pod) and not is_finished(other):
            size = _allocated(other).get(resource, Quantity())
            users.append((full_name(other), size.milli if resource == "cpu" else size.value))
    return sorted((user for user in users if user[1]), key=lambda user: -user[1])


def _allocated(pod: Json) -> model.Resources:
    """While a pod's own resize is pending, its spec is not what it holds."""
    kinds = ("initContainerStatuses", "containerStatuses")
    held = {c["name"]: c.get("allocatedResources") for k in kinds for c in status(pod).get(k) or ()}
    sizes = model.aggregate(pod, lambda c: model.requests(c) | quantities(held.get(c["name"])))
    overhead = quantities(pod["spec"].get("overhead"))
    return model.total([sizes | model.pod_level(pod, "requests"), overhead])
