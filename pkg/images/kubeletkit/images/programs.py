"""Runs the programs that a pull needs: crane, and the user's credential helpers."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from subprocess import PIPE

from kubeletkit.internal import linux


async def run(
    command: Sequence[str], stdin: bytes, environment: Mapping[str, str]
) -> tuple[int | None, str, str]:
    """Returns the exit code, the output and the errors. Cancelling kills it and its children.

    Its input is a file in memory, which it can open again by name and which no disk ever holds.
    """
    parent = os.getpid()
    with os.fdopen(linux.memfd_create("input"), "w+b", buffering=0) as file:
        file.write(stdin)
        file.seek(0)
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=file,
            stdout=PIPE,
            stderr=PIPE,
            env=environment,
            start_new_session=True,
            preexec_fn=lambda: linux.die_with_parent(parent),
        )
    try:
        output, errors = await process.communicate()
    except asyncio.CancelledError:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
        raise
    return process.returncode, output.decode(errors="replace"), errors.decode(errors="replace")
