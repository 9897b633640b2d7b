"""How a cluster's processes are started, and how they report to each other."""

import asyncio
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT
from typing import Any

from kubeletkit.internal.text import printable

MAX_PACKET = 1 << 16
"""The most that the supervisor and a sandbox send each other at once."""

BEGIN = b"begin\n"
"""Tells the supervisor that the certificates, which are made while it loads, are there."""

LET_GO = b"let go\n"
"""Tells the supervisor that the cluster is to outlive the process that started it."""

# Nothing else is inherited: proxies, KUBECONFIG or ETCD_* would redirect a component.
_INHERITED = ("HOME", "LANG", "LC_", "LD_LIBRARY_PATH", "PATH", "PYTHON", "RUNFILES_", "TZ")


def encode(message: Mapping[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


def python(module: str, *arguments: object) -> tuple[str, ...]:
    """Returns the command that runs a module in the environment that started the cluster."""
    return (sys.executable, "-P", "-m", module, *map(str, arguments))


async def run(*command: str) -> tuple[int | None, str]:
    """Runs a program to its end. Returns its exit code and all that it wrote."""
    process = await asyncio.create_subprocess_exec(
        *command, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT
    )
    try:
        output, _ = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    return process.returncode, output.decode(errors="replace")


def environment() -> dict[str, str]:
    """Returns the variables for a child. With them it imports what this process can."""
    inherited = {name: text for name, text in os.environ.items() if name.startswith(_INHERITED)}
    return inherited | {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(map(os.path.abspath, sys.path))),
        "PYTHONUNBUFFERED": "1",
    }


def last_lines(log: Path, since: int = 0, count: int = 8) -> str:
    """Returns the end of a log, from byte `since` on, as indented lines that are safe to print."""
    try:
        with open(log, "rb") as file:
            file.seek(max(since, file.seek(0, os.SEEK_END) - 16384))
            lines = file.read().decode(errors="replace").splitlines()
    except OSError:
        return ""
    return "".join("\n  " + printable(line[:600], keep="\t") for line in lines[-count:])
