"""The node's command line. Flags that a kubelet has too carry its names."""

import argparse
import asyncio
import sys
from pathlib import Path

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.tasks import Tasks
from kubeletkit.internal.tasks.program import log_to_stderr, until_signalled
from kubeletkit.node._node import NodeOptions, running_node


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m kubeletkit.node",
        description="The built-in test node. `kubeletkit cluster up` starts it in namespaces of "
        "its own; on its own it would take over the standard kubelet paths.",
    )
    add = parser.add_argument
    add("--kubeconfig", type=Path, required=True)
    add("--config", type=Path, required=True, help="a KubeletConfiguration file")
    add("--hostname-override", dest="name", required=True, help="the Node's name")
    add("--node-ip", dest="ip", required=True, help="the address that the Node advertises")
    add("--image-dir", type=Path, required=True)
    add("--pull-socket", type=Path, help="where to ask for images; without it, none is pulled")
    add("--programs", type=Path, required=True, help="the folder that holds crun and conmon")
    add("--machine", help="hardware to simulate: a shape, a shipped name or a file")
    add("--network", type=Path, metavar="FILE", help="how pods get addresses: a NetworkConfig")
    add("--root-dir", type=Path, default=Path("/var/lib/kubelet"))
    add("--runtime-dir", type=Path, default=Path("/run/kubeletkit"), help="emptied by a reboot")
    options = NodeOptions(**vars(parser.parse_args()))
    log_to_stderr()
    try:
        asyncio.run(_run(options))
    except (KubeletKitError, OSError) as error:
        sys.exit(f"the node cannot run: {error}")


async def _run(options: NodeOptions) -> None:
    async def serve() -> None:
        async with running_node(options):
            await asyncio.Event().wait()

    # In a task, so that a signal also ends a start that is still waiting for the API server.
    async with Tasks() as tasks:
        tasks.spawn(serve())
        await until_signalled()


if __name__ == "__main__":
    main()
