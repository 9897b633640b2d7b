"""API objects, as small as they can be."""

from kubeletkit.explain import Snapshot, explain_pod

DRIVER = "gpu.io"
REFUSED = "0/1 nodes are available: 1 cannot allocate all claims. preemption: none"


def obj(name, spec=None, status=None, **metadata):
    metadata = {"name": name, "namespace": "ns", "uid": name, **metadata}
    return {"metadata": metadata, "spec": spec or {}, "status": status or {}}


def container(name="c", **limits):
    limits = {key.replace("gpu", "example.com/gpu"): size for key, size in limits.items()}
    return {"name": name, "resources": {"limits": limits, "requests": limits}}


def pod(name="p", *containers, status=None, **spec):
    return obj(name, {"containers": list(containers or [container()]), **spec}, status)


def waiting(said=REFUSED, reason="Unschedulable", **spec):
    """A pod with the claim `claim`, of which the scheduler has said this."""
    scheduled = {"type": "PodScheduled", "status": "False", "reason": reason, "message": said}
    status = {"phase": "Pending", "conditions": [scheduled] if said else []}
    claims = [{"name": "gpu", "resourceClaimName": "claim"}]
    return pod(status=status, **{"resourceClaims": claims} | spec)


def device(name, fields=None, **attributes):
    typed = {k: {"ints" if isinstance(v, list) else "int": v} for k, v in attributes.items()}
    return {"name": name, "attributes": typed, **(fields or {})}


def part(name, size):
    consumes = [{"counterSet": "card", "counters": {"memory": {"value": size}}}]
    return device(name, {"consumesCounters": consumes})


def offer(node, *devices, slices=1, counter=None, **spec):
    pool = {"name": node, "generation": 1, "resourceSliceCount": slices}
    spec = {"driver": DRIVER, "pool": pool, "nodeName": node, "devices": devices} | spec
    if counter:
        spec["sharedCounters"] = [{"name": "card", "counters": {"memory": {"value": counter}}}]
    return obj(node, spec)


def ask(selector=None, **fields):
    selectors = [{"cel": {"expression": selector}}] if selector else []
    return {"deviceClassName": "gpu", "selectors": selectors, **fields}


def claim(*asks, constraints=(), name="claim", status=None):
    requests = [{"name": f"r{n}", "exactly": each} for n, each in enumerate(asks)]
    return obj(name, {"devices": {"requests": requests, "constraints": constraints}}, status)


def holding(node, *devices, name=None, **fields):
    results = [{"driver": DRIVER, "pool": node, "device": each, **fields} for each in devices]
    users = [{"resource": "pods", "name": f"on-{node}", "uid": "u"}]
    status = {"allocation": {"devices": {"results": results}}, "reservedFor": users}
    return claim(name=name or f"of-{node}", status=status)


def cluster(slices, *claims, **others):
    nodes = [obj(name) for name in dict.fromkeys(each["spec"]["nodeName"] for each in slices)]
    known = {"nodes": nodes, "classes": [obj("gpu")], "slices": slices, "claims": claims}
    return Snapshot(**known | others)


def why(subject, snapshot=None):
    """The cause's name, and the whole text."""
    explanation = explain_pod(subject, snapshot or Snapshot())
    return explanation.finding.cause, str(explanation)
