import json

import pytest

from kubeletkit.podresources import Claim, ClaimDevice, Container, Device, Memory, Pod, Resources
from kubeletkit.podresources.numa import (
    Cpu,
    cpu_topology,
    note_simulated_cpus,
    note_simulated_topology,
    numa_node_of_cpus,
)
from kubeletkit.podresources.report import Report

GPU, BLOCK = Device("e.io/gpu", "g0", (0, 1)), Memory("memory", 2**40, (0,))
CLAIM = Claim("c", "x", (ClaimDevice("d", "p", "a", "share", ("d/k=a",)),))
REPORT = Report(
    (Pod("p", "x", (Container("main", (GPU,), frozenset({1}), (BLOCK,), (CLAIM,)),)),),
    Resources((GPU,), frozenset({0, 1}), (BLOCK,)),
    (Cpu(0, 0, 0, 0, 0), Cpu(1)),
    topology_policy="restricted",
)


def test_a_report_reads_back_whole_even_with_the_keys_of_a_later_release():
    sent = json.loads(json.dumps(REPORT.to_json()))
    sent["pods"][0]["uid"] = "later"
    assert Report.from_json(sent | {"later": 1}) == REPORT


@pytest.mark.parametrize(
    ("reply", "complaint"),
    [
        ({"version": 2, "pods": []}, "version: is 2, and this kubeletkit reads 1"),
        ({"version": 1, "pods": [{"name": 3}]}, r"pods\[0\].name: expected a string"),
        ([], "expected an object"),
    ],
)
def test_another_version_or_shape_is_refused(reply, complaint):
    with pytest.raises(ValueError, match=complaint):
        Report.from_json(reply)


def test_cpus_are_placed_by_sysfs_unless_the_node_is_simulated(tmp_path):
    sysfs = tmp_path / "sys"
    for path, text in {
        "cpu/online": "0,2",
        "node/node1/cpulist": "0,2",
        "cpu/cpu0/topology/physical_package_id": "-1",
        "cpu/cpu2/topology/physical_package_id": "3",
        "cpu/cpu2/topology/thread_siblings_list": "0,2",
        "cpu/cpu2/cache/index3/id": "5",
    }.items():
        file = sysfs / "devices/system" / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")
    real, simulated = (Cpu(0, 1), Cpu(2, 1, 3, 0, 5)), (Cpu(0, 0, 0, 0, 0), Cpu(1, 1, 1, 1, 1))
    assert cpu_topology(tmp_path, sysfs) == real
    note_simulated_topology(tmp_path, simulated)
    assert cpu_topology(tmp_path, sysfs) == simulated
    assert numa_node_of_cpus(tmp_path, sysfs) == {0: 0, 1: 1}
    note_simulated_cpus(tmp_path, {4: {7}})
    assert cpu_topology(tmp_path, sysfs) == (Cpu(7, 4),)
    note_simulated_topology(tmp_path, ())
    assert cpu_topology(tmp_path, sysfs) == real
