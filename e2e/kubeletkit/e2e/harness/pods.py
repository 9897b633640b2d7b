"""Pure builders and readers of pod JSON. `Case.create` fills in the image and the node."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from kubernetes.utils import parse_quantity

from kubeletkit.internal.model import Json

PLUGIN_LABEL = "e2e.kubeletkit.invalid/plugin"

# A process 1 gets only the signals it handles, so a bare `sleep` would sit out the grace period.
SLEEP = "trap 'exit 0' TERM; sleep 86400 & wait"

_KUBELET_FOLDERS = {
    "device-plugins": "/var/lib/kubelet/device-plugins",
    "plugins-registry": "/var/lib/kubelet/plugins_registry",
    "plugins": "/var/lib/kubelet/plugins",
    "cdi": "/var/run/cdi",
}
_DOWNWARD = {
    "NODE_NAME": "spec.nodeName",
    "POD_NAME": "metadata.name",
    "POD_NAMESPACE": "metadata.namespace",
    "POD_UID": "metadata.uid",
}


def container(
    name: str = "main",
    script: str = "",
    *,
    stay: bool = True,
    cpu: str = "",
    memory: str = "",
    resources: Mapping[str, str | int] | None = None,
    env: Mapping[str, str] | None = None,
    **fields: Any,
) -> Json:
    """A container that runs the shell `script` and, if that succeeds and `stay` is set, sleeps.

    An amount is `"20m"` (request and limit), `"20m/30m"`, `"20m/-"` or `"-/30m"`. `fields` go into
    the container as they are, so `command=[...]` replaces the shell.
    """
    lines = ["set -e", script, SLEEP if stay else ""]
    # The kubelet would expand `$(NAME)` and halve `$$`.
    text = re.sub(r"\$(?=[$(])", "$$", "\n".join(filter(None, lines)))
    built: Json = {"name": name, "command": ["sh", "-c", text]}
    if wanted := _requirements({"cpu": cpu, "memory": memory, **(resources or {})}):
        built["resources"] = wanted
    if env:
        built["env"] = [{"name": key, "value": value} for key, value in env.items()]
    return built | fields


def sidecar(name: str, script: str = "", **options: Any) -> Json:
    """A `container` for a pod's `init` list that keeps running."""
    return container(name, script, restartPolicy="Always", **options)


def _requirements(given: Mapping[str, str | int]) -> Json:
    requirements: Json = {}
    for resource, amount in given.items():
        request, slash, limit = str(amount).partition("/")
        for side, value in (("requests", request), ("limits", limit if slash else request)):
            if value not in ("", "-"):
                requirements.setdefault(side, {})[resource] = value
    return requirements


def pod(
    name: str,
    *containers: Json,
    init: Sequence[Json] = (),
    restart: str = "Always",
    grace: int = 5,
    labels: Mapping[str, str] | None = None,
    **spec: Any,
) -> Json:
    """A pod of these containers, or of one that sleeps. `spec` goes into the spec as it is."""
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": dict(labels or {})},
        "spec": {
            "containers": list(containers) or [container()],
            **({"initContainers": list(init)} if init else {}),
            "restartPolicy": restart,
            "terminationGracePeriodSeconds": grace,
            "automountServiceAccountToken": "serviceAccountName" in spec,
            "enableServiceLinks": False,
            **spec,
        },
    }


def python_pod(
    name: str,
    module: str,
    *arguments: str,
    env: Mapping[str, str] | None = None,
    restart: str = "Never",
    grace: int = 30,
    **spec: Any,
) -> Json:
    """A plugin or driver: `python3 -m module arguments...` beside the kubelet.

    The kubelet's plugin folders and the CDI folder are at their standard paths, and the container,
    `main`, has NODE_NAME, POD_NAME, POD_NAMESPACE and POD_UID. For access to the API pass
    `serviceAccountName=await case.service_account(rules)`. When a case ends, these pods are
    deleted after its other pods, which may need them to go away.
    """
    main = container(
        env={"PYTHONUNBUFFERED": "1", **(env or {})},
        command=["python3", "-m", module, *arguments],
        volumeMounts=[{"name": key, "mountPath": path} for key, path in _KUBELET_FOLDERS.items()],
    )
    main["env"] += [
        {"name": key, "valueFrom": {"fieldRef": {"fieldPath": field}}}
        for key, field in _DOWNWARD.items()
    ]
    volumes = [
        {"name": key, "hostPath": {"path": path, "type": "DirectoryOrCreate"}}
        for key, path in _KUBELET_FOLDERS.items()
    ]
    labels = {PLUGIN_LABEL: "true"}
    return pod(name, main, restart=restart, grace=grace, labels=labels, volumes=volumes, **spec)


def on_node(node: str, manifest: Json) -> Json:
    """The pod, for one of `Node.names` in place of the node under test."""
    return manifest | {"spec": manifest["spec"] | {"affinity": _affinity(node)}}


def _affinity(node: str) -> Json:
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return {"nodeAffinity": required}


def placed(manifest: Json, *, node: str, image: str, restricted: bool = False) -> Json:
    """The pod with its image filled in, and steered to `node` through the scheduler."""

    def complete(member: Json) -> Json:
        defaults: Json = {"image": image, "imagePullPolicy": "IfNotPresent"}
        if restricted:
            defaults["securityContext"] = {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
            }
        return defaults | member

    spec = dict(manifest["spec"])
    for kind in ("initContainers", "containers"):
        if kind in spec:
            spec[kind] = [complete(member) for member in spec[kind]]
    spec.setdefault("affinity", _affinity(node))
    # Nodes with devices are often tainted, and this one was chosen by name.
    spec.setdefault("tolerations", [{"operator": "Exists"}])
    if restricted:
        unprivileged = {
            "runAsNonRoot": True,
            "runAsUser": 1000,
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        spec.setdefault("securityContext", unprivileged)
    return manifest | {"spec": spec}


def amounts(listed: Json | None) -> dict[str, Decimal]:
    """A resource list, in cores, bytes and units."""
    return {key: parse_quantity(amount) for key, amount in (listed or {}).items()}  # type: ignore[no-untyped-call]


def requested(pod: Json, resource: str) -> Decimal:
    """How much of a resource the pod's spec takes from its node."""

    def of(holder: Json) -> Decimal:
        return amounts(holder.get("resources", {}).get("requests")).get(resource, Decimal())

    spec = pod["spec"]
    sidecars = peak = Decimal()
    for member in spec.get("initContainers", ()):
        peak = max(peak, sidecars + of(member))
        if member.get("restartPolicy") == "Always":
            sidecars += of(member)
    total = of(spec) or max(peak, sidecars + sum(map(of, spec["containers"])))
    return total + amounts(spec.get("overhead")).get(resource, 0)


def phase(pod: Json) -> str:
    return str(pod.get("status", {}).get("phase", ""))


def condition(obj: Json, kind: str) -> Json | None:
    """The condition of this type on a pod or a node."""
    conditions = obj.get("status", {}).get("conditions") or ()
    return next((found for found in conditions if found["type"] == kind), None)


def is_ready(obj: Json) -> bool:
    return (condition(obj, "Ready") or {}).get("status") == "True"


def container_statuses(pod: Json) -> list[Json]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def container_status(pod: Json, name: str | None = None) -> Json:
    """The status of a container or init container, the first app container by default.

    Empty while the node has reported none.
    """
    name = name or pod["spec"]["containers"][0]["name"]
    return next((found for found in container_statuses(pod) if found["name"] == name), {})


def restarts(pod: Json, name: str | None = None) -> int:
    return int(container_status(pod, name).get("restartCount", 0))


def describe(pod: Json) -> str:
    """The state of a pod in one line."""

    def why(part: Json) -> str:
        told = ": ".join(str(part[key]) for key in ("reason", "message") if part.get(key))
        return f" ({told})" if told else ""

    status = pod.get("status", {})
    parts = [(phase(pod) or "no phase") + why(status)]
    if pod["metadata"].get("deletionTimestamp"):
        parts.append("terminating")
    parts += [
        f"{found['type']}={found['status']}{why(found)}"
        for found in status.get("conditions", ())
        if found["type"].startswith("PodResize")
        or (found["type"] == "PodScheduled" and found["status"] != "True")
    ]
    for member in container_statuses(pod):
        for state, detail in member.get("state", {}).items():
            code = f" with {detail['exitCode']}" if "exitCode" in detail else ""
            count = f", {member['restartCount']} restarts" if member.get("restartCount") else ""
            parts.append(f"{member['name']} {state}{code}{why(detail)}{count}")
    return "; ".join(parts)
