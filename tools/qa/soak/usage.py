"""What the long-lived processes use, and whether it grows."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from kubeletkit.internal.kube import url
from tools.qa.soak.world import World

Usage = Mapping[tuple[str, str], int]
"""By process and measure."""

# Thread pools and connection pools fill up over time, to a bound. A leak grows with every pod,
# and a lap has hundreds.
_SLACK = {"memory in kB": 8192, "threads": 12, "descriptors": 16, "asyncio tasks": 16}


async def usage(world: World) -> Usage:
    pids = {name: world.cluster.pid(name) for name in ("node", "claim-controller")}
    pids |= {name: program.pid for name, program in world.programs.items()}
    found = {}
    for name, pid in pids.items():
        process = Path(f"/proc/{pid}")
        status = (process / "status").read_text()
        found[name, "memory in kB"] = int(status.partition("VmRSS:")[2].split()[0])
        found[name, "threads"] = len(list((process / "task").iterdir()))
        found[name, "descriptors"] = len(list((process / "fd").iterdir()))
    tasks = await world.client.text(
        url("nodes", None, world.cluster.node_name, "proxy/debug/tasks")
    )
    found["node", "asyncio tasks"] = len(tasks.splitlines())
    return found


def growth(first: Usage, last: Usage) -> Iterator[str]:
    for (process, measure), before in first.items():
        if last[process, measure] > before + _SLACK[measure]:
            yield f"{process}: {measure} grew from {before} to {last[process, measure]}"
