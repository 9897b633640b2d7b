"""A container's size as asked for, as admitted, as reported, and as the kernel has it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Self

from kubeletkit.core import Quantity
from kubeletkit.internal.cgroups import Reading
from kubeletkit.internal.model import Json, all_containers, has_pod_level
from kubeletkit.resize._sizes import POD, amounts, as_pod, sizes_of, statuses

_CGROUP_FILES = (
    *("cpu.weight", "cpu.max", "memory.max"),
    *("cpu/cpu.shares", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"),
    "memory/memory.limit_in_bytes",
)
READ_CGROUP = ("grep", "-sH", "", *(f"/sys/fs/cgroup/{file}" for file in _CGROUP_FILES))
"""Prints a container's own values, on v1 or v2, as lines of `PATH:CONTENT`."""

_UNLIMITED = 2**62  # v1 shows no memory limit as the largest whole number of pages.


@dataclass(frozen=True)
class Resources:
    """The requests and limits of a container or pod, by resource name."""

    requests: Mapping[str, Quantity]
    limits: Mapping[str, Quantity] | None
    """None where the source does not tell."""

    @classmethod
    def _of(cls, block: Json | None) -> Self:
        return cls(amounts(block, "requests"), amounts(block, "limits"))


@dataclass(frozen=True)
class Views:
    """One container, or the pod itself, from four sides. A view that is not available is None."""

    desired: Resources
    allocated: Resources | None
    """What the node admitted. Only `/allocatedPods` tells the limits."""
    actual: Resources | None
    cgroup: Reading | None


def views(
    pod: object,
    allocated: object = None,
    cgroups: Mapping[str, Reading] | None = None,
    *,
    pod_level: bool = False,
) -> dict[str, Views]:
    """Returns each container's views by name. `allocated` is the pod from `/allocatedPods`.

    With `pod_level`, a pod that has `spec.resources` comes first, under the name `POD`.
    """
    current = as_pod(pod)
    admitted = {} if allocated is None else sizes_of(as_pod(allocated))
    reported = statuses(current) | {POD: current.get("status") or {}}

    def of(name: str, block: Json | None) -> Views:
        status = reported.get(name, {})
        held = None
        if name in admitted:
            held = Resources._of(admitted[name])
        elif "allocatedResources" in status:
            held = Resources(amounts(status, "allocatedResources"), None)
        actual = Resources._of(status["resources"]) if "resources" in status else None
        return Views(Resources._of(block), held, actual, (cgroups or {}).get(name))

    whole = {POD: current["spec"]} if pod_level and has_pod_level(current) else {}
    holders = whole | {c["name"]: c for c in all_containers(current)}
    return {name: of(name, holder.get("resources")) for name, holder in holders.items()}


def parse_cgroup(output: str) -> Reading | None:
    """Reads what `READ_CGROUP` printed. None if that is not a full set of values."""
    lines = (line.partition(":") for line in output.splitlines())
    files = {PurePosixPath(path).name: content for path, _, content in lines}

    def limit(text: str) -> int | None:
        return None if text == "max" or not 0 <= int(text) < _UNLIMITED else int(text)

    try:
        if "cpu.max" in files:
            quota, period = files["cpu.max"].split()
            weight, memory = int(files["cpu.weight"]), files["memory.max"]
            return Reading(None, weight, limit(quota), int(period), limit(memory))
        quota, period = files["cpu.cfs_quota_us"], files["cpu.cfs_period_us"]
        shares, memory = int(files["cpu.shares"]), files["memory.limit_in_bytes"]
        return Reading(shares, None, limit(quota), int(period), limit(memory))
    except (KeyError, ValueError):
        return None
