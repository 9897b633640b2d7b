"""Run with `python -m pytest` in this folder."""

import logging
from pathlib import Path

import driver
import pytest

from kubeletkit.core import UsageError

pytest_plugins = ["kubeletkit.testing"]

GPUS, NICS = "gpu.example.com", "nic.example.com"
ROOT = "resource.kubernetes.io/pcieRoot"


@pytest.fixture(autouse=True)
def machine(kubelet, monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "FAULTS", tmp_path)
    for provider in (driver.Gpus(), driver.Nics(), driver.Fabric()):
        kubelet.start(provider)


def test_each_nic_shares_its_pcie_root_with_two_cards(kubelet):
    cards = [d for d in kubelet.devices(GPUS).values() if d.attributes["type"] == "gpu"]
    root = kubelet.devices(NICS)["nic-1"].attributes[ROOT]
    assert [card.name for card in cards if card.attributes[ROOT] == root] == ["gpu-2", "gpu-3"]


def test_claims_take_turns_on_a_card_until_it_is_full(kubelet):
    first = kubelet.prepare(GPUS, "gpu-0", capacity={"percent": 30}, config={"timeSlice": "long"})
    second = kubelet.prepare(GPUS, "gpu-0", capacity={"percent": 50})
    assert first.env == {"GPU_0": "50% in long slices"}
    assert second.env == {"GPU_0": "50% in short slices"}
    with pytest.raises(UsageError, match="too little percent"):
        kubelet.prepare(GPUS, "gpu-0", capacity={"percent": 25})


def test_a_card_is_used_whole_or_in_halves(kubelet):
    halves = [kubelet.prepare(GPUS, half) for half in ("gpu-0a", "gpu-0b")]
    for half in halves:
        with pytest.raises(UsageError, match="counter memory of gpu-0"):
            kubelet.prepare(GPUS, "gpu-0")
        kubelet.unprepare(half)
    assert [node.path for node in kubelet.prepare(GPUS, "gpu-0").device_nodes] == ["/dev/gpu-0"]


def test_a_fault_taints_the_card_and_its_halves_and_shows_on_the_claim(kubelet):
    claim = kubelet.prepare(GPUS, "gpu-3a")
    kubelet.wait_for_status(claim, "gpu-3a", conditions={"Ready": True})
    (driver.FAULTS / "gpu-3").touch()
    kubelet.wait_for_status(claim, "gpu-3a", conditions={"Ready": False})
    kubelet.wait_for(GPUS, capacity=28, healthy=25)
    tainted = {name: d.taints for name, d in kubelet.devices(GPUS).items() if d.taints}
    assert tainted == dict.fromkeys(("gpu-3", "gpu-3a", "gpu-3b"), (driver.FAULTY,))


def test_a_nics_address_is_on_the_claim_and_in_a_file(kubelet):
    claim = kubelet.prepare(NICS, "nic-1")
    assert claim.status["nic-1"].network.ips == ("198.51.100.2/24",)
    assert "198.51.100.2/24" in Path(claim.mounts[0].host_path).read_text()


def test_a_domain_is_opened_once_and_closed_by_whichever_publisher_runs(kubelet, caplog):
    caplog.set_level(logging.INFO, "accelerator")
    claim = kubelet.prepare(GPUS, "fabric/channel-0", name="job")
    kubelet.restart_driver(driver.Fabric())
    kubelet.reboot(driver.Gpus())
    assert claim.env == {"FABRIC_DOMAIN": "default.job"}
    kubelet.unprepare(claim)
    assert caplog.messages == ["opening the domain default.job", "closing the domain default.job"]
