"""Devices are checked as they are made, and laid out in slices within the API's limits."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.core import UsageError
from kubeletkit.dra import CounterSet, Device, Version
from kubeletkit.dra._device import index
from kubeletkit.dra._slices import Plan, contents, plan, slice_name
from kubeletkit.dra.names import check_subdomain

CARD = CounterSet("card", {"memory": "8Gi"})


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: Device("GPU_0"), "'GPU_0' must be a DNS label"),
        (lambda: Device("a\n"), "must be a DNS label"),
        (lambda: Device("a" * 64), "must be a DNS label"),
        (lambda: Device(0), "must be a DNS label"),
        (lambda: Device("a", attributes={"pci-id": 1}), "'pci-id' must be a C identifier"),
        (lambda: Device("a", attributes={"/x": 1}), "must be a C identifier"),
        (lambda: Device("a", attributes={"x" * 33: 1}), "at most 32 characters"),
        (lambda: Device("a", attributes={"x": 1.5}), "bool, int, str or Version, not float"),
        (lambda: Device("a", attributes={"x": 2**63}), "does not fit in 64 bits"),
        (lambda: Device("a", attributes={"x": "é" * 33}), "limit of 64 bytes"),
        (lambda: Device("a", attributes={f"x{n}": n for n in range(33)}), "the limit is 32"),
        (lambda: Device("a", attributes=["x"]), "attributes must be a mapping"),
        (lambda: Device("a", capacity={"memory": "8GB"}), "device a: the capacity memory: "),
        (lambda: Device("a", capacity={"memory": None}), "device a: the capacity memory: "),
        (lambda: Device("a", capacity={"memory": -1}), "must not be negative"),
        (lambda: Device("a", healthy="no"), "healthy must be a bool"),
        (lambda: Device("a", consumes={"card": {}}), "must be a CounterSet"),
        (lambda: Device("a", consumes={CARD: {"cores": 1}}), "counters that card has: memory"),
        (lambda: CounterSet("card", {}), "needs 1 to 32 counters"),
        (lambda: Version("1.2"), "not a semantic version"),
        (lambda: Version("1.02.0"), "not a semantic version"),
        (lambda: index(Device("a")), "must give a list of Device"),
        (lambda: index(["a"]), "must list only Device"),
        (
            lambda: index(
                Device(f"d{n}", consumes={CounterSet("s", {"c": n}): {"c": 1}}) for n in (1, 2)
            ),
            "two different counter sets are named s",
        ),
    ],
)
def test_what_the_api_server_would_refuse_is_refused_where_it_is_written(make, complaint):
    with pytest.raises(UsageError, match=complaint):
        make()


def test_a_device_is_published_with_typed_attributes_and_canonical_amounts():
    device = Device(
        "a",
        attributes={"ok": False, "n": 0, "example.com/s": "", "v": Version("1.0.0-rc.1")},
        capacity={"memory": "1.5Gi"},
        consumes={CARD: {"memory": "4096Mi"}},
        shared=True,
        data=object(),
    )
    published = {
        "name": "a",
        "attributes": {
            "ok": {"bool": False},
            "n": {"int": 0},
            "example.com/s": {"string": ""},
            "v": {"version": "1.0.0-rc.1"},
        },
        "capacity": {"memory": {"value": "1536Mi"}},
        "consumesCounters": [{"counterSet": "card", "counters": {"memory": {"value": "4Gi"}}}],
        "allowMultipleAllocations": True,
    }
    assert contents([device]) == [
        {"sharedCounters": [{"name": "card", "counters": {"memory": {"value": "8Gi"}}}]},
        {"devices": [published]},
    ]


def consumers(sources):
    sets = [CounterSet(f"s{n}", {"c": 1}) for n in range(20)]
    return [
        Device(f"d{n}", consumes={sets[s]: {"c": 1} for s in used})
        for n, used in enumerate(sources)
    ]


@given(st.integers(0, 300), st.integers(0, 20))
def test_every_device_and_counter_set_is_in_one_slice_within_the_limits(count, sets):
    devices = consumers([n % sets] if sets else [] for n in range(count))
    slices = contents(devices)
    assert [d["name"] for s in slices for d in s.get("devices", ())] == [d.name for d in devices]
    assert sum(len(s.get("sharedCounters", ())) for s in slices) == min(count, sets)
    for content in slices:
        assert len(content) <= 1
        assert len(content.get("devices", ())) <= (64 if sets else 128)
        assert len(content.get("sharedCounters", ())) <= 8


@given(st.lists(st.sets(st.integers(0, 8), max_size=2), max_size=12))
def test_inline_counters_are_defined_once_and_beside_their_consumers(sources):
    slices = contents(consumers(sources), inline_counters=True)
    defined = [[each["name"] for each in s.get("sharedCounters", ())] for s in slices]
    assert sum(map(len, defined)) == len(set().union(*sources))
    assert sum(len(s.get("devices", ())) for s in slices) == len(sources)
    for content, names in zip(slices, defined, strict=True):
        for device in content.get("devices", ()):
            assert all(use["counterSet"] in names for use in device.get("consumesCounters", ()))


def test_an_unhealthy_device_changes_only_its_own_slice():
    devices = [Device(f"d{n}") for n in range(300)]
    before, after = contents(devices), contents([Device("d0", healthy=False), *devices[1:]])
    assert (before[0]["devices"][1:], before[1:]) == (after[0]["devices"], after[1:])


def test_slice_names_are_valid_and_tell_drivers_and_nodes_apart():
    check_subdomain("name", slice_name("d" * 63, "n" * 159 + "." + "n" * 93, 10**5))
    assert slice_name("a-b", "c", 0) != slice_name("a", "b-c", 0)


def stored(name, content, generation=5, count=2):
    pool = {"generation": generation, "resourceSliceCount": count}
    return {"metadata": {"name": name}, "spec": {"pool": pool, "devices": [{"name": content}]}}


@pytest.mark.parametrize(
    ("existing", "expected"),
    [
        ([], Plan(4, ("a", "b"))),
        ([stored("a", 1), stored("b", 2)], Plan(5)),
        ([stored("a", 1), stored("b", 9)], Plan(5, ("b",))),
        ([stored("a", 9), stored("b", 9)], Plan(6, ("a", "b"))),
        ([stored("a", 1)], Plan(6, ("a", "b"))),
        ([stored("a", 1), stored("b", 2, generation=4)], Plan(5, ("b",))),
        ([stored("a", 1), stored("b", 2), stored("c", 3, generation=4)], Plan(5, (), ("c",))),
        ([stored("a", 1), stored("b", 2), stored("c", 3)], Plan(6, ("a", "b"), ("c",))),
    ],
)
def test_the_generation_rises_unless_one_write_is_enough(existing, expected):
    wanted = {"a": {"devices": [{"name": 1}]}, "b": {"devices": [{"name": 2}]}}
    assert plan(wanted, existing, last_generation=3) == expected


@pytest.mark.parametrize("inline", [True, False])
@pytest.mark.parametrize(("unhealthy", "left"), [(0, "8Gi"), (1, "5Gi"), (3, "0")])
def test_unhealthy_devices_count_as_held_unless_more_is_known(inline, unhealthy, left):
    uses = {CARD: {"memory": "3Gi"}}
    devices = [Device(f"d{n}", consumes=uses, healthy=n >= unhealthy) for n in range(3)]

    def memory(**known):
        (card,) = contents(devices, inline_counters=inline, **known)[0]["sharedCounters"]
        return card["counters"]["memory"]["value"]

    assert (memory(), memory(withheld={})) == (left, "8Gi")
