"""A publisher alone, and a card with partitions for it to offer."""

import contextlib
import itertools
from dataclasses import replace

from kubeletkit.dra import CounterSet, Device
from kubeletkit.dra._journal import Entry, Journal
from kubeletkit.dra._publisher import Publisher
from kubeletkit.dra._slices import Pool
from kubeletkit.internal.kube import connect
from kubeletkit.internal.tasks import Tasks

from .fakes import DRIVER, NODE, until

CARD = CounterSet("card", {"memory": "80Gi"})
WHOLE = Device("whole", consumes={CARD: {"memory": "80Gi"}})
LEFT, RIGHT = (Device(side, consumes={CARD: {"memory": "40Gi"}}) for side in ("left", "right"))
ALL = [WHOLE, LEFT, RIGHT]


def failed(device):
    return replace(device, healthy=False)


class Bench:
    """A publisher alone. `meddle(method, path)` may raise, or reply in the server's place."""

    def __init__(self, node):
        self.api = node.api
        self.journal = Journal(node.paths.plugins / DRIVER / "claims", DRIVER)
        self.meddle = lambda method, path: None
        self.requests = []
        self.claim_replies = 0
        self._kubeconfig = node.kubeconfig
        self._marks = itertools.count()

    @contextlib.asynccontextmanager
    async def publishing(self, devices):
        async with connect(self._kubeconfig) as self.client, Tasks() as tasks:
            send = self.client.request

            async def request(method, path, *args, **query):
                self.requests.append((method, path))
                reply = self.meddle(method, path)
                try:
                    return await send(method, path, *args, **query) if reply is None else reply
                finally:
                    self.claim_replies += "resourceclaims" in path

            self.client.request = request
            journal = Journal(self.journal.directory, DRIVER)
            self.publisher = Publisher(self.client, Pool(DRIVER, NODE), journal)
            self.publisher.offer(devices)
            tasks.spawn(self.publisher.run())
            yield self.publisher

    async def offer(self, *devices):
        """Returns what is on offer once this very list is published."""
        for _ in range(2):  # The second round knows that the first is stored.
            mark = f"mark-{next(self._marks)}"
            self.publisher.offer([*devices, Device(mark)])
            await until(lambda mark=mark: mark in (self.api.offered() or ()))
        return self.shown()

    def shown(self):
        """The card's memory, and then the partitions, in a complete pool."""
        if (offered := self.api.offered()) is None:
            return None
        sets = (
            s for each in self.api.slices.values() for s in each["spec"].get("sharedCounters", ())
        )
        memory = next((s["counters"]["memory"]["value"] for s in sets), None)
        return memory, *(name for name in offered if not name.startswith("mark"))

    async def shows(self, *expected):
        await until(lambda: self.shown() == expected)

    def prepare(self, device, *, recorded=True, **result):
        """What any instance's `prepare` leaves. The first release `recorded` only the claim."""
        entry = Entry(self.api.claim(devices=[{"device": device.name, **result}]))
        self.journal.save(
            "uid-c", entry.described(DRIVER, {device.name: device} if recorded else {})
        )

    async def asked_for_claim(self, times=1):
        await until(lambda: self.claim_replies >= times)

    def release(self):
        self.journal.remove("uid-c")
        del self.api.claims["c"]
