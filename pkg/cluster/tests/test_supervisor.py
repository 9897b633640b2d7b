"""The supervisor with small real processes in place of Kubernetes."""

import asyncio
import contextlib
import dataclasses
import os
import signal
import sys
from pathlib import Path

import pytest

from kubeletkit.cluster import ClusterError
from kubeletkit.cluster._components.component import Component, Listens
from kubeletkit.cluster._supervisor.supervisor import Supervisor

from .fakes import killed_cluster

SERVER = """
import contextlib, os, signal, socket, sys
path, mood = sys.argv[1:]
if mood == "broken":
    sys.exit("\\x1b[31mthe last words")
if mood == "stubborn":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
if mood != "silent":
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    server = socket.socket(socket.AF_UNIX)
    server.bind(path)
    server.listen()
signal.pause()
"""


def plan(setup):
    """A component for each key of the configuration, which behaves as its value says."""
    return {
        name: Component(
            name=name,
            command=(sys.executable, "-I", "-c", SERVER, str(setup.folder.path / name), mood),
            ready=(Listens(setup.folder.path / name),),
            follows=name.partition("-follows-")[2] or None,
            grace=0.1,
        )
        for name, mood in setup.options.config.items()
    }


@pytest.fixture
def supervise(short_tmp, monkeypatch):
    monkeypatch.setattr("kubeletkit.cluster._supervisor.supervisor.plan", plan)

    @contextlib.asynccontextmanager
    async def supervise(timeout=120, **moods):
        setup = killed_cluster(short_tmp, node=None, config=moods, timeout=timeout)
        lock = setup.folder.try_lock()
        supervisor = Supervisor(setup, lock)
        async with supervisor.running():
            yield supervisor
        os.close(lock)
        lock = setup.folder.try_lock()
        assert lock is not None, "a process outlived its supervisor"
        os.close(lock)

    return supervise


async def configure(supervisor, **moods):
    await supervisor.configure(dataclasses.replace(supervisor.setup.options, config=moods))


async def test_a_component_that_exits_fails_the_start_with_its_last_words(supervise):
    async with supervise(a="fine", b="broken") as supervisor:
        with pytest.raises(ClusterError, match=r"b exited:\n.*the last words") as failure:
            await supervisor.start()
        assert "\x1b" not in str(failure.value)
        assert supervisor.pids() == {}


async def test_a_start_that_runs_out_of_time_says_what_it_waited_for(supervise):
    async with supervise(timeout=0.3, a="silent") as supervisor:
        with pytest.raises(ClusterError, match="a was waiting for a listener on"):
            await supervisor.start()


async def test_a_component_that_crashes_later_is_started_again(supervise):
    async with supervise(a="fine") as supervisor, asyncio.timeout(60):
        await supervisor.start()
        first = supervisor.pids()["a"]
        os.kill(first, signal.SIGKILL)
        while supervisor.pids().get("a", first) == first:
            await asyncio.sleep(0.01)
        assert Path(f"/proc/{supervisor.pids()['a']}").exists()


async def test_a_component_that_ignores_sigterm_is_killed(supervise):
    async with supervise(a="stubborn") as supervisor:
        await supervisor.start()
        pid = supervisor.pids()["a"]
        await supervisor.stop(["a"])
        assert not Path(f"/proc/{pid}").exists()


async def test_new_options_restart_only_what_they_change(supervise):
    async with supervise(same="fine", changed="fine", gone="fine") as supervisor:
        await supervisor.start()
        before = supervisor.pids()
        await configure(supervisor, same="fine", changed="other", new="fine")
        after = supervisor.pids()
        assert set(after) == {"same", "changed", "new"}
        assert (after["same"], after["changed"]) != (before["same"], before["changed"])
        assert after["same"] == before["same"]
        assert supervisor.setup.folder.read()["options"]["config"]["changed"] == "other"


async def test_options_that_a_component_refuses_are_undone(supervise):
    async with supervise(a="fine") as supervisor:
        await supervisor.start()
        with pytest.raises(ClusterError, match="keeps its old settings, since a exited"):
            await configure(supervisor, a="broken")
        assert set(supervisor.pids()) == {"a"}
        assert supervisor.setup.folder.read()["options"]["config"] == {"a": "fine"}


async def test_if_the_old_options_fail_too_both_causes_are_given(supervise):
    async with supervise(old="broken") as supervisor:
        both = r"(?s)^new exited.*\nBack on the old settings, old exited"
        with pytest.raises(ClusterError, match=both):
            await configure(supervisor, new="broken")


async def test_a_follower_is_restarted_with_its_leader_and_with_no_other(supervise):
    async with supervise(**dict.fromkeys(("a", "b", "c-follows-a"), "fine")) as supervisor:
        await supervisor.start()
        for stopped, restarted in (("b", {"b"}), ("a", {"a", "c-follows-a"})):
            before = supervisor.pids()
            await supervisor.stop([stopped])
            await supervisor.start()
            assert {n for n, pid in supervisor.pids().items() if pid != before[n]} == restarted
