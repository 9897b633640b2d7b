"""A pod that its node refused to admit. The node's words are of then, and our figures of now."""

import re
from dataclasses import replace

from kubeletkit.explain._findings import Cause, Finding, count, some
from kubeletkit.explain._numa import explain_topology, holders
from kubeletkit.explain._plugins import RESTART_PLUGIN, offered
from kubeletkit.explain._resize import SHORTAGE, amount, largest_users
from kubeletkit.explain._snapshot import Snapshot, status
from kubeletkit.internal.model import Json, controller_of

_PREFIX = re.compile(r"^Pod (was rejected: )?")
_GONE = re.compile(
    r"(?:cannot allocate (?:unregistered device|unhealthy devices)|unknown Device Plugin"
    r"|endpoint not found in cache for a registered resource:) ([^\s,]+)"
)
_TOO_FEW = re.compile(r"devices unavailable for (\S+)\. Requested: (\d+), Available: (\d+)")
_TOO_FEW_CPUS = re.compile(r"not enough (cpu)s available .*requested=(\d+), available=(\d+)")
_UNEVEN = re.compile(r"requested (\d+) cpus not multiple cpus per core = (\d+)")
_NO_CORES = re.compile(r"physical CPUs = (\d+), requested CPUs = (\d+), CPUs per core = (\d+)")


def is_rejected(pod: Json) -> bool:
    reported = status(pod)
    reason = str(reported.get("reason"))
    return reported.get("phase") == "Failed" and (
        str(reported.get("message")).startswith("Pod was rejected")
        or reason.startswith("OutOf")
        or reason in ("TopologyAffinityError", "SMTAlignmentError", "UnexpectedAdmissionError")
    )


def needs_holdings(pod: Json) -> bool:
    """Whether who holds what on the node bears on the rejection."""
    said = status(pod).get("message", "")
    shortage = any(pattern.search(said) for pattern in (_NO_CORES, _TOO_FEW, _TOO_FEW_CPUS))
    return shortage or "[memorymanager]" in said or "Topology" in status(pod).get("reason", "")


def explain_rejected(pod: Json, cluster: Snapshot) -> Finding:
    found = _finding(pod, cluster)
    again = "create the pod again"
    if owner := controller_of(pod):
        again = f"let {owner['kind']} {owner['name']} replace the pod"
    steps = "; then ".join(filter(None, (found.fix, again)))
    return replace(found, fix=f"{steps}, as a rejected one is never retried")


def _finding(pod: Json, cluster: Snapshot) -> Finding:
    reason, node = status(pod).get("reason"), pod["spec"].get("nodeName", "")
    said = _PREFIX.sub("", status(pod).get("message", ""))
    if reason == "TopologyAffinityError":
        return explain_topology(pod, cluster)
    if match := _UNEVEN.search(said):
        asked, threads = map(int, match.groups())
        summary = f"{node} gives only whole cores of {threads} CPUs (full-pcpus-only), "
        even = [n for n in (asked - asked % threads, asked + -asked % threads) if n]
        fix = f"ask for {' or '.join(map(str, even))} CPUs"
        return Finding(Cause.SMT, f"{summary}and a container asks for {asked}", fix=fix)
    if match := _NO_CORES.search(said):
        summary = f"{node} had {count(int(match[1]), 'CPU')} free in whole cores, {match[2]} needed"
        fix = "ask for fewer CPUs, or end a pod that has some"
        return Finding(Cause.SMT, f"{summary} (full-pcpus-only)", _held("cpu", cluster), fix)
    if match := _GONE.search(said):
        return _plugin_gone(match[1], node, said, cluster)
    if match := _TOO_FEW.search(said) or _TOO_FEW_CPUS.search(said):
        resource, needed, free = match.groups()
        what = "exclusive CPUs" if resource == "cpu" else resource
        summary = f"{node} had {free} {what} free, {needed} needed"
        fix = "end a pod that has some, or ask for fewer"
        return Finding(Cause.NODE_FULL, summary, _held(resource, cluster), fix)
    if match := SHORTAGE.search(said):
        return _out_of(pod, match, cluster)
    if reason == "UnexpectedAdmissionError":
        cause = said.removeprefix("Allocate failed due to ").removesuffix(", which is unexpected")
        if "[memorymanager]" in said:
            lines = explain_topology(pod, cluster).details
            fix = "ask for less memory, or end a Guaranteed pod"
            return Finding(Cause.NODE_FULL, f"{node} could not pin its memory: {cause}", lines, fix)
        if re.search("rpc error|device plugin|allocation response", said):
            summary = f"a device plugin on {node} failed to allocate: {cause}"
            return Finding(Cause.PLUGIN_FAILED, summary, fix=RESTART_PLUGIN)
    return Finding(Cause.OTHER, f"{node} says {reason}: {said}")


def _plugin_gone(resource: str, node: str, said: str, cluster: Snapshot) -> Finding:
    summary = f"the plugin for {resource} on {node} was gone, or had no healthy device"
    if "previously allocated" in said:
        summary = (
            f"the {resource} that it had on {node} was no longer healthy when the node restarted"
        )
    if not (now := cluster.node(node)):
        return Finding(Cause.PLUGIN_GONE, summary, fix=RESTART_PLUGIN)
    healthy, size = (offered(now, side, resource) for side in ("allocatable", "capacity"))
    line = f"{'that has changed: ' * bool(healthy)}the node now reports {healthy} of {size} healthy"
    return Finding(Cause.PLUGIN_GONE, summary, [line], "" if healthy else RESTART_PLUGIN)


def _out_of(pod: Json, match: re.Match[str], cluster: Snapshot) -> Finding:
    resource, node = match[1], pod["spec"]["nodeName"]
    needed, used, size = (int(number or 0) for number in match.groups()[1:])
    if "/" in resource and not size:
        return _plugin_gone(resource, node, "", cluster)
    free, whole, asked = (amount(resource, n) for n in (max(size - used, 0), size, needed))
    users = some(f"{p} ({amount(resource, n)})" for p, n in largest_users(pod, resource, cluster))
    return Finding(
        Cause.NODE_FULL,
        f"{node} had {free} of {whole} {resource} free, {asked} needed",
        [f"the largest users now: {users}"] * (users != "none"),
        "ask for less, or leave the choice of a node to the scheduler",
    )


def _held(resource: str, cluster: Snapshot) -> list[str]:
    names = holders(cluster.report, resource) if cluster.report else []
    return [f"held now by {some(names)}"] if names else []
