"""What the suites expect, against values that are written out, and nodes that fall short of it."""

import ast
import graphlib
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from kubeletkit.e2e import harness
from kubeletkit.e2e.harness import Case
from kubeletkit.e2e.harness.waiting import patience_factor
from kubeletkit.e2e.suites import _device_plugins
from kubeletkit.e2e.suites import _resize_expected as expected
from kubeletkit.e2e.suites._resize_cases import RESIZES, Size
from kubeletkit.e2e.suites._resize_checks import Subject, check_oom_score, manifest
from kubeletkit.e2e.suites._resize_pod_level_cases import POD_RESIZES
from kubeletkit.internal.cgroups import Cgroup

HARNESS = Path(harness.__file__).parent


def case_on(**target):
    target = SimpleNamespace(logs={}, lacks={}, **target)
    return Case(SimpleNamespace(name="n", client=AsyncMock(), hold_seconds=0, target=target), "T")


@pytest.mark.parametrize(
    ("cpu", "line", "curve"),
    [("0", 1, 1), ("0.02", 1, 6), ("0.1", 4, 17), ("1", 39, 100), ("2", 79, 174)],
)
def test_a_weight_is_one_of_the_two_that_runtimes_write(cpu, line, curve):
    files = expected.cgroup_files(2, {"cpu": Decimal(cpu)}, {})
    assert files["cpu.weight"] == [str(line), str(curve)]


@pytest.mark.parametrize(
    "wrong", [{"cpu.weight": "18"}, {"cpu.max": "20000 50000"}, {"memory.max": "max"}]
)
def test_one_wrong_cgroup_file_fails_the_case(tmp_path, wrong):
    def check(files):
        for file, text in files.items():
            (tmp_path / file).write_text(text + "\n")
        Subject(case, {}, manifest({})).check_cgroups({}, {"c1": Size("100m/200m", "20Mi")})

    case = SimpleNamespace(cgroup=lambda now, name: Cgroup({"": tmp_path}))
    check({"cpu.weight": "17", "cpu.max": "20000 100000", "memory.max": "20971520"})
    with pytest.raises(AssertionError, match=f"{next(iter(wrong))} of c1 is"):
        check(wrong)


def test_a_patch_holds_only_what_changes():
    old = manifest({"a": Size("1m/2m"), "b": Size("1m")})
    new = manifest({"a": Size("3m/-"), "b": Size("1m")})
    assert expected.two_way_patch(old, new)["spec"] == {
        "$setElementOrder/containers": [{"name": "a"}, {"name": "b"}],
        "containers": [{"name": "a", "resources": {"requests": {"cpu": "3m"}, "limits": None}}],
    }


@pytest.mark.parametrize(
    ("capabilities", "users", "lowest"),
    [("1ffffffffff", 2**32 - 1, -1000), ("1fffeffffff", 2**32 - 1, 200), ("1ffffffffff", 1, 200)],
)
def test_only_a_capability_of_the_first_user_namespace_lowers_a_score(
    tmp_path, capabilities, users, lowest
):
    (tmp_path / "status").write_text(f"CapPrm:\t0\nCapEff:\t{capabilities}\nCapBnd:\t0\n")
    (tmp_path / "uid_map").write_text(f"  0  0 {users}\n")
    (tmp_path / "oom_score_adj").write_text("200\n")
    assert expected.lowest_oom_score(tmp_path) == lowest


@pytest.mark.parametrize(
    ("lowest", "score", "verdict"),
    [
        (-1000, -997, "PASS"),
        (-1000, 0, "FAIL"),
        (200, 200, "PASS"),
        (200, 201, "FAIL"),
        (200, 0, "FAIL"),
        (None, -997, "PASS"),
        (None, 0, "PART"),
        (None, -998, "FAIL"),
    ],
)
async def test_a_score_must_be_as_low_as_the_node_may_set(monkeypatch, lowest, score, verdict):
    case = case_on(runtime_pid=lambda: lowest and 77)
    case.exec = AsyncMock(return_value=f"{score}\n")
    monkeypatch.setattr(expected, "lowest_oom_score", {Path("/proc/77"): lowest}.get)
    try:
        await check_oom_score(case, "c1", -997)
        found = "PART" if case.unchecked else "PASS"
    except AssertionError:
        found = "FAIL"
    assert found == verdict


@pytest.mark.parametrize("version", ["list", "list_v1alpha1"])
async def test_only_somebody_elses_cluster_may_list_a_pod_before_dp(monkeypatch, version):
    api, case = AsyncMock(), case_on(temporary=False)
    api.list.return_value.pod_resources = api.list_v1alpha1.return_value.pod_resources = []
    getattr(api, version).return_value.pod_resources = [SimpleNamespace(namespace="a", name="b")]
    case.client.list.return_value = [{"metadata": {"namespace": "a", "name": "b"}}]
    monkeypatch.setattr(_device_plugins.Api, "open", AsyncMock(return_value=api))
    patience_factor.set(1e-9)
    await _device_plugins.no_stale_pods_are_listed(case)
    case.node.target.temporary = True
    with pytest.raises(AssertionError, match="it shows"):
        await _device_plugins.no_stale_pods_are_listed(case)


def imports(file):
    """Each imported name in full, wherever its statement is."""
    nodes = [node for node in ast.walk(ast.parse(file.read_text())) if hasattr(node, "module")]
    return {f"{node.module}.{alias.name}" for node in nodes for alias in node.names}


def test_the_harness_has_no_import_cycle():
    graph = {
        file.stem: {name.split(".")[3] for name in imports(file) if ".harness." in name}
        for file in HARNESS.glob("[a-z]*.py")
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("api") < order.index("case") < order.index("scenario")


def test_the_suites_borrow_no_logic_from_what_they_judge():
    used = {name for file in HARNESS.with_name("suites").glob("*.py") for name in imports(file)}
    plumbing = ("e2e.", "proto.", "internal.rpc.", "internal.tasks.", "core.KubeletKitError")
    ours = {name.partition(".")[2] for name in used if name.startswith("kubeletkit.")}
    assert {name for name in ours if not name.startswith(plumbing)} == {
        *(f"internal.model.{accessor}" for accessor in ("Json", "name", "namespace", "uid")),
        # The subject of two PR-X cases.
        "podresources.AsyncClient",
        "podresources.Event",
    }


def test_a_pods_cgroup_has_its_own_values_or_else_the_most_that_runs_at_once():
    def cpu(request, limit=None):
        return {"cpu": request}, {"cpu": limit} if limit else {}

    assert expected.pod_requirements([cpu(1, 2), cpu(2, 4)], [cpu(5, 5)]) == cpu(5, 6)
    assert expected.pod_requirements([cpu(1, 2), cpu(2)]) == cpu(3)
    assert expected.pod_requirements([cpu(1, 2)], own=cpu(7)) == cpu(7, 2)
    assert expected.pod_requirements([({}, {})], own=cpu(7, 8)) == cpu(7, 8)


def test_a_container_inherits_only_the_limits_that_it_lacks():
    files = expected.container_files(2, ({}, {"memory": 2**20}), {"cpu": 2, "memory": 2**30})
    assert (files["cpu.max"][0], files["memory.max"]) == ("200000 100000", ["1048576"])


def test_only_rows_that_must_lower_a_memory_limit_are_skipped_before_1_34():
    assert [row.id for row in RESIZES if row.needs] == ["RS-M1", "RS-M2", "RS-X1"]


def test_the_pod_level_rows_restart_only_containers_that_inherit_a_limit():
    assert [row.id for row in POD_RESIZES] == [f"RS-P{n:02}" for n in range(1, 69)]
    restarting = [row.id for row in POD_RESIZES if row.restarted]
    assert restarting == ["RS-P18", "RS-P23", "RS-P29", "RS-P30", "RS-P35", "RS-P36"]
