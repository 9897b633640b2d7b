"""What release 68e12c3 stored still opens whole. Those files are never rewritten."""

from kubeletkit.deviceplugin.host._config import HostResource, UsbMatch, load_config
from kubeletkit.deviceplugin.kubelet._pod_devices import PodDevices


def test_the_device_managers_checkpoint(released):
    pod_devices = PodDevices(released / "kubelet_internal_checkpoint")
    assert pod_devices.load() == ["example.com/widget"]
    [grant] = pod_devices.of_pod("0e425bd6-c48d-4c60-b07c-d329e8f4f343")
    assert (grant.container, grant.resource) == ("main", "example.com/widget")
    assert grant.devices == {"w0": None, "w1": (1,)}
    assert grant.reply.envs == {"WIDGETS": "w1,w0"}


def test_the_plugins_configuration(released):
    assert load_config(released / "host-devices.yaml") == [
        HostResource("example.com/fuse", paths=("/dev/fuse",), count=10),
        HostResource("example.com/serial", paths=("/dev/ttyUSB*", "/dev/ttyACM*")),
        HostResource("example.com/sound", paths=("/dev/snd/*",), together=True),
        HostResource("example.com/ftdi", usb=(UsbMatch("0403", "6001"),)),
    ]
