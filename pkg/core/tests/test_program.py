import os
import signal
import subprocess
import sys

import pytest

PRELUDE = """
import asyncio, os, signal
from kubeletkit.internal.tasks.program import *
signal.signal(signal.SIGHUP, signal.{hangup})
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
def send(): os.kill(os.getpid(), signal.{name})
"""
ASYNC = """
async def main():
    try:
        send()
        await asyncio.Event().wait()
    finally:
        send()
        await asyncio.sleep(0.01)
        print("cleaned up")
run_until_terminated(main())
"""
BLOCKING = """
with exit_on_stop_signal():
    try:
        send()
    finally:
        print("cleaned up")
"""
WAITING = """
async def main():
    asyncio.get_running_loop().call_soon(send)
    await until_signalled()
    print("cleaned up")
asyncio.run(main())
"""


def outcome(program, name, hangup="SIG_DFL"):
    command = [sys.executable, "-c", PRELUDE.format(name=name, hangup=hangup) + program]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert ended.stdout == "cleaned up\n", ended.stderr
    return ended.returncode


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGQUIT"])
def test_a_stop_signal_lets_a_program_clean_up(name):
    assert outcome(ASYNC, name) == outcome(BLOCKING, name) == 128 + signal.Signals[name]
    assert outcome(WAITING, name) == 0


def test_a_hangup_under_nohup_is_no_stop_signal():
    assert outcome(BLOCKING, "SIGHUP", hangup="SIG_IGN") == 0
