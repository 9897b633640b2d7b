"""The `Runtime` on crun and conmon.

The state is a `Sandbox` for each pod, with the `Run`s of its containers, and is read back from
their records after a restart. The `Launcher` does the steps that block, in threads. Changes to one
sandbox are made one at a time, and run to their end even if the caller is cancelled. Each run has a
task that waits for conmon to exit, records the outcome and cleans up.
"""

import asyncio
import logging
import os
import resource
import signal
import socket
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.internal import linux, model, relay
from kubeletkit.internal.cgroups import Cgroup, CgroupError
from kubeletkit.internal.cgroups.limits import Limits, curved_weight, linear_weight
from kubeletkit.internal.linux.trees import remove_tree
from kubeletkit.internal.model import Json
from kubeletkit.internal.tasks import Tasks
from kubeletkit.internal.tasks.executor import in_daemon_thread
from kubeletkit.machine import sysfs
from kubeletkit.runtime import (
    Console,
    Container,
    ContainerConfig,
    NetworkConfig,
    Runtime,
    SandboxConfig,
    StartFailure,
    hierarchy,
    mounts,
    rootfs,
)
from kubeletkit.runtime.assembly import Assembler
from kubeletkit.runtime.attachment import attach
from kubeletkit.runtime.execution import Execution, execute
from kubeletkit.runtime.launcher import Launcher
from kubeletkit.runtime.networks import PodNetworks
from kubeletkit.runtime.sandbox import Run, Sandbox, discard
from kubeletkit.runtime.security import own_privileges

T = TypeVar("T")
log = logging.getLogger(__name__)

_CDI_DIRECTORIES = (Path("/etc/cdi"), Path("/var/run/cdi"))
_KEPT_RUNS = 2
_THREADS = 8


class CrunRuntime(Runtime):
    """A pod's directories are `pods/UID` in `root` and in `runtime_dir`, which are both absolute.
    `on_exit` gets the pod's UID whenever a container has ended.
    """

    def __init__(
        self,
        *,
        root: Path,
        runtime_dir: Path,
        programs: Path,
        cgroup_root: str | None,
        on_exit: Callable[[str], None],
        event: Callable[[Json, str, str, str], None],
        network: NetworkConfig | None = None,
    ) -> None:
        self._on_disk = root / "pods"
        self._in_memory = runtime_dir / "pods"
        self._on_exit = on_exit
        self._event = event
        self._sandboxes: dict[str, Sandbox] = {}
        self._networks = PodNetworks(network, runtime_dir / "networks") if network else None
        for name in ("crun", "conmon"):
            if not os.access(programs / name, os.X_OK):
                raise UsageError(f"{programs} holds no {name}, which the node runs containers with")
        privileges = own_privileges()
        self._cgroups = None
        try:
            self._cgroups = hierarchy.Hierarchy(cgroup_root) if cgroup_root else None
        except CgroupError as error:
            log.warning("CPU and memory limits are not enforced: %s", error)
        self.enforces_limits = self._cgroups is not None
        self.rootless = privileges.rootless
        assembler = Assembler(privileges, _CDI_DIRECTORIES, sysfs.shown())
        self._launcher = Launcher(runtime_dir / "containers", programs, assembler, self._cgroups)

    async def __aenter__(self) -> Self:
        # A pod takes about six descriptors, and the usual soft limit is 1024.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        async with AsyncExitStack() as stack:
            stack.callback(self._close)
            self._threads = stack.enter_context(ThreadPoolExecutor(_THREADS, "runtime"))
            self._tasks = await stack.enter_async_context(Tasks())
            await self._adopt()
            if self._networks:
                self._networks.adopt(self._sandboxes)
                self._tasks.spawn(self._networks.run())
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *failure: Any) -> None:
        await self._stack.__aexit__(*failure)

    def list_pod_sandboxes(self) -> set[str]:
        return set(self._sandboxes)

    async def run_pod_sandbox(self, config: SandboxConfig) -> None:
        sandbox = self._sandbox(model.uid(config.pod))
        await self._serialized(sandbox, self._open(sandbox, config))

    async def stop_pod_sandbox(self, uid: str) -> None:
        if sandbox := self._sandboxes.get(uid):
            await self._serialized(sandbox, self._stop(sandbox))

    async def remove_pod_sandbox(self, uid: str) -> None:
        if sandbox := self._sandboxes.get(uid):
            await self._serialized(sandbox, self._remove(sandbox))

    async def create_tmpfs(self, path: Path, size: int) -> None:
        await self._blocking(mounts.create_filesystem, path, "tmpfs", f"size={size}")

    async def create_hugetlbfs(self, path: Path, page_size: int) -> None:
        await self._blocking(mounts.create_filesystem, path, "hugetlbfs", f"pagesize={page_size}")

    def pod_ip(self, uid: str) -> str | None:
        return self._networks.ip(uid) if self._networks else None

    def list_containers(self, uid: str, name: str) -> list[Container]:
        sandbox = self._sandboxes.get(uid)
        return [run.record.container for run in sandbox.runs.get(name, ())] if sandbox else []

    async def start_container(self, config: ContainerConfig) -> Container:
        sandbox = self._sandbox(model.uid(config.pod))
        return await self._serialized(sandbox, self._start(sandbox, config))

    async def stop_container(self, container: Container, grace: float) -> None:
        if run := self._run(container):
            if grace > 0:
                self._signal(run, run.record.stop_signal)
                with suppress(TimeoutError):
                    async with asyncio.timeout(grace):
                        await run.ended.wait()
            self._signal(run, signal.SIGKILL)
            await run.ended.wait()

    async def update_resources(self, uid: str, name: str | None, limits: Limits) -> None:
        if cgroup := self._cgroup(uid, name):
            await self._blocking(cgroup.apply, limits, curved_weight if name else linear_weight)

    def update_cpuset(self, uid: str, name: str, cpus: frozenset[int]) -> None:
        if self._cgroups and (cgroup := self._cgroup(uid, name)):
            try:
                self._cgroups.pin(cgroup, cpus)
            except CgroupError as error:  # Usually it has just ended.
                log.info("%s", error)

    def memory_usage(self, uid: str, name: str | None) -> int | None:
        with suppress(CgroupError):
            if cgroup := self._cgroup(uid, name):
                return cgroup.memory_usage()
        return None if self.enforces_limits else 0

    async def wait_container(self, container: Container) -> None:
        if run := self._run(container):
            await run.ended.wait()

    def exec(
        self, container: Container, command: Sequence[str], *, stdin: bool, tty: bool
    ) -> AbstractAsyncContextManager[Execution]:
        cgroup = self._cgroup(container.pod_uid, container.name)
        return execute(self._launcher.bundle(container.id), cgroup, command, stdin=stdin, tty=tty)

    async def exec_sync(self, container: Container, command: Sequence[str]) -> tuple[int, bytes]:
        async with self.exec(container, command, stdin=False, tty=False) as execution:
            output = await execution.output()
            return await execution.wait(), output

    def attach_container(self, container: Container) -> AbstractAsyncContextManager[Console]:
        run = self._run(container)
        if not (run and run.record.container.running and run.live and run.live.init):
            raise ProcessLookupError("the container has ended")
        return attach(self._launcher.bundle(container.id).directory, run.live.init.pid)

    def open_socket(self, uid: str, family: int = socket.AF_INET) -> socket.socket:
        sandbox = self._sandboxes.get(uid)
        if not (sandbox and sandbox.ready):
            raise OSError("the pod's sandbox is not running")
        network = sandbox.namespaces.for_spec().get("network")

        def inside() -> socket.socket:
            if network:
                with open(network, "rb") as namespace:
                    linux.setns(namespace.fileno())
            return socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)

        # A socket stays in the network where it was made, so the thread ends at once.
        return in_daemon_thread(inside, Future[socket.socket]()).result()

    async def _adopt(self) -> None:
        for directory in (self._on_disk, self._in_memory, self._launcher.bundles):
            directory.mkdir(0o750, parents=True, exist_ok=True)
        for uid in {*os.listdir(self._on_disk), *os.listdir(self._in_memory)}:
            sandbox = self._sandbox(uid)
            sandbox.load()
            sandbox.cgroup = self._cgroups.find_pod(uid) if self._cgroups else None
        runs = [(each, run) for each in self._sandboxes.values() for run in each.all_runs()]
        known = {run.record.container.id for _, run in runs}
        for stray in set(os.listdir(self._launcher.bundles)) - known:
            await self._blocking(self._launcher.discard_stray, stray, self._sandboxes.values())
        for sandbox, run in runs:
            if run.record.container.running:
                run.live = await self._blocking(self._launcher.resume, run)
                if not (run.live.monitor and run.live.init):
                    await self._wait_for_exit(sandbox, run)
            run.watcher = self._tasks.spawn(self._watch(sandbox, run))

    async def _open(self, sandbox: Sandbox, config: SandboxConfig) -> None:
        if not sandbox.ready:
            network = await self._network(config.pod)
            await self._blocking(self._launcher.open_sandbox, sandbox, config, network)
            sandbox.ready = True
            if sandbox.listener:
                sandbox.relay = self._tasks.spawn(relay.carry(sandbox.listener, *config.relay))

    async def _network(self, pod: Json) -> Path | None:
        if not self._networks:
            return None
        config = self._networks.config
        if pod["spec"].get("hostNetwork"):
            return None if config.alone else config.node
        try:
            return await self._networks.take(model.uid(pod))
        except (KubeletKitError, OSError) as error:
            if not config.alone:
                message = f"Failed to create pod sandbox: failed to setup network: {error}"
                raise StartFailure("FailedCreatePodSandBox", message) from error
            # Most tests on one node need no address, so a kernel without veth still runs them.
            self._event(pod, "Warning", "NoPodNetwork", f"The pod has only loopback: {error}")
            return None

    async def _start(self, sandbox: Sandbox, config: ContainerConfig) -> Container:
        name = config.container["name"]
        if running := sandbox.running(name):
            return running.record.container
        if not sandbox.ready:
            raise StartFailure.create("the pod's sandbox is not ready")
        runs = sandbox.runs.setdefault(name, [])
        attempt = runs[-1].record.container.attempt + 1 if runs else 0
        run, shortfalls = await self._blocking(self._launcher.launch, config, sandbox, attempt)
        runs.append(run)
        run.watcher = self._tasks.spawn(self._watch(sandbox, run, replaces=runs[:-_KEPT_RUNS]))
        del runs[:-_KEPT_RUNS]
        for sentence in shortfalls:
            self._event(config.pod, "Warning", "NotPrivileged", sentence)
        if not run.record.container.running:
            self._on_exit(sandbox.uid)
        return run.record.container

    async def _watch(self, sandbox: Sandbox, run: Run, replaces: Sequence[Run] = ()) -> None:
        for old in replaces:
            await self._clean_up(partial(discard, old.files))
        if run.record.container.running:
            await self._wait_for_exit(sandbox, run)
            self._on_exit(sandbox.uid)
        run.ended.set()
        bundle = self._launcher.bundle(run.record.container.id)
        await self._clean_up(bundle.remove, partial(rootfs.remove, run.files.rootfs))

    async def _wait_for_exit(self, sandbox: Sandbox, run: Run) -> None:
        assert run.live is not None
        if run.live.monitor:
            await run.live.monitor.wait()
        # Should conmon have been killed, the container must not run on unwatched.
        self._signal(run, signal.SIGKILL)
        run.record = await self._blocking(self._launcher.record_exit, run, sandbox.cgroup_of(run))
        run.live.close()

    async def _stop(self, sandbox: Sandbox) -> None:
        for run in sandbox.all_runs():
            self._signal(run, signal.SIGKILL)
        if sandbox.relay:
            sandbox.relay.cancel()
        if tasks := [*filter(None, [sandbox.relay, *(run.watcher for run in sandbox.all_runs())])]:
            await asyncio.wait(tasks)
        sandbox.release()
        await sandbox.namespaces.destroy()
        if self._networks:
            self._networks.release(sandbox.uid)
        cgroup, sandbox.cgroup = sandbox.cgroup, None
        steps = [partial(hierarchy.destroy, cgroup)] if cgroup else []
        if sandbox.in_memory.exists():
            steps.append(partial(mounts.unmounting, partial(remove_tree, sandbox.in_memory)))
        if steps:
            await self._clean_up(*steps)

    async def _remove(self, sandbox: Sandbox) -> None:
        await self._stop(sandbox)
        await self._clean_up(partial(mounts.unmounting, sandbox.remove_files))
        self._sandboxes.pop(sandbox.uid, None)

    def _close(self) -> None:
        for sandbox in self._sandboxes.values():
            sandbox.release()
            for run in sandbox.all_runs():
                if run.live:
                    run.live.close()

    def _sandbox(self, uid: str) -> Sandbox:
        if uid not in self._sandboxes:
            self._sandboxes[uid] = Sandbox(uid, self._on_disk / uid, self._in_memory / uid)
        return self._sandboxes[uid]

    def _run(self, container: Container) -> Run | None:
        sandbox = self._sandboxes.get(container.pod_uid)
        runs = sandbox.runs.get(container.name, ()) if sandbox else ()
        return next((run for run in runs if run.record.container.id == container.id), None)

    def _cgroup(self, uid: str, name: str | None) -> Cgroup | None:
        sandbox = self._sandboxes.get(uid)
        if sandbox is None or name is None:
            return sandbox.cgroup if sandbox else None
        run = sandbox.running(name)
        return sandbox.cgroup_of(run) if run else None

    @staticmethod
    def _signal(run: Run, number: int) -> None:
        if run.live and run.live.init:
            run.live.init.signal(number)

    async def _serialized(self, sandbox: Sandbox, work: Coroutine[Any, Any, T]) -> T:
        """Do one thing at a time for a pod, and finish it even if the caller stops waiting."""

        async def turn() -> T | Exception:
            try:
                async with sandbox.lock:
                    return await work
            except Exception as error:  # It is the caller's to handle, and must not end the node.
                return error
            finally:
                work.close()

        result = await asyncio.shield(self._tasks.spawn(turn()))
        if isinstance(result, Exception):
            raise result
        return result

    async def _blocking(self, work: Callable[..., T], *args: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)

    async def _clean_up(self, *steps: Callable[[], object]) -> None:
        """Only log a failure, since a leftover must not keep a pod from ending."""

        def take_steps() -> None:
            for step in steps:
                try:
                    step()
                except FileNotFoundError:
                    pass
                except (OSError, KubeletKitError) as error:
                    log.warning("cannot clean up: %s", error)

        await self._blocking(take_steps)
