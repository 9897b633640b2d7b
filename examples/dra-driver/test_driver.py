"""Run with `python -m pytest` in this folder."""

from pathlib import Path

import driver
import pytest

from kubeletkit.core import KubeletKitError

pytest_plugins = ["kubeletkit.testing"]

WIDGETS = "widgets.example.com"


@pytest.fixture(autouse=True)
def widgets(kubelet, monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "SCRATCH", tmp_path)
    kubelet.start(driver.Widgets())


def test_each_slot_has_a_widget(kubelet):
    assert [d.attributes["slot"] for d in kubelet.devices(WIDGETS).values()] == [0, 1, 2, 3]


def test_a_container_gets_its_widget_in_the_mode_that_it_asks_for(kubelet):
    claim = kubelet.prepare(WIDGETS, "widget-2", config={"mode": "fast"})
    assert claim.env == {"WIDGET_2_MODE": "fast"}
    assert [node.path for node in claim.device_nodes] == ["/dev/widget2"]


def test_an_unknown_mode_is_refused(kubelet):
    with pytest.raises(KubeletKitError, match=r"invalid configuration.*mode"):
        kubelet.prepare(WIDGETS, "widget-0", config={"mode": "reckless"})


def test_the_scratch_folder_outlasts_a_reboot_and_goes_with_the_claim(kubelet):
    claim = kubelet.prepare(WIDGETS, "widget-0")
    notes = Path(claim.mounts[0].host_path, "notes")
    notes.write_text("kept")
    kubelet.reboot(driver.Widgets())
    assert notes.read_text() == "kept"
    kubelet.unprepare(claim)
    assert not notes.parent.exists()
