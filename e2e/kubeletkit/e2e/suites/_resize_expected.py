"""What a resize must come to. Worked out here, with none of the code that a node runs."""

import math
import os
from collections.abc import Collection, Mapping
from decimal import Decimal
from pathlib import Path

from kubeletkit.internal.model import Json

Amounts = Mapping[str, Decimal]
Requirements = tuple[Amounts, Amounts]
"""Requests and limits."""

_CAP_SYS_RESOURCE = 24


def two_way_patch(old: Json, new: Json) -> Json:
    """The strategic merge patch between two pods, whose containers merge by name."""
    patch: Json = dict.fromkeys(old.keys() - new.keys())
    for key, value in new.items():
        if value == old.get(key):
            continue
        if key in ("containers", "initContainers"):
            patch[f"$setElementOrder/{key}"] = [{"name": each["name"]} for each in value]
            left = {each["name"]: each for each in old[key]}
            changes = {c["name"]: two_way_patch(left.pop(c["name"], {}), c) for c in value}
            changes |= {name: {"$patch": "delete"} for name in left}
            if changed := [{"name": name} | change for name, change in changes.items() if change]:
                patch[key] = changed
        else:
            patch[key] = (
                two_way_patch(old.get(key, {}), value) if isinstance(value, dict) else value
            )
    return patch


def qos_class(containers: Collection[Requirements]) -> str:
    pairs = [(asks.get(r), caps.get(r)) for asks, caps in containers for r in ("cpu", "memory")]
    if all(limit and request == limit for request, limit in pairs):
        return "Guaranteed"
    return "Burstable" if any(map(any, pairs)) else "BestEffort"


def pod_requirements(
    containers: Collection[Requirements],
    init: Collection[Requirements] = (),
    own: Requirements = ({}, {}),
) -> Requirements:
    """The pod's `own` values, else the containers' sum or an init container's need if it is more.

    Without a limit of its own, a pod has one only where each of its containers has.
    """

    def most(side: int, resource: str) -> Decimal:
        total = sum(each[side].get(resource, 0) for each in containers)
        return Decimal(max([total, *(each[side].get(resource, 0) for each in init)]))

    everyone = [*containers, *init]
    asked = {resource for asks, _ in everyone for resource in asks}
    capped = [r for r in ("cpu", "memory") if all(r in caps for _, caps in everyone)]
    return {r: most(0, r) for r in asked} | {**own[0]}, {r: most(1, r) for r in capped} | {**own[1]}


def container_files(version: int, own: Requirements, pod_limits: Amounts) -> dict[str, list[str]]:
    """As `cgroup_files`, for a container that inherits the pod-level limits which it lacks."""
    requests, limits = own[0], {**pod_limits, **own[1]}
    files = cgroup_files(version, requests, limits)
    if "cpu" in limits and "cpu" not in requests:
        # A kubelet starts it with the weight of that limit, and resizes it to that of no request.
        weight = "cpu.shares" if version == 1 else "cpu.weight"
        files[weight] += cgroup_files(version, limits, limits)[weight]
    return files


def cgroup_files(version: int, requests: Amounts, limits: Amounts) -> dict[str, list[str]]:
    """For each file, the contents that are right."""
    shares = max(int(requests.get("cpu", 0) * 1024), 2)
    exact = max(int(limits.get("cpu", 0) * 100_000), 1000)
    # The systemd driver rounds a quota up to a hundredth of a CPU.
    quotas = [str(exact), str(math.ceil(exact / 1000) * 1000)] if "cpu" in limits else []
    page = os.sysconf("SC_PAGE_SIZE")
    memory = str(int(limits.get("memory", 2**63 - 1)) // page * page)
    if version == 1:
        return {
            "cpu.shares": [str(shares)],
            "cpu.cfs_quota_us": quotas or ["-1"],
            "cpu.cfs_period_us": ["100000"],
            "memory.limit_in_bytes": [memory],
        }
    return {
        "cpu.weight": [str(weight) for weight in _weights(shares)],
        "cpu.max": [f"{quota} 100000" for quota in quotas or ["max"]],
        "memory.max": [memory if "memory" in limits else "max"],
    }


def _weights(shares: int) -> tuple[int, int]:
    """Shares of 2 to 2**18 become weights of 1 to 10**4 in one of two ways.

    Older runtimes draw a line. Newer ones keep the default too, 2**10 to 10**2, so their exponents
    lie on the parabola through (1, 0), (10, 2) and (18, 4).
    """
    x = math.log2(shares)
    exponent = 2 * (x - 1) * (x - 18) / (9 * -8) + 4 * (x - 1) * (x - 10) / (17 * 8)
    return 1 + (shares - 2) * (10**4 - 1) // (2**18 - 2), math.ceil(10**exponent)


def oom_score(qos: str, requests: Amounts, node_memory: int) -> int:
    if qos != "Burstable":
        return -997 if qos == "Guaranteed" else 1000
    return min(max(1000 - 1000 * int(requests.get("memory", 0)) // node_memory, 3), 999)


def lowest_oom_score(runtime: Path) -> int:
    """The lowest score that the process with this folder in /proc can give a container.

    Going below its own takes CAP_SYS_RESOURCE in the first user namespace, which a sandbox may
    withhold even from root.
    """
    capabilities = int((runtime / "status").read_text().partition("CapEff:")[2].split()[0], 16)
    every_user = str(2**32 - 1) in (runtime / "uid_map").read_text().split()
    if every_user and capabilities >> _CAP_SYS_RESOURCE & 1:
        return -1000
    return int((runtime / "oom_score_adj").read_text())
