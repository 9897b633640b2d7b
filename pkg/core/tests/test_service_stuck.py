"""A process whose hooks misbehave still reports, and still ends."""

import asyncio
import os
import subprocess
import sys
import textwrap
import threading
import urllib.error
import urllib.request

import pytest

from kubeletkit.internal.hooks.runner import HookRunner
from kubeletkit.internal.tasks import watchdog
from kubeletkit.internal.tasks.status import serve_status

PROGRAM = """
import asyncio, contextlib, os, signal, sys, time
from kubeletkit.internal.tasks import service
from kubeletkit.internal.hooks import HookError
from kubeletkit.internal.hooks.runner import HookRunner

service._CLOSE_TIMEOUT = {close}
service._BLOCKED_TIMEOUT = {blocked}

def terminate():
    os.kill(os.getpid(), signal.SIGTERM)

lifespan = None
{hook}

@contextlib.asynccontextmanager
async def serving():
    async with (runner := HookRunner("widgets")).lifespan(lifespan):
        with contextlib.suppress(HookError):
            await runner.call("reset", hook)
        print("still serving", flush=True)
        terminate()
        yield

service.run(serving())
"""


def outcome(hook, close=600, blocked=600):
    return subprocess.run(
        [
            sys.executable,
            "-c",
            PROGRAM.format(hook=textwrap.dedent(hook), close=close, blocked=blocked),
        ],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )


@pytest.mark.parametrize(
    "hook",
    [
        "def hook(): terminate(); time.sleep(600)",
        "async def hook(): await asyncio.to_thread(lambda: (terminate(), time.sleep(600)))",
    ],
)
def test_a_stuck_thread_does_not_hold_up_the_exit(hook):
    assert outcome(hook).returncode == 0


def test_a_hook_that_ignores_its_cancellation_is_left_behind():
    hook = """
        async def hook():
            terminate()
            while True:
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.sleep(600)
    """
    ended = outcome(hook, close=0.1)
    assert (ended.returncode, "exiting without waiting" in ended.stderr) == (0, True)


def test_a_signal_ends_a_process_whose_loop_is_blocked():
    ended = outcome("async def hook(): terminate(); time.sleep(600)", blocked=0.1)
    assert ended.returncode == 1
    assert "the event loop is blocked by widgets: reset()" in ended.stderr


@pytest.mark.parametrize("error", ["SystemExit", "KeyboardInterrupt"])
def test_an_exit_in_a_task_that_a_hook_started_fails_only_that_hook(error):
    ended = outcome(
        f"async def inner(): raise {error}\nasync def hook(): await asyncio.gather(inner())"
    )
    assert (ended.returncode, ended.stdout) == (0, "still serving\n")
    assert f"reset() failed: {error}" in ended.stderr


@pytest.mark.parametrize(
    "leave",
    [
        "task = asyncio.create_task(watch())",
        "asyncio.get_running_loop().call_soon(sys.exit, 3)",
        "await asyncio.gather(watch())",
        "sys.exit(3)",
    ],
)
def test_the_program_itself_may_exit_with_its_own_status(leave):
    ended = outcome(f"""
        async def watch(): sys.exit(3)
        async def hook(): await asyncio.Event().wait()
        async def lifespan():
            {leave}
            yield
    """)
    assert (ended.returncode, ended.stdout) == (3, "")


def test_an_exit_in_a_background_task_lets_lifespan_clean_up():
    ended = outcome("""
        broken = asyncio.Event()
        async def watch(): await broken.wait(); sys.exit(3)
        async def hook(): broken.set(); await asyncio.Event().wait()
        async def lifespan():
            task = asyncio.create_task(watch())
            yield
            print("cleaned up")
    """)
    assert (ended.returncode, ended.stdout) == (3, "cleaned up\n")


async def test_a_hook_that_blocks_the_loop_is_named_by_the_log_and_both_pages(monkeypatch, caplog):
    def get(page):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            reply = direct.open(f"http://127.0.0.1:{port}/{page}", timeout=30)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        with reply:
            return reply.status, reply.read().decode()

    async def blocking_hook():
        for _ in range(3000):
            if "in blocking_hook" in caplog.text:
                break
            threading.Event().wait(0.01)
        return get("healthz"), get("metrics")[1]

    monkeypatch.setattr(watchdog, "BLOCKED", 0.2)
    runner = HookRunner("widgets")
    status = serve_status("127.0.0.1:0", runner.problem, lambda: runner.metrics("x", {}))
    async with status as port, runner.lifespan(None):
        health, metrics = await runner.call("reset", blocking_hook)
        monkeypatch.undo()
        assert await asyncio.to_thread(get, "healthz") == (200, "ok\n")
    assert health == (503, "the event loop is blocked by widgets: reset()\n")
    assert 'x_hooks_running{hook="reset"} 1.0' in metrics
    assert "in blocking_hook" in caplog.text
