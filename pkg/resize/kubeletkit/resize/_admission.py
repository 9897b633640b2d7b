"""The API server's admission plugins, which hold a valid resize against the pod's node."""

from kubeletkit.internal import model
from kubeletkit.internal.model import Json
from kubeletkit.resize._rules import INIT_CONTAINERS, POD_LEVEL, Rules
from kubeletkit.resize._sizes import POD, RESIZABLE, changed, differ, runs_once, sizes_of


def refusal(old: Json, new: Json, node: Json, rules: Rules) -> str | None:
    """The message of the 403 that the server would answer, if any."""
    if not differ(sizes_of(old), sizes_of(new)):
        return None
    metadata, status = node.get("metadata") or {}, node.get("status") or {}
    name = metadata.get("name", "")
    missing = _features_needed(old, new).difference(status.get("declaredFeatures") or ())
    if missing and rules.has("NodeDeclaredFeatures"):
        listed = ", ".join(sorted(missing))
        return f'pod update requires features {listed} which are not available on node "{name}"'
    if not rules.has("ResizeChecksNodeSize"):
        return None
    if (system := (metadata.get("labels") or {}).get("kubernetes.io/os", "linux")) != "linux":
        return f'pod resize is only supported on linux nodes, node "{name}" is "{system}"'
    requests, allocatable = model.pod_requests(new), model.quantities(status.get("allocatable"))
    lacks = [model.shortage({r: requests[r]}, {}, allocatable) for r in RESIZABLE if r in requests]
    text = "; ".join(
        f"{lack.resource}, requested: {lack.requested}, allocatable: {lack.capacity}"
        for lack in lacks
        if lack
    )
    return f"node didn't have enough allocatable resources: {text}" if text else None


def _features_needed(old: Json, new: Json) -> set[str]:
    before, after = sizes_of(old), sizes_of(new)
    once = {c["name"]: INIT_CONTAINERS for c in model.init_containers(old) if runs_once(old, c)}
    features = once | {POD: POD_LEVEL}
    return {feature for name, feature in features.items() if changed(before[name], after[name])}
