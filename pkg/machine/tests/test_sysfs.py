"""The made-up files of a simulated machine."""

import os
from dataclasses import replace

import pytest

from kubeletkit.dra import pci_attributes
from kubeletkit.machine import file, sysfs
from kubeletkit.machine.hardware import discover
from kubeletkit.machine.sysfs import tree

CPUINFO = "processor\t: 0\nmodel name\t: Host\nflags\t\t: sse avx\n\nprocessor\t: 1\n\n"
MEMINFO = "MemTotal:  1024 kB\nCached:  512 kB\nSwapTotal:  7 kB\nHugePages_Total:  0\n"


@pytest.fixture
def written(tmp_path):
    (tmp_path / "cpuinfo").write_text(CPUINFO)
    (tmp_path / "meminfo").write_text(MEMINFO)

    def write(spec):
        tree.write(file.load(spec), tmp_path / "tree", proc=tmp_path)
        return tmp_path / "tree"

    return write


def fields(text):
    return {k.strip(): v.strip() for k, _, v in (line.partition(":") for line in text.splitlines())}


@pytest.mark.parametrize("spec", ["3x3x1", "telco", "chiplets"])
def test_discovery_finds_the_machine_that_was_written(written, spec):
    machine = file.load(spec)
    found = discover(written(spec) / "sys", usable=range(1024))
    assert replace(found, memory=machine.memory, simulated=True, devices=machine.devices) == machine


def test_masks_are_words_of_32_cpus_as_the_kernel_writes_them(written):
    system = written("2x10x2") / "sys/devices/system"
    assert (system / "node/node1/cpumap").read_text() == "ff,c00ffc00\n"
    assert (system / "node/node1/cpu11/topology/thread_siblings").read_text() == "00,80000800\n"
    assert (system / "cpu/cpu31/topology/core_id").read_text() == "1\n"


def test_proc_has_the_machines_figures_and_the_hosts_flags(written):
    root = written("telco")
    processors = (root / "proc/cpuinfo").read_text().strip().split("\n\n")
    last, memory = fields(processors[-1]), fields((root / "proc/meminfo").read_text())
    assert len(processors) == 64
    assert [last[key] for key in ("processor", "physical id", "core id")] == ["63", "1", "15"]
    assert last["flags"] == "sse avx"
    assert (memory["MemTotal"], memory["SwapTotal"]) == (f"{128 * 2**20} kB", "7 kB")
    assert (memory["MemFree"], memory["Cached"]) == (f"{92 * 2**20} kB", "0 kB")
    assert (memory["HugePages_Total"], memory["Hugepagesize"]) == ("2048", "2048 kB")
    assert (root / "sys/kernel/mm/hugepages/hugepages-1048576kB/nr_hugepages").read_text() == "32\n"


def test_a_driver_finds_a_device_by_its_address(written):
    root = written("telco") / "sys"
    assert pci_attributes("0000:af:02.7", sysfs=root) == {
        "resource.kubernetes.io/pciBusID": "0000:af:02.7",
        "resource.kubernetes.io/pcieRoot": "pci0000:af",
        "resource.kubernetes.io/numaNode": 1,
    }
    device = root / "bus/pci/devices/0000:af:02.7"
    assert os.readlink(device) == "../../../devices/pci0000:af/0000:af:02.7"
    files = [(device / name).read_text() for name in ("vendor", "class", "local_cpulist")]
    assert files == ["0x8086\n", "0x020000\n", "16-31,48-63\n"]
    assert (device / "config").read_bytes()[:12].hex() == "868089180000000000000002"


def test_any_user_can_read_it_whatever_the_umask(written):
    before = os.umask(0o077)
    try:
        root = written("1x1x1")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in root.rglob("*")} == {0o444, 0o755}


def test_a_shape_leaves_the_hosts_memory_and_devices_and_needs_no_numa_in_the_kernel(
    written, tmp_path
):
    host = tmp_path / "host"
    for folder in ("sys/devices/system/cpu", "sys/kernel/mm", "sys/bus/pci", "proc/cpuinfo"):
        (host / folder).mkdir(parents=True)
    points = sysfs.mount_points(written("2x1x1"), host)
    assert points == [
        host / path for path in ("proc/cpuinfo", "sys/devices/system", "sys/kernel/mm")
    ]
