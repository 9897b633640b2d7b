"""The plugin of the DP cases. A container gets a file `/tmp/<ID>`, and SERVED_BY names this pod."""

import argparse
import contextlib
import os
import shutil
from collections.abc import AsyncIterator, Sequence

from kubeletkit.core import KubeletKitError, KubeletPaths
from kubeletkit.e2e.programs.bare_plugin import BarePlugin
from kubeletkit.internal.cdi import ContainerEdits, DeviceNode
from kubeletkit.internal.cdi.files import write_spec
from kubeletkit.internal.cdi.spec import Spec
from kubeletkit.internal.tasks import service
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2


@contextlib.asynccontextmanager
async def sample(args: argparse.Namespace) -> AsyncIterator[None]:
    paths = KubeletPaths()
    # A folder that has the same path here and on the node, which the node's /tmp would not have.
    files = paths.device_plugins / f"e2e-{os.environ['POD_UID']}"

    def allocate(ids: Sequence[str]) -> api_pb2.ContainerAllocateResponse:
        reply = api_pb2.ContainerAllocateResponse(envs={"SERVED_BY": os.environ["POD_NAME"]})
        for id in ids:
            (files / id).touch()
            reply.mounts.add(container_path=f"/tmp/{id}", host_path=str(files / id))
            if args.cdi:
                reply.cdi_devices.add(name=f"{args.resource}=CDI-{id}")
        return reply

    ids = args.ids or [f"{number:063}" for number in range(args.count)]
    plugin = BarePlugin(
        args.resource,
        dict.fromkeys(ids, True),
        allocate,
        options_error=args.fail_options,
        log=print,
    )
    async with contextlib.AsyncExitStack() as stack:
        files.mkdir()
        stack.callback(shutil.rmtree, files)
        if args.cdi:
            spec = Spec(args.resource, {f"CDI-{id}": _cdi_edits(id) for id in ids})
            stack.callback(write_spec(paths.cdi, spec).unlink, missing_ok=True)
        socket = await stack.enter_async_context(plugin.serving(paths.device_plugins))
        try:
            await plugin.register(socket)
            print("Register succeeded")
        except KubeletKitError as error:
            print(f"Register failed: {error}")
        yield


def _cdi_edits(id: str) -> ContainerEdits:
    # /dev/null under another name: making a new device node would need root.
    node = DeviceNode(f"/tmp/CDI-{id}", host_path="/dev/null")
    return ContainerEdits(env={"CDI_DEVICE": f"CDI-{id}"}, device_nodes=[node])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("resource")
    parser.add_argument("ids", nargs="*")
    parser.add_argument("--count", type=int, default=0, help="offer this many long IDs instead")
    parser.add_argument("--cdi", action="store_true", help="also give each device through CDI")
    parser.add_argument("--fail-options", default="", help="GetDevicePluginOptions' error")
    service.run(sample(parser.parse_args()))
