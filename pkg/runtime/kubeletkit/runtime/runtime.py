"""The runtime's face: pods and containers as the node's lifecycle sees them."""

import asyncio
import logging
import os
import resource
import signal
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.images import ImageStore
from kubeletkit.internal import model, relay
from kubeletkit.internal.cgroups import Cgroup, CgroupError, Limits, linear_weight
from kubeletkit.internal.kube import Client, url
from kubeletkit.internal.linux.trees import remove_tree
from kubeletkit.internal.model import Json
from kubeletkit.internal.tasks import Tasks
from kubeletkit.runtime import environment, hierarchy, processes, rootfs
from kubeletkit.runtime.assembly import Assembler, Request
from kubeletkit.runtime.execution import Execution, execute
from kubeletkit.runtime.launcher import Launcher
from kubeletkit.runtime.objects import ObjectCache
from kubeletkit.runtime.pods import Pod, Run, discard
from kubeletkit.runtime.values import Container, Extras, NodeFacts, StartFailure
from kubeletkit.runtime.volumes import Volumes

T = TypeVar("T")
log = logging.getLogger(__name__)

_CDI_DIRECTORIES = (Path("/etc/cdi"), Path("/var/run/cdi"))
_KEPT_RUNS = 2
_THREADS = 8


class Runtime:
    """Entering adopts the containers that exist; leaving lets them run on.

    `on_exit(pod_uid)` asks for another look at a pod: a container has ended, or something that
    its volumes waited for has appeared. A call that is cancelled still runs to its end.
    """

    def __init__(
        self,
        *,
        root: Path,
        runtime_dir: Path,
        image_dir: Path,
        programs: Path,
        cgroup_root: str | None,
        client: Client,
        node: NodeFacts,
        on_exit: Callable[[str], None],
        event: Callable[[Json, str, str, str], None],
        cdi_directories: Sequence[Path] = _CDI_DIRECTORIES,
    ) -> None:
        self._on_disk = root.absolute() / "pods"
        self._in_memory = runtime_dir.absolute() / "pods"
        self._images = ImageStore(image_dir.absolute())
        self._client = client
        self._node = node
        self._on_exit = on_exit
        self._event = event
        self._pods: dict[str, Pod] = {}
        server = urlsplit(client.credentials.server)
        self._api = server.hostname or "127.0.0.1", server.port or 443
        for name in ("crun", "conmon"):
            if not os.access(programs / name, os.X_OK):
                raise UsageError(f"{programs} holds no {name}, which the node runs containers with")
        self._privileges = processes.own_privileges()
        self._cgroups = None
        try:
            self._cgroups = hierarchy.Hierarchy(cgroup_root) if cgroup_root else None
        except CgroupError as error:
            log.warning("CPU and memory limits are not enforced: %s", error)
        self._launcher = Launcher(
            runtime_dir.absolute() / "containers",
            programs.absolute(),
            Assembler(node, self._privileges, cdi_directories),
            self._cgroups,
        )

    async def __aenter__(self) -> Self:
        # A pod takes about six descriptors, and the usual soft limit is 1024.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        async with AsyncExitStack() as stack:
            stack.callback(self._let_go)
            self._threads = stack.enter_context(ThreadPoolExecutor(_THREADS, "runtime"))
            self._tasks = await stack.enter_async_context(Tasks())
            self._objects = ObjectCache(self._client, self._tasks)
            await self._adopt()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *failure: Any) -> None:
        await self._stack.__aexit__(*failure)

    @property
    def enforces_limits(self) -> bool:
        return self._cgroups is not None

    def pods(self) -> set[str]:
        return set(self._pods)

    def containers(self, pod_uid: str, name: str) -> list[Container]:
        """The last two runs, oldest first."""
        home = self._pods.get(pod_uid)
        return [run.record.container for run in home.runs.get(name, ())] if home else []

    async def prepare_pod(self, pod: Json, limits: Limits) -> None:
        """Make the pod's cgroup, namespaces and volumes, or note its changes if they are there.

        An adopted pod needs this too, to reach the API server. Raises `StartFailure`.
        """
        home = self._home(model.uid(pod))
        if home.volumes:
            home.volumes.update(pod)
        if not home.prepared:
            await self._in_turn(home, self._prepare(home, pod, limits))

    async def start(self, pod: Json, container: Json, extras: Extras) -> Container:
        """Start the next run. A program that cannot be executed is a run that ended at once."""
        home = self._home(model.uid(pod))
        image = self._images.get(container["image"])
        if image is None:
            raise StartFailure(
                "ErrImageNeverPull",
                f'Container image "{container["image"]}" is not present, and the built-in node '
                "pulls no images: add it with `kubeletkit cluster load`",
            )
        request = Request(pod, container, extras, image, await self._environment(pod, container))
        return await self._in_turn(home, self._start(home, request))

    async def stop(self, container: Container, grace: float) -> None:
        """Ask it to stop, and kill it after `grace` seconds. Returns once it has ended."""
        if run := self._run(container):
            if grace > 0:
                self._signal(run, run.record.stop_signal)
                with suppress(TimeoutError):
                    async with asyncio.timeout(grace):
                        await run.ended.wait()
            self._signal(run, signal.SIGKILL)
            await run.ended.wait()

    async def stop_pod(self, uid: str) -> None:
        """Kill what still runs and free what it used. Logs and records stay."""
        if home := self._pods.get(uid):
            await self._in_turn(home, self._stop(home))

    async def remove_pod(self, uid: str) -> None:
        if home := self._pods.get(uid):
            await self._in_turn(home, self._remove(home))

    async def set_pod_limits(self, uid: str, limits: Limits) -> None:
        if cgroup := self._cgroup(uid, None):
            await self._blocking(cgroup.apply, limits, linear_weight)

    async def set_container_limits(self, uid: str, name: str, limits: Limits) -> None:
        if cgroup := self._cgroup(uid, name):
            await self._blocking(cgroup.apply, limits)

    def set_cpus(self, uid: str, name: str, cpus: frozenset[int]) -> None:
        if self._cgroups and (cgroup := self._cgroup(uid, name)):
            try:
                self._cgroups.pin(cgroup, cpus)
            except CgroupError as error:  # Usually it has just ended.
                log.info("%s", error)

    def memory_usage(self, uid: str, name: str | None) -> int | None:
        """Bytes that a container, or the whole pod, uses. None if that is not known."""
        with suppress(CgroupError):
            if cgroup := self._cgroup(uid, name):
                return cgroup.memory_usage()
        return None

    def log_path(self, container: Container) -> Path:
        return self._home(container.pod_uid).files(container.name, container.attempt).log

    async def wait(self, container: Container) -> None:
        """Return once it has ended, and its log is complete."""
        if run := self._run(container):
            await run.ended.wait()

    def execute(
        self, container: Container, command: Sequence[str], *, stdin: bool, tty: bool
    ) -> AbstractAsyncContextManager[Execution]:
        cgroup = self._cgroup(container.pod_uid, container.name)
        return execute(self._launcher.bundle(container.id), cgroup, command, stdin=stdin, tty=tty)

    async def _adopt(self) -> None:
        for directory in (self._on_disk, self._in_memory, self._launcher.bundles):
            directory.mkdir(0o750, parents=True, exist_ok=True)
        for uid in {*os.listdir(self._on_disk), *os.listdir(self._in_memory)}:
            home = self._home(uid)
            home.load()
            home.cgroup = self._cgroups.find_pod(uid) if self._cgroups else None
        runs = [(home, run) for home in self._pods.values() for run in home.all_runs()]
        known = {run.record.container.id for _, run in runs}
        for stray in set(os.listdir(self._launcher.bundles)) - known:
            await self._blocking(self._launcher.discard_stray, stray, self._pods.values())
        for home, run in runs:
            if run.record.container.running:
                run.live = await self._blocking(self._launcher.resume, run)
                if not (run.live.monitor and run.live.init):
                    await self._await_end(home, run)
            run.watcher = self._tasks.spawn(self._watch(home, run))

    async def _prepare(self, home: Pod, pod: Json, limits: Limits) -> None:
        if home.prepared:
            return
        if home.volumes is None:
            group = (pod["spec"].get("securityContext") or {}).get("fsGroup")
            group = None if self._privileges.rootless else group
            home.volumes = Volumes(
                pod, home.on_disk, home.in_memory, client=self._client, node=self._node, group=group
            )
            home.volumes.watch(self._objects, lambda: self._wake_unprepared(home))
        outcomes = await asyncio.gather(
            self._open_sandbox(home, pod, limits), home.volumes.project(), return_exceptions=True
        )
        for failure in filter(None, outcomes):
            raise failure
        home.services.append(self._tasks.spawn(home.volumes.keep_current()))
        home.prepared = True

    def _wake_unprepared(self, home: Pod) -> None:
        if not home.prepared:
            self._on_exit(home.uid)

    async def _open_sandbox(self, home: Pod, pod: Json, limits: Limits) -> None:
        if not home.sandboxed:
            await self._blocking(self._launcher.open_sandbox, home, pod, limits, self._api[1])
            home.sandboxed = True
            if home.listener:
                home.services.append(self._tasks.spawn(relay.carry(home.listener, *self._api)))

    async def _environment(self, pod: Json, container: Json) -> dict[str, str]:
        objects = {}
        for kind, name in environment.referenced_objects(container):
            try:
                path = url(f"{kind}s", model.namespace(pod), name)
                objects[kind, name] = await self._client.find(path)
            except KubeletKitError as error:
                raise StartFailure.config(str(error)) from error
        host = self._api[0] if pod["spec"].get("hostNetwork") else "127.0.0.1"
        services = {
            "KUBERNETES_SERVICE_HOST": host,
            "KUBERNETES_SERVICE_PORT": str(self._api[1]),
            "KUBERNETES_SERVICE_PORT_HTTPS": str(self._api[1]),
        }
        return environment.environment(pod, container, self._node, objects, services)

    async def _start(self, home: Pod, request: Request) -> Container:
        name = request.container["name"]
        if running := home.running(name):
            return running.record.container
        if not home.prepared:
            raise StartFailure.create("the pod's sandbox is not ready")
        runs = home.runs.setdefault(name, [])
        attempt = runs[-1].record.container.attempt + 1 if runs else 0
        run, shortfalls = await self._blocking(self._launcher.launch, request, home, attempt)
        runs.append(run)
        run.watcher = self._tasks.spawn(self._watch(home, run, replaces=runs[:-_KEPT_RUNS]))
        del runs[:-_KEPT_RUNS]
        for sentence in shortfalls:
            self._event(request.pod, "Warning", "NotPrivileged", sentence)
        if not run.record.container.running:
            self._on_exit(home.uid)
        return run.record.container

    async def _watch(self, home: Pod, run: Run, replaces: Sequence[Run] = ()) -> None:
        for old in replaces:
            await self._tidy(discard, old.files)
        if run.record.container.running:
            await self._await_end(home, run)
            self._on_exit(home.uid)
        run.ended.set()
        await self._tidy(self._launcher.bundle(run.record.container.id).remove)
        await self._tidy(rootfs.remove, run.files.rootfs)

    async def _await_end(self, home: Pod, run: Run) -> None:
        assert run.live is not None
        if run.live.monitor:
            await run.live.monitor.wait()
        # Should conmon have been killed, the container must not run on unwatched.
        self._signal(run, signal.SIGKILL)
        run.record = await self._blocking(self._launcher.conclude, run, home.cgroup_of(run))
        run.live.close()

    async def _stop(self, home: Pod) -> None:
        for run in home.all_runs():
            self._signal(run, signal.SIGKILL)
        for service in home.services:
            service.cancel()
        if tasks := [*home.services, *(r.watcher for r in home.all_runs() if r.watcher)]:
            await asyncio.wait(tasks)
        home.services.clear()
        home.release()
        await home.namespaces.destroy()
        if cgroup := home.cgroup:
            home.cgroup = None
            await self._tidy(hierarchy.destroy, cgroup)
        await self._tidy(remove_tree, home.in_memory)

    async def _remove(self, home: Pod) -> None:
        await self._stop(home)
        await self._tidy(home.remove_files)
        self._pods.pop(home.uid, None)

    def _let_go(self) -> None:
        for home in self._pods.values():
            home.release()
            for run in home.all_runs():
                if run.live:
                    run.live.close()

    def _home(self, uid: str) -> Pod:
        if uid not in self._pods:
            self._pods[uid] = Pod(uid, self._on_disk / uid, self._in_memory / uid)
        return self._pods[uid]

    def _run(self, container: Container) -> Run | None:
        home = self._pods.get(container.pod_uid)
        runs = home.runs.get(container.name, ()) if home else ()
        return next((run for run in runs if run.record.container.id == container.id), None)

    def _cgroup(self, uid: str, name: str | None) -> Cgroup | None:
        home = self._pods.get(uid)
        if home is None or name is None:
            return home.cgroup if home else None
        run = home.running(name)
        return home.cgroup_of(run) if run else None

    @staticmethod
    def _signal(run: Run, number: int) -> None:
        if run.live and run.live.init:
            run.live.init.signal(number)

    async def _in_turn(self, home: Pod, work: Coroutine[Any, Any, T]) -> T:
        """Do one thing at a time for a pod, and finish it even if the caller stops waiting."""

        async def turn() -> T | Exception:
            try:
                async with home.lock:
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

    async def _tidy(self, work: Callable[..., object], *args: object) -> None:
        """A leftover must not keep a pod from ending."""
        try:
            await self._blocking(work, *args)
        except FileNotFoundError:
            pass
        except (OSError, KubeletKitError) as error:
            log.warning("cannot clean up: %s", error)
