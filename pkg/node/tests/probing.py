"""What the tests of probes and hooks share."""

import asyncio
from collections import defaultdict

from .harness import condition, until


def probe(action, **fields):
    """A string is a command. The fake API server takes periods that a real one would not."""
    handler = run(action) if isinstance(action, str) else action
    return {"periodSeconds": 0.01, "timeoutSeconds": 60, "failureThreshold": 1, **handler, **fields}


def run(command):
    return {"exec": {"command": [command]}}


class Commands:
    """Each command in a container hangs until the test answers it."""

    def __init__(self, node):
        self.hanging = defaultdict(list)
        node.runtime.on_exec = self._exec

    async def _exec(self, _container, command):
        answer = asyncio.get_running_loop().create_future()
        self.hanging[command[0]].append(answer)
        try:
            return await answer
        finally:
            self.hanging[command[0]].remove(answer)

    async def asked(self, command):
        return (await until(lambda: [a for a in self.hanging[command] if not a.done()]))[0]

    async def answer(self, command, *codes, output=b""):
        for code in codes:
            (await self.asked(command)).set_result((code, output))


def is_ready(node, name="p"):
    return condition(node.status(name), "Ready").get("status") == "True"


async def settled(node, name="p"):
    """Return once the status shows all that has happened to the pod so far."""
    generation = node.api.get("pods", name)["metadata"]["generation"] + 1
    node.api.patch("pods", name, {"metadata": {"generation": generation}})
    await until(lambda: node.status(name).get("observedGeneration") == generation)
