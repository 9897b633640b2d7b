"""A pod, by how far it has come: pending, rejected, starting, running or at its end."""

import re

from kubeletkit.explain._binding import results
from kubeletkit.explain._findings import Cause, Explanation, Finding, cannot_tell, some
from kubeletkit.explain._pending import explain_pending
from kubeletkit.explain._plugins import RESTART_PLUGIN
from kubeletkit.explain._pod_claims import claim_names, claims_of
from kubeletkit.explain._rejected import explain_rejected, is_rejected
from kubeletkit.explain._resize import explain_resize
from kubeletkit.explain._snapshot import Snapshot, condition, status, when
from kubeletkit.internal.model import Json, extended, is_finished, name, namespace

_UNREGISTERED = re.compile(
    r"driver (\S+) is not registered|plugin name (\S+) not found in the list of registered"
)
_CREATING = ("ContainerCreating", "PodInitializing")


def explain_pod(pod: Json, cluster: Snapshot) -> Explanation:
    state, finding = _judge(pod, cluster)
    return Explanation("pod", namespace(pod), name(pod), state, finding, cluster.unread)


def _judge(pod: Json, cluster: Snapshot) -> tuple[str, Finding]:
    reported = status(pod)
    if is_rejected(pod):
        return "rejected", explain_rejected(pod, cluster)
    if reported.get("phase") == "Succeeded":
        return "finished", Finding(Cause.NONE, "all its containers succeeded")
    disruption = condition(reported, "DisruptionTarget")
    why = disruption.get("message") if disruption.get("status") == "True" else None
    if is_finished(pod):
        why = reported.get("message") or why or some(_troubles(pod), between="; ")
        return "failed", Finding(Cause.OTHER, why)
    if deleted := pod["metadata"].get("deletionTimestamp"):
        why = why or f"it was deleted, with a grace period until {deleted}"
        return "terminating", Finding(Cause.OTHER, why)
    if not pod["spec"].get("nodeName"):
        return "pending", explain_pending(pod, cluster)
    finding = _unprepared(pod, cluster) or _device_trouble(pod) or explain_resize(pod, cluster)
    if not finding or (finding.cause is Cause.NONE and _troubles(pod)):
        finding = _not_ours(pod, cluster)
    return "running" if reported.get("phase") == "Running" else "starting", finding


def _not_ours(pod: Json, cluster: Snapshot) -> Finding:
    node, troubles = pod["spec"]["nodeName"], _troubles(pod)
    if not troubles and status(pod).get("phase") == "Running":
        if (ready := condition(status(pod), "Ready")).get("status") != "False":
            return Finding(Cause.NONE, f"it has its resources on {node}, and no resize is pending")
        troubles = [_with_message("it is not ready", ready)]
    if not troubles and not _statuses(pod):
        fix = "if this lasts, check the node's kubelet, and whether a device plugin there hangs"
        return Finding(Cause.OTHER, f"{node} has not reported on it yet", fix=fix)
    if not troubles:
        warnings = [event for event in cluster.events or () if event.get("type") == "Warning"]
        troubles = [f"{node} is still setting it up"]
        if (last := max(warnings, key=when, default=None)) and last["reason"] != "FailedScheduling":
            troubles.append(_with_message(f"last warning: {last['reason']}", last))
    return Finding(Cause.OTHER, f"nothing points at its resources: {troubles[0]}", troubles[1:4])


def _with_message(text: str, source: Json) -> str:
    return f"{text}: {source['message']}" if source.get("message") else text


def _statuses(pod: Json) -> list[Json]:
    kinds = ("initContainerStatuses", "containerStatuses")
    return [each for kind in kinds for each in status(pod).get(kind) or ()]


def _troubles(pod: Json) -> list[str]:
    lines = []
    for each in _statuses(pod):
        state, called = each.get("state") or {}, f"container {each['name']}"
        if (waiting := state.get("waiting")) and waiting.get("reason") not in _CREATING:
            lines.append(_with_message(f"{called} waits in {waiting.get('reason')}", waiting))
        elif (ended := state.get("terminated")) and ended.get("exitCode"):
            lines.append(f"{called} exited with {ended['exitCode']} ({ended.get('reason')})")
        elif "running" in state and not each.get("ready") and status(pod)["phase"] == "Running":
            lines.append(f"{called} is not ready")
    return lines


def _unprepared(pod: Json, cluster: Snapshot) -> Finding | None:
    """Events outlive their cause, so they count only while no container has got any further."""
    states = [each.get("state") or {} for each in _statuses(pod)]
    if not (claim_names(pod) or extended.claim_name(pod)) or not all(
        state.get("waiting", {}).get("reason") in _CREATING for state in states
    ):
        return None
    if condition(status(pod), "PodReadyToStartContainers").get("status") == "True":
        return None
    node, claims = pod["spec"]["nodeName"], claims_of(pod, cluster)
    if isinstance(claims, Finding) and claims.cause in (Cause.NO_CLAIM, Cause.NO_TEMPLATE):
        return claims
    known = [] if isinstance(claims, Finding) else claims
    if bare := [name(claim) for claim in known if not status(claim).get("allocation")]:
        summary = f"claim {some(bare)} is not allocated, as spec.nodeName bypasses the scheduler"
        fix = f"create the pod with the nodeSelector kubernetes.io/hostname: {node} instead"
        return Finding(Cause.CLAIM_UNUSABLE, summary, fix=fix)
    if cluster.events is None:
        return cannot_tell(
            "a node reports a failed prepare only in events, which could not be read"
        )
    event = cluster.last_event("FailedPrepareDynamicResources")
    if not event or when(cluster.last_event("FailedCreatePodSandBox") or {}) > when(event):
        return None
    said = str(event.get("message")).removeprefix("Failed to prepare dynamic resources: ")
    said = said.removeprefix("prepare dynamic resources: ")
    last = f"last reported at {when(event)}; the node keeps trying"
    if match := _UNREGISTERED.search(said):
        summary = f"the DRA driver {match[1] or match[2]} is not registered on {node}"
        return Finding(Cause.DRIVER_GONE, summary, [last], f"start the driver's pod on {node}")
    drivers = some(result["driver"] for claim in known for result in results(claim))
    fix = f"see the log of {drivers if known else 'the driver'} on {node}"
    return Finding(
        Cause.PREPARE_FAILED, f"{node} could not prepare its claims: {said}", [last], fix
    )


def _device_trouble(pod: Json) -> Finding | None:
    for each in _statuses(pod):
        said = ((each.get("state") or {}).get("waiting") or {}).get("message", "")
        if "endpoint not found in cache for a registered resource" in said:
            summary = (
                f"container {each['name']} needs the plugin for {said.split()[-1]}, which is gone"
            )
            return Finding(Cause.PLUGIN_GONE, summary, fix=RESTART_PLUGIN)
        if "PreStartContainer" in said:
            return Finding(
                Cause.PLUGIN_FAILED, f"container {each['name']}: {said}", fix=RESTART_PLUGIN
            )
    if sick := [
        _with_message(f"{device['resourceID']} ({held['name']})", device)
        for each in _statuses(pod)
        for held in each.get("allocatedResourcesStatus") or ()
        for device in held.get("resources") or ()
        if device.get("health") == "Unhealthy"
    ]:
        fix = "repair the device, or delete the pod so that its successor gets another"
        return Finding(
            Cause.UNHEALTHY, f"it holds the unhealthy {some(sick)}", _troubles(pod)[:3], fix
        )
    return None
