from dataclasses import replace

from kubeletkit.machine.config import ResourceConfig
from kubeletkit.machine.hardware import simulate
from kubeletkit.node._cm.cpus import Cpus
from kubeletkit.podresources.numa import numa_node_of_cpus

STATIC = ResourceConfig(cpu_manager_policy="static", reserved_system_cpus=frozenset({1}))


def test_a_simulated_machine_is_made_known_until_a_real_one_follows(tmp_path, caplog):
    sysfs = tmp_path / "sys"
    for node, cpus in enumerate(["0,2", "1,3,4"]):
        folder = sysfs / f"devices/system/node/node{node}"
        folder.mkdir(parents=True)
        (folder / "cpulist").write_text(f"{cpus}\n")
    machine = simulate("2x2x1")
    Cpus(machine, STATIC, tmp_path)
    assert "accounted, not applied" in caplog.text
    assert numa_node_of_cpus(tmp_path, sysfs) == {0: 0, 1: 0, 2: 1, 3: 1}
    Cpus(replace(machine, simulated=False), STATIC, tmp_path)
    assert numa_node_of_cpus(tmp_path, sysfs) == {0: 0, 2: 0, 1: 1, 3: 1, 4: 1}
