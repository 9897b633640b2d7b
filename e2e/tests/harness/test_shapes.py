"""Which clusters a run starts, and with which gates."""

from pathlib import Path

import pytest

from kubeletkit.e2e.harness import Shape, scenario
from kubeletkit.e2e.harness.local import switchable
from kubeletkit.e2e.runner.engine import clusters
from kubeletkit.e2e.settings import Running, Settings, Temporary

BIG = Shape(nodes=3)
CASES = [
    scenario(id, "", cluster=shape)(None)
    for id, shape in (("a", BIG), ("b", Shape(nodes=3)), ("c", Shape()))
]


def plan(where):
    found = clusters(Settings(where), CASES)
    return [(settings.where, [case.id for case in cases]) for settings, cases in found]


def test_neighbours_of_one_shape_share_a_new_cluster():
    assert plan(Temporary("kubelet")) == [
        (Temporary("kubelet", shape=BIG), ["a", "b"]),
        (Temporary("kubelet"), ["c"]),
    ]


def test_a_running_cluster_is_taken_as_it_is():
    assert plan(Running(Path("d"))) == [(Running(Path("d")), ["a", "b", "c"])]


@pytest.mark.parametrize(
    ("minor", "node", "gates"),
    [
        (33, "kubelet", {}),
        (34, "kubelet", {"DRAExtendedResource": False}),
        (34, "builtin", {"DRAWorkloadResourceClaims": True, "DRAExtendedResource": False}),
        (37, "kubelet", {"DRAListTypeAttributes": True, "DRAWorkloadResourceClaims": True}),
    ],
)
def test_gates_that_are_unknown_or_locked_are_left_out(minor, node, gates):
    shape = Shape(
        on=("DRAListTypeAttributes", "DRAWorkloadResourceClaims"), off=("DRAExtendedResource",)
    )
    assert switchable(shape, (1, minor), node) == gates
