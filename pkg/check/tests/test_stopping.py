"""How an end on SIGTERM is judged."""

import asyncio

import pytest

from kubeletkit.check import _common
from kubeletkit.check.host import Host, Settings, Waits
from kubeletkit.check.runner import Advice, Failure

IDLE = "echo up; while :; do sleep 0.05; done"


async def stop(*command, starting=0):
    async def start():
        program = await host.start()
        while "up" not in program.last_lines():
            await asyncio.sleep(0.01)
        return program

    settings = Settings(command, isolate=False, waits=Waits(starting=starting))
    async with Host(settings) as host, asyncio.timeout(60):
        return (await _common.stop_once_started(host, start)).program


@pytest.mark.parametrize("status", [0, 143])
async def test_a_handler_may_exit_as_a_shell_would(status):
    program = await stop("sh", "-c", f"trap 'exit {status}' TERM; {IDLE}")
    assert (program.status, program.check_clean_exit()) == (status, None)


@pytest.mark.parametrize(
    ("inner", "kind", "seen"),
    [(f"trap 'exit 0' TERM; {IDLE}", Advice, "left its child"), (IDLE, Failure, "no handler")],
)
async def test_a_wrapper_is_told_from_a_program_with_no_handler(inner, kind, seen):
    program = await stop("sh", "-c", 'sh -c "$0"; true', inner)
    with pytest.raises(Failure, match=seen) as raised:
        program.check_clean_exit()
    assert raised.type is kind


async def test_a_bad_end_while_starting_does_not_count(tmp_path, monkeypatch):
    async def finish_starting(*_):
        (tmp_path / "started").touch()

    monkeypatch.setattr(Host, "pause", finish_starting)
    script = f"""trap 'test -e "$0"; exit $?' TERM; {IDLE}"""
    assert (await stop("sh", "-c", script, str(tmp_path / "started"), starting=600)).status == 0
