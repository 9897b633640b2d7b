"""A `Runtime` whose containers are only records, and end when a test says so."""

import asyncio
import socket
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from kubeletkit.internal.model import uid
from kubeletkit.runtime import Container


class FakeRuntime:
    """Like a real one, it outlasts a restart of the node.

    `failing[method]` is an error to raise. A container named in `stubborn` ignores a stop, and its
    grace period never runs out. The dictionaries are by pod UID and container name, which is None
    for the pod as a whole. `on_exec` is an async function that stands in for every command. Every
    pod's network is the test's own.
    """

    enforces_limits = True
    rootless = True

    def __init__(self):
        self.sandboxes = {}  # by UID: whether it is up
        self.runs = {}
        self.configs = {}
        self.limits = {}
        self.cpusets = {}
        self.usage = {}
        self.graces = {}
        self.started = []
        self.stopped = []
        self.failing = {}
        self.stubborn = set()
        self.executed = []
        self.on_exec = None
        self._ended = {}

    def attach(self, *, on_exit, **_settings):
        self._on_exit = on_exit
        return self

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        pass

    def running(self, pod_uid):
        return {n for (u, n), runs in self.runs.items() if u == pod_uid and runs[-1].running}

    def exit(self, pod_uid, name, code, *, ago=timedelta(), lasted=timedelta()):
        """End a container. `ago` moves its whole run into the past, or if negative the future."""
        run = self.runs[pod_uid, name][-1]
        assert run.running
        self.runs[pod_uid, name][-1] = replace(
            run,
            exit_code=code,
            reason="Error" if code else "Completed",
            started_at=run.started_at - ago - lasted,
            finished_at=datetime.now(UTC) - ago,
        )
        self._ended[run.id].set()
        self._on_exit(pod_uid)

    def list_pod_sandboxes(self):
        return set(self.sandboxes)

    async def run_pod_sandbox(self, config):
        await self._call("run_pod_sandbox")
        self.sandboxes[uid(config.pod)] = True
        self.limits.setdefault((uid(config.pod), None), config.limits)

    async def stop_pod_sandbox(self, uid):
        await self._call("stop_pod_sandbox")
        for name in self.running(uid):
            self.exit(uid, name, 137)
        if uid in self.sandboxes:
            self.sandboxes[uid] = False

    async def remove_pod_sandbox(self, uid):
        await self.stop_pod_sandbox(uid)
        self.sandboxes.pop(uid, None)
        self.runs = {key: runs for key, runs in self.runs.items() if key[0] != uid}

    async def create_tmpfs(self, path, _size):
        path.mkdir(parents=True, exist_ok=True)

    create_hugetlbfs = create_tmpfs

    def pod_ip(self, uid):
        return None

    def list_containers(self, uid, name):
        return self.runs.get((uid, name), [])[-2:]

    async def start_container(self, config):
        await self._call("start_container")
        pod_uid, name = key = uid(config.pod), config.container["name"]
        assert self.sandboxes[pod_uid]
        assert name not in self.running(pod_uid)
        runs, image = self.runs.setdefault(key, []), config.container["image"]
        run = Container(f"run{len(self.started)}", *key, len(runs), image, datetime.now(UTC))
        runs.append(run)
        self.started.append(name)
        self.configs[key] = config
        self.limits[key], self.cpusets[key] = config.options.limits, config.options.cpus
        self._ended[run.id] = asyncio.Event()
        return run

    async def stop_container(self, container, grace):
        await self._call("stop_container")
        self.stopped.append(container.name)
        self.graces[container.pod_uid, container.name] = grace
        if container.name in self.running(container.pod_uid) - self.stubborn:
            self.exit(container.pod_uid, container.name, 0)
        await self.wait_container(container)

    async def wait_container(self, container):
        await self._ended[container.id].wait()

    async def exec_sync(self, container, command):
        await self._call("exec_sync")
        self.executed.append((container.name, list(command)))
        return await self.on_exec(container, command) if self.on_exec else (0, b"")

    def open_socket(self, uid, family=socket.AF_INET):
        if not self.sandboxes.get(uid):
            raise OSError("the pod's sandbox is not running")
        return socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)

    async def update_resources(self, uid, name, limits):
        await self._call("update_resources")
        self.limits[uid, name] = limits

    def update_cpuset(self, uid, name, cpus):
        if error := self.failing.get("update_cpuset"):
            raise error
        if name in self.running(uid):
            self.cpusets[uid, name] = cpus

    def memory_usage(self, uid, name):
        return self.usage.get((uid, name), 0)

    async def _call(self, method):
        await asyncio.sleep(0)
        if error := self.failing.get(method):
            raise error
