"""What the API server makes of a resize before it judges it: the parts it takes, with defaults."""

from kubeletkit.core import Quantity
from kubeletkit.internal import model
from kubeletkit.internal.model import Json, Resources
from kubeletkit.resize._rules import POD_LEVEL, Rules
from kubeletkit.resize._sizes import CONTAINER_LISTS, RESIZABLE, SIDES, amounts, names


def as_stored(pod: Json, desired: Json, rules: Rules) -> Json:
    """Returns `pod` with the resources of `desired`. Its `spec.resources` may be None or empty."""
    spec = pod["spec"] | {"resources": desired["spec"].get("resources")}
    # The server keeps containers that do not line up as they came, for validation to refuse.
    reshaped = any(len(names(pod, key)) != len(names(desired, key)) for key in CONTAINER_LISTS)
    for key in CONTAINER_LISTS:
        new = desired["spec"].get(key) or []
        as_given = reshaped or names(pod, key) != names(desired, key)
        spec[key] = [
            base | {"resizePolicy": c.get("resizePolicy") or [], "resources": _with_requests(c)}
            for base, c in zip(new if as_given else spec.get(key) or [], new, strict=True)
        ]
    late = rules.has("PodLevelResourcesFixDefaulting")
    if (rules.lacks(POD_LEVEL) and not reshaped) or (late and spec["resources"] is None):
        spec["resources"] = pod["spec"].get("resources")
    elif rules.lacks("PodLevelResources") and not pod["spec"].get("resources"):
        spec["resources"] = None
    stored = pod | {"spec": spec}
    if late:
        _round_up(stored)
    if any(amounts(spec["resources"], side) for side in SIDES):
        spec["resources"] = spec["resources"] | _pod_level_defaults(stored, late=late)
    _round_up(stored)
    return stored


def _with_requests(container: Json) -> Json:
    sides = {"requests": model.requests(container), "limits": model.limits(container)}
    return (container.get("resources") or {}) | sides


def _pod_level_defaults(pod: Json, *, late: bool) -> dict[str, Resources]:
    """From 1.37, which is `late`, it fills in more, and works from the rounded amounts."""
    requests, limits = (amounts(pod["spec"]["resources"], side) for side in SIDES)
    asked, bounds = (model.aggregate(pod, side) for side in (model.requests, model.limits))
    pages = {r: q for r, q in bounds.items() if r.startswith("hugepages-") and r not in requests}
    limits = pages | limits
    if limits or late:
        from_limits = {r: q for r, q in limits.items() if model.fits_pod_level(r)}
        requests = from_limits | {r: asked[r] for r in RESIZABLE if r in asked} | requests
    for resource in filter(model.fits_pod_level, requests if late else ()):
        if all(resource in model.limits(c) for c in model.all_containers(pod)):
            limits.setdefault(resource, max(bounds[resource], requests[resource]))
    return {"requests": requests, "limits": limits}


def _round_up(pod: Json) -> None:
    for holder in (pod["spec"], *model.all_containers(pod)):
        if (block := holder["resources"]) is not None:
            holder["resources"] = block | {
                side: {resource: str(_to_milli(q)) for resource, q in amounts(block, side).items()}
                for side in SIDES
            }


def _to_milli(amount: Quantity) -> Quantity:
    return amount + (Quantity.from_milli(amount.milli) - amount)  # A sum keeps `amount`'s format.
