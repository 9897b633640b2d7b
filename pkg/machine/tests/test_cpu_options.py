"""The options of the static CPU policy. Every expected set was worked out from the rule."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.core import UsageError
from kubeletkit.internal.model.cpuset import format_cpus, parse_cpus
from kubeletkit.internal.model.hints import Hint
from kubeletkit.machine._cpu_policy import CpuPolicy
from kubeletkit.machine._take import CpuPicker
from kubeletkit.machine.config import ResourceConfig
from kubeletkit.machine.hardware import Machine, NumaNode, Place, assemble, simulate

ACROSS_NUMA = {"distribute_cpus_across_numa": True}
ACROSS_CORES = {"distribute_cpus_across_cores": True}
BY_CACHE = {"prefer_align_cpus_by_uncorecache": True}
BY_SOCKET = {"align_by_socket": True}
WHOLE_CORES = {"full_pcpus_only": True}

NODE = NumaNode(0, {}, ())
TWO_SOCKETS = simulate("2x4x2")  # 0-3,8-11 and 4-7,12-15
TWO_CACHES = assemble([NODE], sockets=1, cores=8, threads=2, caches=2)  # likewise
FOUR_NODES = assemble([NODE] * 4, sockets=2, cores=8, threads=1)  # 0-3, 4-7 | 8-11, 12-15


@pytest.mark.parametrize(
    ("machine", "options", "busy", "count", "expected"),
    [
        (TWO_SOCKETS, {}, "", 10, "0-4,8-12"),
        (TWO_SOCKETS, ACROSS_NUMA, "", 10, "0-2,4-6,8-9,12-13"),
        (TWO_SOCKETS, ACROSS_NUMA | WHOLE_CORES, "", 10, "0-2,4-5,8-10,12-13"),
        (TWO_SOCKETS, ACROSS_NUMA, "0", 2, "4,12"),  # the emptier node, to even them out
        (TWO_SOCKETS, ACROSS_NUMA, "0", 9, "1-2,4-6,9-10,12-13"),  # and it gives the remainder
        (TWO_SOCKETS, ACROSS_NUMA, "0-2,8-10", 10, "3-7,11-15"),  # no even split: packed
        (TWO_SOCKETS, ACROSS_CORES, "", 3, "0-2"),
        (TWO_SOCKETS, ACROSS_CORES, "4", 5, "5-7,12-13"),
        (TWO_CACHES, {}, "0,8", 8, "1-4,9-12"),
        (TWO_CACHES, BY_CACHE, "0,8", 8, "4-7,12-15"),
        (TWO_CACHES, BY_CACHE, "0,8", 10, "1,4-7,9,12-15"),
        (TWO_CACHES, BY_CACHE, "0-2,8-10", 3, "4-5,12"),
        (TWO_CACHES, BY_CACHE, "0-2,4-6,8-10,12-14", 4, "3,7,11,15"),  # no cache has room
    ],
)
def test_an_option_changes_which_cpus_are_taken(machine, options, busy, count, expected):
    picker = CpuPicker(machine, ResourceConfig(**options))
    assert format_cpus(picker.take(machine.cpus - parse_cpus(busy), count)) == expected


@pytest.mark.parametrize(("newer", "expected"), [(False, "4-6,12-14"), (True, "2-7")])
def test_only_a_newer_kubelet_would_rather_split_within_a_socket_than_evenly(newer, expected):
    picker = CpuPicker(FOUR_NODES, ResourceConfig(**ACROSS_NUMA, **BY_SOCKET))
    picker.distributes_within_socket = newer
    assert format_cpus(picker.take(parse_cpus("2-7,11-15"), 6)) == expected


@given(
    st.sampled_from([TWO_SOCKETS, TWO_CACHES, FOUR_NODES]),
    st.sampled_from([{}, ACROSS_NUMA, ACROSS_NUMA | WHOLE_CORES, ACROSS_CORES, BY_CACHE]),
    st.frozensets(st.integers(0, 15)),
)
def test_any_count_that_is_free_can_be_taken(machine, options, busy):
    picker, free = CpuPicker(machine, ResourceConfig(**options)), machine.cpus - busy
    for count in range(len(free) + 1):
        taken = picker.take(free, count)
        assert len(taken) == len(taken & free) == count


def by_socket(machine):
    static = {"cpu_manager_policy": "static", "reserved_system_cpus": frozenset({0})}
    return CpuPolicy(machine, ResourceConfig(**static, **BY_SOCKET))


def test_aligning_by_socket_prefers_and_uses_all_the_nodes_of_one():
    container = {"name": "c", "resources": {"limits": {"cpu": 4, "memory": 1}}}
    pod = {"metadata": {"uid": "a"}, "spec": {"containers": [container]}}
    policy = by_socket(FOUR_NODES)
    preferred = [hint.numa for hint in policy.hints({}, pod, container) if hint.preferred]
    assert preferred == [{1}, {2}, {3}, {0, 1}, {2, 3}]
    assert policy.choose({}, pod, container, frozenset({0})) == {4, 5, 6, 7}


def test_aligning_by_socket_needs_a_numa_node_for_each():
    with pytest.raises(UsageError, match="number of sockets are more than number of NUMA"):
        by_socket(Machine({0: Place(0, 0, 0), 1: Place(0, 1, 1)}, 0, (0,)))


def test_a_numa_node_without_cpus_is_in_no_hint():
    container = {"name": "c", "resources": {"limits": {"cpu": 1, "memory": 1}}}
    pod = {"metadata": {"uid": "a"}, "spec": {"containers": [container]}}
    policy = by_socket(Machine(simulate("1x2x1").places, 0, (0, 1)))
    assert policy.hints({}, pod, container) == [Hint(frozenset({0}), True)]
