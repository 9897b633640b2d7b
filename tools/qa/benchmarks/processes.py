"""Measurements of whole processes."""

import asyncio
import os
import sys
import time
from pathlib import Path

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.linux.processes import stat_field

KUBELETKIT = ("-m", "kubeletkit.cli")


def memory(pid: int | None) -> float:
    """Resident megabytes."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmRSS:")[2].split()[0]) / 1024


def cpu_time(pid: int | None) -> float:
    """Seconds that the process itself has used, in all its threads."""
    assert pid
    return (stat_field(pid, 14) + stat_field(pid, 15)) / os.sysconf("SC_CLK_TCK")


async def python_time(*arguments: object) -> float:
    """The milliseconds that `python ARGUMENTS...` takes to succeed."""
    began = time.perf_counter()
    await run(sys.executable, *arguments)
    return since(began)


async def run(*command: object) -> None:
    process = await asyncio.create_subprocess_exec(
        *map(str, command), stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.STDOUT
    )
    output, _ = await process.communicate()
    if process.returncode:
        raise KubeletKitError(f"{command} failed:\n{output.decode()[-4000:]}")


def since(began: float) -> float:
    return (time.perf_counter() - began) * 1000
