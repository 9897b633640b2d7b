"""Tests the plugin against an in-process kubelet, over real sockets."""

import asyncio
import tempfile
import unittest

from widgets import Widgets

from kubeletkit.core import KubeletPaths
from kubeletkit.deviceplugin.kubelet import Counts, DeviceManager
from kubeletkit.testing import Kubelet


class WidgetsTest(unittest.TestCase):
    def setUp(self):
        self.kubelet = self.enterContext(Kubelet(timeout=30))
        self.kubelet.start(Widgets())

    def test_offers_two_healthy_widgets(self):
        self.kubelet.wait_for("example.com/widget", capacity=2, healthy=["w0", "w1"])

    def test_a_container_learns_which_widget_it_got(self):
        container = self.kubelet.allocate("example.com/widget")

        assert container.env == {"WIDGETS": container.devices[0]}


class OwnKubeletTest(unittest.IsolatedAsyncioTestCase):
    """The kubelet's side is a library too, for a node of your own."""

    async def test_a_device_manager_counts_the_widgets(self):
        # Bazel's own temporary folder is too deep for a socket's path.
        paths = KubeletPaths(self.enterContext(tempfile.TemporaryDirectory(dir="/tmp")))
        listed = asyncio.Queue()

        async with (
            DeviceManager(paths, on_list=listed.put_nowait) as manager,
            Widgets().serve(paths=paths),
        ):
            resource = await listed.get()
            assert manager.capacity()[resource] == Counts(capacity=2, allocatable=2)


if __name__ == "__main__":
    unittest.main()
