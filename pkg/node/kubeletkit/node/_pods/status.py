"""A pod's status, in the kubelet's words, and the patch that publishes it. No I/O."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kubeletkit.core import Rejection
from kubeletkit.internal.kube import timestamp
from kubeletkit.internal.model import (
    Json,
    app_containers,
    ephemeral_containers,
    init_containers,
    is_sidecar,
)
from kubeletkit.node._pods import lifecycle
from kubeletkit.node._pods.lifecycle import History, Stage
from kubeletkit.runtime import Container

# The node deletes these when they stop applying. Conditions that others wrote are left alone.
_TRANSIENT_CONDITIONS = ("PodResizePending", "PodResizeInProgress")


@dataclass(frozen=True)
class Waiting:
    """Why a container that is due has not started."""

    reason: str
    message: str


@dataclass(frozen=True)
class Progress:
    """What the node knows of a pod beyond its containers' history."""

    host_ip: str
    start_time: str
    pod_ip: str | None = None
    prepared: bool = False
    ended: bool = False
    """Nothing runs or will, and the pod's resources are free for others."""
    rejection: Rejection | None = None
    failure: Rejection | None = None
    """Why the node ended a pod that it had admitted."""
    waiting: Mapping[str, Waiting] = field(default_factory=dict)
    conditions: Sequence[Json] = ()
    resources: Callable[[Json, bool], Json] = lambda _container, _running: {}
    """Further fields of a container's status, given the container and whether it runs."""


def pod_status(pod: Json, history: History, progress: Progress) -> Json:
    """The fields of the status that the node owns."""
    status: Json = {
        "observedGeneration": pod["metadata"].get("generation"),
        "startTime": progress.start_time,
        "phase": _phase(pod, history, progress),
    }
    if rejection := progress.rejection:
        status |= {"reason": rejection.reason, "message": f"Pod was rejected: {rejection.message}"}
        if not any(history.runs.values()):
            return status
    if progress.failure and progress.ended:
        status |= {"reason": progress.failure.reason, "message": progress.failure.message}
    status |= {"hostIP": progress.host_ip, "hostIPs": [{"ip": progress.host_ip}]}
    if ip := progress.host_ip if pod["spec"].get("hostNetwork") else progress.pod_ip:
        status |= {"podIP": ip, "podIPs": [{"ip": ip}]}
    for key, containers in (
        ("initContainerStatuses", init_containers(pod)),
        ("containerStatuses", app_containers(pod)),
        ("ephemeralContainerStatuses", ephemeral_containers(pod)),
    ):
        if containers:
            status[key] = [_container_status(pod, c, history, progress) for c in containers]
    status["conditions"] = [
        *progress.conditions,
        *_conditions(pod, history, progress, status["phase"]),
    ]
    return status


def status_patch(published: Json, status: Json, now: str) -> Json:
    """The strategic merge patch from `published` to `status`; empty if they agree."""
    patch = {
        key: value
        for key, value in status.items()
        if key != "conditions" and published.get(key) != value
    }
    if "podIPs" in patch and published.get("podIPs"):  # Else the new address joins the old.
        patch["podIPs"] = [*patch["podIPs"], {"$patch": "replace"}]
    before = {condition["type"]: condition for condition in published.get("conditions") or ()}
    changes = []
    for condition in status.get("conditions", ()):
        old = before.pop(condition["type"], {})
        since = old.get("lastTransitionTime") if old.get("status") == condition["status"] else None
        # Conditions merge field by field, so a reason that has lapsed needs a null.
        new = {"reason": None, "message": None, **condition, "lastTransitionTime": since or now}
        if any(old.get(key) != value for key, value in new.items()):
            changes.append(new)
    changes += [
        {"type": kind, "$patch": "delete"} for kind in _TRANSIENT_CONDITIONS if kind in before
    ]
    return patch | ({"conditions": changes} if changes else {})


def published_stage(pod: Json, run: Container) -> Stage:
    """The stage in which the pod's status shows `run`."""
    status = pod.get("status") or {}
    for each in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        if each.get("containerID") == _container_id(run) and each.get("started"):
            return Stage.READY if each.get("ready") else Stage.UNREADY
    return Stage.POST_START


def _phase(pod: Json, history: History, progress: Progress) -> str:
    if progress.rejection:
        return "Failed" if progress.ended else "Running" if history.running else "Pending"
    if progress.ended:
        return "Failed" if progress.failure else lifecycle.final_phase(pod, history)
    begun = all(
        (run := history.last(c)) and (run.attempt or history.stage(c) is not Stage.POST_START)
        for c in app_containers(pod)
    )
    return "Running" if begun else "Pending"


def _container_status(pod: Json, container: Json, history: History, progress: Progress) -> Json:
    states = [_state(run) for run in history.runs.get(container["name"], ())]
    run = history.last(container)
    if history.stage(container) is Stage.POST_START:
        del states[-1]  # A container counts as running only once its hook has returned.
    running = history.has_reached(container, Stage.STARTING)
    waiting = None if running or progress.ended else progress.waiting.get(container["name"])
    if waiting:
        states.append({"waiting": {"reason": waiting.reason, "message": waiting.message}})
    elif run is None or history.stage(container) is Stage.POST_START:
        states.append(_never_started(pod, history, progress))
    elif run.id in history.replaced and not (running or progress.ended):
        # The API server lets no container leave a state that its restart policy calls final.
        states.append({"waiting": {"reason": "ContainerCreating"}})
    one_shot = container in init_containers(pod) and not is_sidecar(container)
    ephemeral = container in ephemeral_containers(pod)
    ready = history.has_reached(container, Stage.READY) and not ephemeral
    status = {
        "name": container["name"],
        "image": run.image if run else container["image"],
        "imageID": run.image_id if run else "",
        "state": states[-1],
        "lastState": states[-2] if len(states) > 1 else {},
        "ready": bool(run and run.exit_code == 0) if one_shot else ready,
        "restartCount": run.attempt if run else 0,
    }
    identity = {"containerID": _container_id(run)} if run else {}
    if ephemeral:
        return status | identity
    status["started"] = history.has_reached(container, Stage.UNREADY)
    return status | identity | progress.resources(container, container["name"] in history.running)


def _state(run: Container) -> Json:
    started = timestamp(run.started_at)
    if run.exit_code is None:
        return {"running": {"startedAt": started}}
    ended = {
        "containerID": _container_id(run),
        "exitCode": run.exit_code,
        "reason": run.reason,
        "startedAt": started,
        "finishedAt": timestamp(run.finished_at),
    }
    return {"terminated": ended | ({"message": run.message} if run.message else {})}


def _never_started(pod: Json, history: History, progress: Progress) -> Json:
    if progress.ended and not lifecycle.incomplete_init(pod, history):
        return {
            "terminated": {
                "exitCode": 137,
                "reason": "ContainerStatusUnknown",
                "message": "The container could not be located when the pod was terminated",
            }
        }
    return {
        "waiting": {"reason": "PodInitializing" if init_containers(pod) else "ContainerCreating"}
    }


def _container_id(run: Container) -> str:
    return f"crun://{run.id}"


def _conditions(pod: Json, history: History, progress: Progress, phase: str) -> list[Json]:
    def condition(kind: str, holds: bool, reason: str = "", message: str = "") -> Json:
        fields = {
            "type": kind,
            "status": str(holds),
            "observedGeneration": pod["metadata"].get("generation"),
            "reason": reason,
            "message": message,
        }
        return {key: value for key, value in fields.items() if value}

    def unless(names: Sequence[str], reason: str, state: str) -> tuple[bool, str, str]:
        if names:
            return False, reason, f"containers with {state} status: [{' '.join(names)}]"
        return True, "", ""

    lasting = [*filter(is_sidecar, init_containers(pod)), *app_containers(pod)]
    unready = [c["name"] for c in lasting if not history.has_reached(c, Stage.READY)]
    ready = unless(unready, "ContainersNotReady", "unready")
    initialized = unless(
        lifecycle.incomplete_init(pod, history), "ContainersNotInitialized", "incomplete"
    )
    if phase == "Succeeded":
        ready, initialized = (False, "PodCompleted", ""), (True, "PodCompleted", "")
    elif phase == "Failed":
        ready = (False, "PodFailed", "")
    gates = ", ".join(_closed_gates(pod))
    gated = (False, "ReadinessGatesNotReady", gates) if ready[0] and gates else ready
    # What runs has a sandbox, even before a restarted node has taken it over.
    has_sandbox = progress.prepared or bool(history.running)
    return [
        condition("PodReadyToStartContainers", has_sandbox and not progress.ended),
        condition("Initialized", *initialized),
        condition("Ready", *gated),
        condition("ContainersReady", *ready),
        condition("PodScheduled", True),
    ]


def _closed_gates(pod: Json) -> Iterator[str]:
    known = {c["type"]: c["status"] for c in (pod.get("status") or {}).get("conditions") or ()}
    for kind in (gate["conditionType"] for gate in pod["spec"].get("readinessGates") or ()):
        if kind not in known:
            yield f'corresponding condition of pod readiness gate "{kind}" does not exist.'
        elif known[kind] != "True":
            yield f'the status of pod readiness gate "{kind}" is not "True", but {known[kind]}'
