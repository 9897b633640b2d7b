"""What release 68e12c3 stored still opens whole. Those files are never rewritten."""

import shutil

from kubeletkit.dra import DeviceNode
from kubeletkit.dra.kubelet import ClaimRecord, PreparedDevice
from kubeletkit.dra.kubelet._claim_info import ClaimInfoCache
from kubeletkit.dra.kubelet._health import HealthInfoCache
from kubeletkit.internal.cdi.files import resolve

from .drivers import Widgets

DRIVER = "widgets.example.com"
CLAIM = "70ff70fc-eeb2-4756-aeb8-de16c4afe195"
CDI_NAME = f"k8s.{DRIVER}/claim={CLAIM}-0-widget-0"


def test_the_claim_managers_checkpoint(released):
    pod = "0e425bd6-c48d-4c60-b07c-d329e8f4f343"
    device = PreparedDevice(DRIVER, "kubeletkit", "widget-0", None, ("widget",), (CDI_NAME,))
    assert ClaimInfoCache(released / "dra_manager_state").of_pod(pod) == [
        ClaimRecord("default", "widget", CLAIM, (DRIVER,), frozenset([pod]), (device,))
    ]


def test_device_health(released):
    health = HealthInfoCache(released / "dra_health_state", lambda *_: None, clock=lambda: 0)
    assert health.of(DRIVER, ("kubeletkit", "widget-0")) == ("Healthy", "")
    assert health.of(DRIVER, ("kubeletkit", "widget-1")) == ("Unhealthy", "too hot")


def test_a_claims_cdi_file(released):
    edits = resolve([CDI_NAME], [released / "cdi"])
    assert edits.env == {"WIDGET": "widget-0"}
    assert list(edits.device_nodes) == [DeviceNode("/dev/widget", host_path="/dev/zero")]


async def test_a_prepared_claim_is_unprepared_with_its_state(node, released):
    journal = shutil.copytree(released / "claims", node.paths.plugins / DRIVER / "claims")
    driver = Widgets()
    driver.name = DRIVER
    async with node.calling(driver) as call:
        await call.unprepare("widget", uid=CLAIM)
    assert driver.calls == [("unprepare", "widget")]
    [claim] = driver.claims
    assert ([device.name for device in claim.devices], claim.state) == (["widget-0"], {"slot": 7})
    assert [*journal.iterdir(), *node.paths.cdi.iterdir()] == []
