"""What a resize would do, worked out with no cluster."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kubeletkit.internal import model
from kubeletkit.internal.cgroups.limits import Limits, container_limits, pod_limits
from kubeletkit.internal.kube import as_json
from kubeletkit.internal.model import Json
from kubeletkit.resize import _admission, _decisions, _sizes, refusals
from kubeletkit.resize._defaults import as_stored
from kubeletkit.resize._rules import POD_LEVEL, Rules
from kubeletkit.resize._sizes import POD, as_pod, effective, sizes_of
from kubeletkit.resize._validation import errors
from kubeletkit.resize._verdict import Outcome, Verdict, conditions


@dataclass(frozen=True)
class Plan:
    """A forecast. The API server and the kubelet have the last word."""

    errors: tuple[str, ...]
    """Why the API server would refuse, in its words. Empty if it would accept."""
    restarts: tuple[str, ...]
    """The containers that would be restarted."""
    cgroups: Mapping[str, Limits]
    """The values to expect in each container's cgroup, by name."""
    pod_cgroup: Limits
    fit: Verdict | None
    """`DONE` if it fits, else `DEFERRED` or `INFEASIBLE`; None if no node was given."""


def plan(
    pod: object,
    desired: object,
    *,
    version: str | None = None,
    node: object = None,
    node_pods: Iterable[object] = (),
    static_cpu_policy: bool = False,
    static_memory_policy: bool = False,
    feature_gates: Mapping[str, bool] | None = None,
) -> Plan:
    """Forecasts resizing `pod` to the resources of `desired`, a changed copy of it.

    `version` is the API server's, such as "1.34"; without it, only what every release refuses
    is an error. `feature_gates` are those that the server does not have at their defaults.
    Give the pod's `node` and the pods on it, with or without this one, for `fit`.
    Quotas, limit ranges and webhooks are unknown here: a dry run covers those.
    """
    current, wanted, rules = as_pod(pod), as_pod(desired), Rules.of(version, feature_gates)
    old, new = as_stored(current, current, rules), as_stored(current, wanted, rules)
    problems, fit = errors(old, new, rules), None
    if node is not None:
        allocatable = model.quantities((as_json(node).get("status") or {}).get("allocatable"))
        others = (p for p in map(as_pod, node_pods) if _identity(p) != _identity(old))
        objection = _decisions.objection(
            _as_allocated(old),
            new,
            allocatable=allocatable,
            others=[_as_allocated(other) for other in others if not model.is_finished(other)],
            static_cpu_policy=static_cpu_policy,
            static_memory_policy=static_memory_policy,
        )
        fit = Verdict(Outcome.DONE)
        if objection:
            fit = Verdict(Outcome[objection.reason.upper()], objection.message)
        if not problems and (refusal := _admission.refusal(old, new, as_json(node), rules)):
            problems = [refusal]
    if not rules.serves_resize:
        problems = [refusals.UNSERVED]
    elif not problems and model.has_pod_level(wanted) and rules.lacks(POD_LEVEL):
        problems = [refusals.POD_LEVEL_UNSERVED]  # The server would drop them without a word.
    cgroups = {c["name"]: container_limits(new, c) for c in model.all_containers(new)}
    return Plan(tuple(problems), _restarts(old, new), cgroups, pod_limits(new), fit)


def _restarts(old: Json, new: Json) -> tuple[str, ...]:
    reported, before = _sizes.statuses(old), dict(sizes_of(old))
    if reported:
        running = {name for name, status in reported.items() if _sizes.is_running(status)}
    elif (old.get("status") or {}).get("phase"):
        running = set()
    else:  # A manifest: take it as up and running.
        running = {c["name"] for c in model.all_containers(old) if not _sizes.runs_once(old, c)}
    if conditions(old):  # An earlier resize is unfinished, so the spec is not what runs.
        before |= {n: s["resources"] for n, s in reported.items() if s.get("resources")}
        if before[POD] and (actual := old["status"].get("resources")):
            before[POD] = actual
    was, will_be = effective(before), effective(sizes_of(new))
    return tuple(
        c["name"]
        for c in model.all_containers(new)
        if c["name"] in running and _decisions.restarts(c, was[c["name"]], will_be[c["name"]])
    )


def _as_allocated(pod: Json) -> Json:
    """The pod with the requests that its node holds for it."""
    desired = sizes_of(pod)
    held = {}
    for name, status in _sizes.statuses(pod).items():
        if requests := status.get("allocatedResources"):
            # A limit with no request beside it would be counted as one.
            limits = desired.get(name, {}).get("limits") or {}
            held[name] = {
                "requests": requests,
                "limits": {r: amount for r, amount in limits.items() if r in requests},
            }
    whole = model.quantities((pod.get("status") or {}).get("allocatedResources"))
    if desired[POD] and whole:
        overhead = model.quantities(pod["spec"].get("overhead"))
        net = {r: q - overhead[r] if r in overhead else q for r, q in whole.items()}
        held[POD] = desired[POD] | {"requests": net}
    return _sizes.with_sizes(pod, held)


def _identity(pod: Json) -> tuple[str, str | None]:
    metadata = pod.get("metadata") or {}
    return metadata.get("namespace") or "default", metadata.get("name")
