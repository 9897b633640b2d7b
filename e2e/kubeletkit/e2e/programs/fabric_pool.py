"""The publisher of the scenarios' network pool, `fabric`, which has the one device `channel`.

It prints `connected KEY to NODE` and `disconnected KEY` for what it would do to real hardware.
While there is a file /tmp/slow, `attach` waits. A file /tmp/refuse fails it, once. SIGUSR1 ends the
process as SIGKILL would, which a container's first process cannot be sent from inside.
"""

import argparse
import logging
import os
import secrets
import signal
import time
from pathlib import Path

from kubeletkit.dra import AllocatedDevice, Claim, Device, DeviceStatus, NetworkPool

KILLED = 128 + signal.SIGKILL
STEPS = ("attaching", "connected", "attached", "detaching", "disconnected")


class Passive(NetworkPool):
    name = "fabric"

    def __init__(self, options: argparse.Namespace) -> None:
        self.driver = options.driver
        self.nodes = options.only and {"kubernetes.io/hostname": options.only}
        self.binds_to_node = options.binds_to_node
        self._last_step = options.die_when

    def devices(self) -> list[Device]:
        return [Device("channel", attributes={"id": "channel", "speed": 400})]


class Attaching(Passive):
    def attach(self, claim: Claim) -> dict[AllocatedDevice, DeviceStatus]:
        self.reach("attaching")
        while Path("/tmp/slow").exists():
            time.sleep(0.1)
        if (refusal := Path("/tmp/refuse")).exists():
            refusal.unlink()
            raise ConnectionError("the switch is busy")
        key = claim.state["key"] = secrets.token_hex(4)
        self.reach("connected", f"{key} to {claim.node or 'all'}")
        return dict.fromkeys(claim.devices, DeviceStatus(data={"key": key}))

    def detach(self, claim: Claim) -> None:
        self.reach("detaching")
        if key := claim.state.get("key"):
            self.reach("disconnected", key)

    def reach(self, step: str, detail: str = "") -> None:
        print(f"> {step} {detail}".rstrip(), flush=True)
        if step == self._last_step:
            os._exit(KILLED)

    def filter(self, record: logging.LogRecord) -> bool:
        """No hook runs between storing a success and telling the scheduler, but the log does."""
        if record.getMessage().startswith("attached "):
            self.reach("attached")
        return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("driver")
    parser.add_argument("--passive", action="store_true", help="have no attach and detach")
    parser.add_argument("--only", metavar="NODE", help="the one node that reaches the pool")
    parser.add_argument("--binds-to-node", action="store_true")
    parser.add_argument("--die-when", choices=STEPS)
    options = parser.parse_args()
    signal.signal(signal.SIGUSR1, lambda *_: os._exit(KILLED))
    pool = (Passive if options.passive else Attaching)(options)
    if isinstance(pool, Attaching):
        logging.getLogger("kubeletkit.dra._attacher").addFilter(pool)
    pool.run()
