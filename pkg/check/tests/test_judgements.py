"""The pure decisions behind some checks."""

import time

import pytest

from kubeletkit.check._common import differ_by_the_clock
from kubeletkit.check.dra._pools import Pool


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ("w-1800000000.sock", "w-1800000002.sock", True),
        ("w-6b49d200.sock", "w-6b49d202.sock", True),
        ("w-20270115080000.sock", "w-20270115080002.sock", True),
        ("w-08:00:00.sock", "w-08:00:02.sock", True),
        ("w-1800000000123456789.sock", "w-1800000002987654321.sock", False),
        ("w-1800000000-ab.sock", "w-1800000002-cd.sock", False),
        ("w-1234567890.sock", "w-2345678901.sock", False),
        ("w.sock", "w.sock", False),
    ],
)
def test_names_from_the_clocks_seconds_are_told_from_unique_ones(one, other, expected, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_800_000_003)
    assert differ_by_the_clock(one, other, since=1_800_000_000) is expected


def pool(size, tainted="", **draws):
    def counters(amount):
        return {"memory": {"value": amount}}

    devices = [
        {"name": name, "consumesCounters": [{"counterSet": "card", "counters": counters(amount)}]}
        | ({"taints": [{"effect": "NoSchedule"}]} if name == tainted else {})
        for name, amount in draws.items()
    ]
    sets = [{"name": "card", "counters": counters(size)}]
    return Pool("p", [{"spec": {"sharedCounters": sets}}, {"spec": {"devices": devices}}])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (pool("2Gi", whole="2Gi", a="1024Mi", b="1Gi"), ["a", "whole"]),
        (pool("2", a="1", b="1", c="1"), ["b", "c", "a"]),
        (pool("2", a="1", b="1"), None),
        (pool("2", tainted="whole", whole="2", a="1", b="1"), None),
        (pool("2", never="3", a="1"), None),
    ],
)
def test_an_overlap_is_found_where_a_counter_can_run_out(given, expected):
    found = given.find_overlap()
    assert (found and [device["name"] for device in (*found[0], found[1])]) == expected


def test_a_partition_that_left_its_slice_draws_nothing():
    assert pool("2", whole="2").fits(["half", "whole"])
    assert not pool("1", whole="2").fits(["half", "whole"])
