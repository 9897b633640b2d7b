"""Plays the kubelet's part against the plugin, over real sockets."""

import asyncio
import tempfile
import unittest

import grpc
from widgets import Widgets

from kubeletkit.core import KubeletPaths
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2, api_pb2_grpc


class Kubelet(api_pb2_grpc.RegistrationServicer):
    def __init__(self):
        self.registrations = asyncio.Queue()

    async def Register(self, request, context):
        self.registrations.put_nowait(request)
        return api_pb2.Empty()


class WidgetsTest(unittest.IsolatedAsyncioTestCase):
    async def asyncSetUp(self):
        # Bazel's own temporary folder is too deep for a socket's path.
        paths = KubeletPaths(self.enterContext(tempfile.TemporaryDirectory(dir="/tmp")))
        paths.device_plugins.mkdir()

        kubelet, server = Kubelet(), grpc.aio.server()
        api_pb2_grpc.add_RegistrationServicer_to_server(kubelet, server)
        server.add_insecure_port(f"unix:{paths.kubelet_socket}")
        await server.start()
        self.addAsyncCleanup(server.stop, None)

        await self.enterAsyncContext(Widgets().serve(paths=paths))
        self.registration = await kubelet.registrations.get()
        channel = grpc.aio.insecure_channel(
            f"unix:{paths.device_plugins / self.registration.endpoint}"
        )
        self.plugin = api_pb2_grpc.DevicePluginStub(await self.enterAsyncContext(channel))

    async def test_offers_two_healthy_widgets(self):
        listed = await self.plugin.ListAndWatch(api_pb2.Empty()).read()

        assert self.registration.resource_name == "example.com/widget"
        assert {d.ID: d.health for d in listed.devices} == {"w0": "Healthy", "w1": "Healthy"}

    async def test_a_container_learns_which_widget_it_got(self):
        request = api_pb2.AllocateRequest(container_requests=[{"devices_ids": ["w1"]}])

        (container,) = (await self.plugin.Allocate(request)).container_responses

        assert dict(container.envs) == {"WIDGETS": "w1"}


if __name__ == "__main__":
    unittest.main()
