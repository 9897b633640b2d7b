"""A driver that really makes something for a claim, and a program in which it gets killed.

For each line `N` on stdin, the program forks a driver that dies by SIGKILL just before its Nth
step of a call, a step being any change to a file.
"""

import asyncio
import itertools
import os
import signal
import sys
from pathlib import Path

from kubeletkit.core import KubeletPaths
from kubeletkit.dra import ContainerEdits, Device, Driver, _instance  # noqa: F401 - before forking

STEPS = {"open", "os.mkdir", "os.rename", "os.remove", "os.chmod", "fcntl.flock"}


class Partitions(Driver):
    """Its partitions have random names, so only `claim.state` can lead to one again."""

    name = "widgets.example.com"

    def __init__(self, folder):
        self.folder = folder

    def devices(self):
        return [Device("w0")]

    async def prepare(self, claim):
        for part in ("a", "b"):
            name = claim.state.setdefault(part, os.urandom(8).hex())
            (self.folder / name).write_text(part)
        return {claim.devices[0]: ContainerEdits(env=dict(claim.state))}

    async def unprepare(self, claim):
        for name in claim.state.values():
            (self.folder / name).unlink(missing_ok=True)


async def live(root, fatal_step):
    steps = itertools.count(1)
    paths = KubeletPaths(root, cdi=root / "cdi")

    def audit(event, arguments):
        ours = event == "fcntl.flock" or (arguments and str(arguments[0]).startswith(str(root)))
        if armed and event in STEPS and ours and next(steps) == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)

    armed = False
    sys.addaudithook(audit)
    driver = Partitions(root / "made")
    async with driver.serve(paths=paths, node_name="node-1", kubeconfig=root / "kubeconfig"):
        armed = True
        print(os.getpid(), flush=True)
        await asyncio.sleep(120)


if __name__ == "__main__":
    for line in sys.stdin:
        if not os.fork():
            try:
                asyncio.run(live(Path(sys.argv[1]), int(line)))
            finally:
                os._exit(1)
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
