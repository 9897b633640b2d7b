"""Stands between the kubelet and containerd: `python -m kubeletkit.cluster._cri_proxy FOLDER NODE`.

It relays most calls as bytes. It answers PullImage itself. To CreateContainer it adds what
containerd cannot know: the host image's binds, and the CDI devices that releases before 1.7
silently ignore. A third argument names a simulated machine, which needs further edits.
"""

import asyncio
import functools
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

import grpc

from kubeletkit.cluster import _containerd
from kubeletkit.cluster._components.kubelet import PAUSE_IMAGE, KubeletNode
from kubeletkit.cluster._components.nodes import node_named
from kubeletkit.cluster._cri_proxy import edits, simulation
from kubeletkit.cluster._cri_proxy.pulls import ImagePuller
from kubeletkit.cluster.folder import Folder
from kubeletkit.cluster.record import Setup
from kubeletkit.core import KubeletKitError
from kubeletkit.internal import rpc
from kubeletkit.internal.cdi import CdiError
from kubeletkit.internal.cdi.files import resolve
from kubeletkit.internal.tasks.program import until_signalled
from kubeletkit.machine import sysfs

_CREATE_CONTAINER = "/runtime.v1.RuntimeService/CreateContainer"
_UPDATE_CONTAINER = "/runtime.v1.RuntimeService/UpdateContainerResources"
_PULL_IMAGE = "/runtime.v1.ImageService/PullImage"
_MAX_MESSAGE = 16 << 20  # The kubelet's and containerd's own limit.
_CDI_FOLDERS = (Path("/etc/cdi"), Path("/var/run/cdi"))


class Relay(grpc.GenericRpcHandler):
    """Passes any call on. On the wire, a single answer is a stream of one."""

    def __init__(
        self,
        runtime: grpc.aio.Channel,
        edit: Callable[[bytes], bytes],
        pull: Callable[[bytes], Awaitable[bytes]] | None = None,
        further: Mapping[str, Callable[[bytes], bytes]] | None = None,
    ) -> None:
        self._runtime = runtime
        self._edit = edit
        self._pull = pull
        self._further = further or {}

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any]":
        return grpc.unary_stream_rpc_method_handler(functools.partial(self._relay, details.method))

    async def _relay(
        self, method: str, request: bytes, context: "grpc.aio.ServicerContext[bytes, bytes]"
    ) -> AsyncIterator[bytes]:
        try:
            if method == _PULL_IMAGE and self._pull:
                yield await self._pull(request)
                return
            if method == _CREATE_CONTAINER:
                request = self._edit(request)
            if further := self._further.get(method):
                request = further(request)
            call: Any = self._runtime.unary_stream(method)
            async for answer in call(request, timeout=context.time_remaining()):
                yield answer
        except CdiError as error:
            await context.abort(grpc.StatusCode.UNKNOWN, f"CDI device injection failed: {error}")
        except (KubeletKitError, OSError) as error:
            await context.abort(grpc.StatusCode.UNKNOWN, str(error))
        except grpc.aio.AioRpcError as error:
            await context.abort(error.code(), error.details() or "")


async def main(setup: Setup, name: str, machine: str | None = None) -> None:
    node = node_named(setup, name)
    assert isinstance(node, KubeletNode)
    simulation.prepare(machine, node.folder.paths.root)
    simulating: dict[str, Callable[[bytes], bytes]] = {
        _CREATE_CONTAINER: functools.partial(simulation.create_container, shown=sysfs.shown()),
        _UPDATE_CONTAINER: simulation.update_container,
    }
    edit = functools.partial(
        edits.edit,
        binds_of=await _containerd.install(
            node.import_command(setup), node.folder.images, PAUSE_IMAGE
        ),
        resolve=lambda names: resolve(names, _CDI_FOLDERS),
    )
    async with rpc.channel(node.containerd_socket, max_message=_MAX_MESSAGE) as runtime:
        puller = ImagePuller(
            runtime=runtime,
            import_command=node.import_command(setup),
            folder=node.folder.images,
            socket=setup.folder.pull_socket,
            kubeconfig=node.folder.pki / "node.kubeconfig",
        )
        relay = Relay(runtime, edit, puller.pull_image, simulating if machine else None)
        async with rpc.serve(
            node.proxy_socket,
            lambda server: server.add_generic_rpc_handlers([relay]),
            max_message=_MAX_MESSAGE,
        ):
            await until_signalled()


if __name__ == "__main__":
    try:
        asyncio.run(main(Setup.read(Folder(Path(sys.argv[1]))), *sys.argv[2:]))
    except KubeletKitError as error:
        sys.exit(str(error))
