"""Drivers that really make something for a claim, and a program in which they get killed.

Its arguments are the kubelet's root and the driver's class. For each line `N` on stdin, it forks a
driver that dies by SIGKILL just before its Nth step, a step being any change to a file.
"""

import asyncio
import contextlib
import itertools
import os
import signal
import sys
from pathlib import Path

from kubeletkit.core import KubeletPaths
from kubeletkit.dra import ContainerEdits, CounterSet, Device, Driver, _serving  # noqa: F401 - before forking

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


class Cards(Driver):
    """Two cards of four quarters, whole and in parts. Each hook is noted in `folder/events`.

    The link `folder/faults` names the devices that are unhealthy (`-name`) or not listed (`!name`).
    """

    name = "widgets.example.com"
    serialize = False

    def __init__(self, folder):
        self.folder = folder

    async def devices(self):
        while True:
            faults = str((self.folder / "faults").readlink()).split()
            yield [
                Device(name, healthy=f"-{name}" not in faults, **fields)
                for name, fields in self._all()
                if f"!{name}" not in faults
            ]
            await asyncio.sleep(0.01)

    def _all(self):
        for card in "ab":
            counters = CounterSet(card, {"memory": "4Gi"})
            for part, size in ("whole", "4Gi"), ("big", "3Gi"), ("half", "2Gi"), ("bit", "1024Mi"):
                consumes = {counters: {"memory": size}}
                yield f"{card}-{part}", {"consumes": consumes, "shared": part == "bit"}
        yield "plain", {}

    def prepare(self, claim):
        self._note("takes", claim)
        if claim.name.endswith("flaky"):
            raise OSError("halfway")

    def unprepare(self, claim):
        self._note("frees", claim)

    def _note(self, event, claim):
        devices = [device.name for device in claim.devices if not device.admin_access]
        with (self.folder / "events").open("a") as events:
            print(event, claim.name, *devices, file=events)


async def live(root, kind, fatal_step):
    steps = itertools.count(1)
    paths = KubeletPaths(root, cdi=root / "cdi")

    def audit(event, arguments):
        ours = event == "fcntl.flock" or (arguments and str(arguments[0]).startswith(str(root)))
        if armed and event in STEPS and ours and next(steps) == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)

    armed = False
    sys.addaudithook(audit)
    driver = kind(root / "made")
    delay = 0 if kind is Cards else None
    async with driver.serve(
        paths=paths, node_name="node-1", kubeconfig=root / "kubeconfig", orphan_delay=delay
    ):
        armed = True
        print(os.getpid(), flush=True)
        await asyncio.sleep(120)


@contextlib.asynccontextmanager
async def program(root, kind):
    """Run this file, with pipes for its stdin and stdout."""
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
    parent = await asyncio.create_subprocess_exec(
        sys.executable, __file__, root, kind.__name__, env=environment, process_group=0, **pipes
    )
    try:
        yield parent
    finally:
        os.killpg(parent.pid, signal.SIGKILL)
        await parent.wait()


if __name__ == "__main__":
    for line in sys.stdin:
        if not os.fork():
            try:
                asyncio.run(live(Path(sys.argv[1]), globals()[sys.argv[2]], int(line)))
            finally:
                os._exit(1)
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
