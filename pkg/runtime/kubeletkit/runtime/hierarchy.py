"""The node's cgroups, laid out as the kubelet's cgroupfs driver lays them out. These block."""

import logging
import os
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property

from kubeletkit.internal.cgroups import Cgroup, CgroupError
from kubeletkit.internal.cgroups.limits import Limits, linear_weight, pod_cgroup_path
from kubeletkit.internal.model import Json
from kubeletkit.runtime import RunContainerOptions

log = logging.getLogger(__name__)

_PARENTS = ("kubepods", "kubepods/burstable", "kubepods/besteffort")
_DRAIN_SECONDS = 10


class Hierarchy:
    """Raises `CgroupError` if pods cannot be limited below `root`."""

    def __init__(self, root: str) -> None:
        self._root = Cgroup.at(root).only("cpu", "cpuset", "memory", "hugetlb")
        self._root.create()
        if missing := [name for name in ("cpu", "memory") if not self._root.has(name)]:
            raise CgroupError(f"cgroup {root} lacks the {' and '.join(missing)} controller")
        self._root.enable_controllers()
        for path in _PARENTS:
            self._root.child(path).create()
            self._root.child(path).enable_controllers()
        self._root.child(_PARENTS[-1]).apply(Limits(), linear_weight)
        self._cpus = self._root.cpus() if self._root.has("cpuset") else frozenset()
        self._has_hugetlb = self._root.has("hugetlb")

    def find_pod(self, uid: str) -> Cgroup | None:
        candidates = (self._root.child(f"{parent}/pod{uid}") for parent in _PARENTS)
        return next((cgroup for cgroup in candidates if cgroup.exists()), None)

    def create_pod(self, pod: Json, limits: Limits, hugepages: Mapping[int, int]) -> Cgroup:
        """Limits of a cgroup that has containers stay as they are: a resize may be under way."""
        cgroup = self._root.child(pod_cgroup_path(pod))
        in_use = cgroup.exists() and cgroup.processes()
        cgroup.create()
        cgroup.enable_controllers()
        if not in_use:
            cgroup.apply(limits, linear_weight)
            if self._has_hugetlb:
                cgroup.limit_hugepages(hugepages)
            elif any(hugepages.values()):
                log.warning("without the hugetlb controller, huge pages are not limited")
        return cgroup

    def create_container(self, cgroup: Cgroup, options: RunContainerOptions) -> None:
        cgroup.create()
        cgroup.kill_on_oom()
        cgroup.apply(options.limits)
        if self._has_hugetlb:
            cgroup.limit_hugepages(options.hugepages)
        if options.cpus:
            self.pin(cgroup, options.cpus)
        if options.mems and self._cpus:
            cgroup.set_mems(options.mems)

    def expect_join(self) -> None:
        """Take on now the wait that a container would have when it joins its cgroup.

        A move between cgroups waits for an RCU grace period, 10 ms or more, unless it closely
        follows another. Moving the node to where it already is counts as one.
        """
        with suppress(CgroupError):
            self._own.join(os.getpid())

    def pin(self, cgroup: Cgroup, cpus: frozenset[int]) -> None:
        """Confine it to those of `cpus` that the node may really use, if there are any."""
        if real := cpus & self._cpus:
            cgroup.set_cpus(real)

    @cached_property
    def _own(self) -> Cgroup:
        return Cgroup.of().only("cpu")


def destroy(cgroup: Cgroup) -> None:
    """Kill whatever is left in a cgroup, and remove it."""
    if cgroup.version == 1:
        # The kernel forgets a removed cgroup late, and until then its quota binds its parent's.
        with suppress(CgroupError):
            cgroup.lift_quota()
    deadline = time.monotonic() + _DRAIN_SECONDS
    while True:
        try:
            return cgroup.remove()
        except CgroupError:
            if time.monotonic() > deadline:
                raise
        for pid in cgroup.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)  # v1 has no event for a cgroup becoming empty.
