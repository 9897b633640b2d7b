"""Pods to resize, and a node that keeps its cgroups in memory."""

from kubeletkit.core import Quantity
from kubeletkit.internal.cgroups.limits import pod_limits
from kubeletkit.resize.kubelet import Resizer

MI = 2**20


def container(name="c1", cpu=None, memory=None, restart_on=(), **fields):
    """Amounts are "request/limit", or one value for both."""
    resources = {}
    for resource, text in {"cpu": cpu, "memory": memory}.items():
        request, slash, limit = (text or "").partition("/")
        for side, amount in {"requests": request, "limits": limit if slash else request}.items():
            if amount:
                resources.setdefault(side, {})[resource] = amount
    policy = [{"resourceName": r, "restartPolicy": "RestartContainer"} for r in restart_on]
    return {"name": name, "resources": resources, "resizePolicy": policy, **fields}


def pod(*containers, name="p", generation=1, status=None, **spec):
    metadata = {"name": name, "namespace": "default", "uid": name, "generation": generation}
    return {
        "metadata": metadata | {"resourceVersion": str(generation)},
        "spec": {"containers": list(containers), **spec},
        "status": status or {},
    }


class Killed(BaseException):
    pass


class Node:
    """A `Host` that refuses, as cgroup v1 does, a container with more quota than its pod."""

    def __init__(self, root, cpu="2", memory="1Gi"):
        self.root = root
        self.allocatable = {"cpu": Quantity(cpu), "memory": Quantity(memory)}
        self.static_cpu_policy = False
        self.pods, self.cgroups, self.usage, self.running = {}, {}, {}, {}
        self.writes, self.events, self.restarts, self.woken = [], [], [], set()
        self.after_step = lambda: None
        self.resizer = Resizer(root, self)

    def active_pods(self):
        return self.pods.values()

    def wake(self, uid):
        self.woken.add(uid)

    def event(self, pod, type, reason, message):
        self.events.append((type, reason))

    def memory_usage(self, pod, name):
        return self.usage.get(name, 0)

    async def set_pod_limits(self, pod, limits):
        self._write(pod, None, limits)

    async def set_container_limits(self, pod, name, limits):
        self._write(pod, name, limits)

    def _write(self, pod, name, limits):
        uid = pod["metadata"]["uid"]
        cgroups = self.cgroups[uid]
        cgroups[name] = limits
        if ceiling := cgroups[None].cpu_quota:
            assert all(cgroups[c].cpu_quota <= ceiling for c in self.running[uid] if c in cgroups)
        self.writes.append((name, limits))
        self.after_step()

    async def add(self, pod):
        uid = pod["metadata"]["uid"]
        self.pods[uid], self.running[uid], self.cgroups[uid] = pod, set(), {None: pod_limits(pod)}
        self.resizer.admit(pod)
        await self.sync(uid)
        self.writes.clear()

    def remove(self, uid):
        del self.pods[uid]
        self.resizer.release(uid)

    def update(self, pod):
        self.pods[pod["metadata"]["uid"]] = pod
        self.resizer.review(pod)

    async def resize(self, pod):
        self.update(pod)
        return await self.sync(pod["metadata"]["uid"])

    async def sync(self, uid="p"):
        pod, running = self.pods[uid], self.running[uid]
        self.after_step()
        for name in self.resizer.to_restart(pod, running):
            running.remove(name)
            self.restarts.append(name)
            self.after_step()
        succeeded = await self.resizer.actuate(pod, running)
        for c in pod["spec"].get("initContainers", []) + pod["spec"]["containers"]:
            if c["name"] not in running:
                limits = self.resizer.starting(pod, c["name"])
                running.add(c["name"])
                self._write(pod, c["name"], limits)
        return succeeded

    def restart(self):
        self.resizer = Resizer(self.root, self)
        for each in self.pods.values():
            self.resizer.admit(each)
        for each in self.pods.values():
            self.resizer.review(each)

    def conditions(self, uid="p"):
        return {c["type"]: c.get("reason", "") for c in self.resizer.conditions(uid)}

    def message(self, uid="p"):
        return self.resizer.conditions(uid)[0]["message"]


def reported(spec, actual=None, *conditions, observed=None):
    """`spec` on a node whose status shows the containers of `actual` running."""
    containers = [
        {
            "name": c["name"],
            "state": {"running": {}},
            "resources": c["resources"],
            "allocatedResources": c["resources"].get("requests", {}),
        }
        for c in (actual or spec)["spec"]["containers"]
    ]
    status = {
        "phase": "Running",
        "observedGeneration": spec["metadata"]["generation"] if observed is None else observed,
        "containerStatuses": containers,
        "conditions": list(conditions),
    }
    return spec | {"spec": spec["spec"] | {"nodeName": "n"}, "status": status}


def condition(kind, reason="", generation=2, message="why"):
    return {
        "type": f"PodResize{kind}",
        "reason": reason,
        "observedGeneration": generation,
        "message": message,
    }
