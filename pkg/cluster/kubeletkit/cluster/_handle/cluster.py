"""The handle on a local cluster."""

import contextlib
import dataclasses
import os
import socket
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Any, Self

from kubeletkit.cluster import _cgroups, _machines
from kubeletkit.cluster._components.nodes import node_named, nodes
from kubeletkit.cluster._components.plan import plan
from kubeletkit.cluster._errors import ClusterError
from kubeletkit.cluster._handle import control, devices, prepare
from kubeletkit.cluster._handle.adapt import adapt
from kubeletkit.cluster._options import FIRST_NODE, ClusterOptions, to_json, with_setting
from kubeletkit.cluster._process import LET_GO
from kubeletkit.cluster._status import ClusterNode, ClusterStatus, ComponentStatus, SimulatedDevice
from kubeletkit.cluster.folder import Folder
from kubeletkit.cluster.record import Setup
from kubeletkit.core import KubeletPaths, StrPath, UsageError
from kubeletkit.internal.cgroups import Cgroup
from kubeletkit.internal.tasks import call_hook


class Cluster:
    """A cluster in a folder. Get one from `up`, `open` or `local_cluster`.

    The handle holds no connection, so any event loop may use it. Failures raise `ClusterError`,
    and wrong arguments `UsageError`.
    """

    node_name = FIRST_NODE
    """The first node's."""

    def __init__(self, setup: Setup) -> None:
        """@private: a handle comes from `up`, `open` or `local_cluster`."""
        self._setup = setup
        self._folder = setup.folder

    @classmethod
    async def up(cls, directory: Path | str, options: ClusterOptions | None = None) -> Self:
        """Starts a cluster that runs until `down`, and returns once its nodes are Ready.

        The folder must be new or empty, or hold a cluster that was killed. Missing programs are
        installed first. If this fails or is cancelled, nothing is left.
        """
        path = Path(os.path.realpath(directory))
        setup, lifeline = await _start(Folder(path), options, keep_folder=os.path.exists(path))
        with lifeline:
            lifeline.send(LET_GO)
        return cls(setup)

    @classmethod
    def open(cls, directory: Path | str) -> Self:
        """Returns the cluster in a folder, running or not."""
        return cls(Setup.read(Folder(Path(os.path.realpath(directory)))))

    @property
    def directory(self) -> Path:
        """The folder that holds all of the cluster's files."""
        return self._folder.path

    @property
    def kubeconfig(self) -> Path:
        """An administrator's."""
        return self._folder.kubeconfig

    @property
    def kubectl(self) -> Path | None:
        """A kubectl of the cluster's release. None if `kubernetes_bin` has none."""
        return self.directory / "bin/kubectl" if "kubectl" in self._setup.programs else None

    @property
    def paths(self) -> KubeletPaths:
        """The first node's sockets and folders, as a process outside it reaches them."""
        return self._folder.paths

    @property
    def options(self) -> ClusterOptions:
        """Those in force now."""
        return self._current().options

    @property
    def feature_gates(self) -> Mapping[str, bool]:
        """The chosen gates, with those that they need and those that the cluster sets itself."""
        return self._current().gates

    @property
    def version(self) -> str:
        """The control plane's, such as "1.34.3"."""
        return self._setup.kubernetes_version

    @property
    def cgroup(self) -> Cgroup | None:
        """The first node's root cgroup. None where limits are not enforced."""
        return _cgroups.as_cgroup(self._setup.cgroups) if self._setup.cgroups else None

    @property
    def nodes(self) -> Mapping[str, ClusterNode]:
        """Each node by its name, the first first."""
        return {
            node.name: ClusterNode(
                name=node.name,
                address=node.address,
                paths=node.folder.paths,
                cgroup=_cgroups.as_cgroup(node.cgroups) if node.cgroups else None,
                component=node.named("node"),
            )
            for node in nodes(self._setup)
        }

    def log(self, component: str) -> Path:
        """Returns the log file of a component that `status` lists."""
        return self._folder.log(self._known(component))

    def pid(self, component: str) -> int | None:
        """Returns a component's process id, or None while it is not running."""
        return control.pids(self._folder).get(self._known(component))

    async def status(self) -> ClusterStatus:
        """Whether the cluster runs, and each component's process and restarts."""
        try:
            answer = await self._ask(do="status")
        except control.NotRunning:
            return ClusterStatus(running=False)
        answer["components"] = tuple(ComponentStatus(**each) for each in answer["components"])
        return ClusterStatus(**answer)

    async def down(self) -> None:
        """Ends every process, and removes the cgroups and files. It can be repeated."""
        await control.end(self._setup)

    async def restart(self, component: str, *, kill: bool = False) -> None:
        """Stops a component, with SIGKILL if `kill`, and returns once it is ready again."""
        await self._ask(do="stop", component=self._known(component), kill=kill)
        await self._ask(do="start")

    async def restart_node(
        self,
        name: str = FIRST_NODE,
        *,
        reboot: bool = False,
        kill: bool = False,
        config: Mapping[str, Any] | None = None,
        adapt_config: bool = False,
        machine: StrPath | None = None,
        while_stopped: Callable[[], object] | None = None,
    ) -> None:
        """Restarts one kubelet or built-in node, and returns once it is serving again.

        Args:
            name: Which node. The others are left as they are.
            reboot: Also end every container and empty /run and the CDI folder, as a power cut does.
            kill: Stop it with SIGKILL.
            config: Replaces its configuration. If the node refuses it, the old one comes back.
            adapt_config: `config` is a real node's, whole: see `ClusterOptions`.
            machine: Replaces its simulated hardware. "" goes back to the real machine.
            while_stopped: Called, or awaited, in between. The node starts even if it raises.
        """
        node, options = node_named(self._current(), name), self.options
        if config is not None:
            if adapt_config:
                config = await adapt(config, options, self._setup.programs)
            options = with_setting(options, name, "config", config)
        if machine is not None:
            options = with_setting(options, name, "machine", machine or None)
            options, machines = _machines.read(options, self._folder)
            # The supervisor that writes version 1 shows no sysfs and serves no devices.
            needs_more = machines or (machine and options.node == "kubelet")
            if needs_more and self._running().folder.read()["version"] == 1:
                raise ClusterError(
                    "an older kubeletkit started this cluster, so it takes only a shape such as "
                    "2x4x2, on the built-in node; `down` and `up` renew it"
                )
            options = devices.with_their_gates(options, self._setup.release, machines)
            _machines.write(machines)
        prepare.check_nodes(options, node.cgroups)
        try:
            if reboot:
                await self._ask(do="power-off", node=node.name)
            else:
                await self._ask(do="stop", component=node.named("node"), kill=kill)
            if while_stopped:
                await call_hook(while_stopped)
        finally:
            await self._ask(do="start", options=to_json(options))

    async def set_feature_gates(self, gates: Mapping[str, bool]) -> None:
        """Replaces `options.feature_gates`, and restarts the components that this affects.

        A gate that is left out goes back to its default. If a component refuses the new
        gates, the old ones come back.
        """
        setup = self._current()
        options = dataclasses.replace(setup.options, feature_gates=gates)
        options = devices.with_their_gates(options, setup.release)
        await prepare.check_gates(dataclasses.replace(setup, options=options))
        prepare.check_nodes(options, setup.cgroups)
        await self._ask(do="start", options=to_json(options))

    async def devices(self, node: str = FIRST_NODE) -> Mapping[str, SimulatedDevice]:
        """The devices that a node serves for its machine file, by name."""
        return await devices.listed(self._running(), node)

    async def fail_device(self, name: str, node: str = FIRST_NODE) -> None:
        """Breaks a simulated device, with its partitions, until `heal_device`.

        It returns once the Node's allocatable or the ResourceSlices show that, or at once while the
        node is stopped. Pods that hold the device keep running.
        """
        await devices.set_health(self._running(), node, name, healthy=False)

    async def heal_device(self, name: str, node: str = FIRST_NODE) -> None:
        """Undoes `fail_device`, and returns once the device can be allocated again."""
        await devices.set_health(self._running(), node, name, healthy=True)

    async def load(self, archive: Path | str, name: str | None = None) -> list[str]:
        """Adds the images of an OCI or `docker save` archive to every node. Returns their names.

        `name` replaces the name in an archive of one image.
        """
        self._known("node")
        if not control.pids(self._folder):
            raise control.NotRunning(self._folder)
        try:
            loaded = [await n.load(self._setup, Path(archive), name) for n in nodes(self._setup)]
            return loaded[0]
        except OSError as error:
            cause = self._folder.cause(error)
            raise ClusterError(f"cannot write to {self._folder.images}: {cause}") from None

    def _current(self) -> Setup:
        with contextlib.suppress(ClusterError):
            if (setup := Setup.read(self._folder)).id == self._setup.id:
                self._setup = setup
        return self._setup

    def _known(self, component: str) -> str:
        names = plan(self._current())
        if component not in names:
            raise UsageError(f"this cluster has no {component!r}, only {', '.join(names)}")
        return component

    def _running(self) -> Setup:
        if not self._setup.is_current():
            raise control.NotRunning(self._folder)
        return self._current()

    async def _ask(self, **request: Any) -> dict[str, Any]:
        return await control.ask(self._running().folder, **request)


@contextlib.asynccontextmanager
async def local_cluster(options: ClusterOptions | None = None) -> AsyncIterator[Cluster]:
    """Runs a cluster in a temporary folder. It goes away even if this process is killed."""
    # Plugins put sockets with long names in the folder, and test runners set a long TMPDIR.
    parent = Path(tempfile.gettempdir()).resolve()
    if len(os.fsencode(parent)) > 16:
        parent = Path("/tmp").resolve()
    folder = Folder(parent / f"kk-{os.urandom(4).hex()}")
    setup, lifeline = await _start(folder, options, keep_folder=False)
    with lifeline:
        cluster = Cluster(setup)
        try:
            yield cluster
        finally:
            await cluster.down()


async def _start(
    folder: Folder, options: ClusterOptions | None, *, keep_folder: bool
) -> tuple[Setup, socket.socket]:
    options, machines = _machines.read(options or ClusterOptions(), folder)
    setup = await prepare.new_setup(folder, options, machines, keep_folder=keep_folder)
    await control.wait_for_killed(folder)
    lock = prepare.take_folder(setup, machines)
    try:
        return setup, await control.launch(setup, lock)
    except BaseException:
        setup.clean_up()
        raise
    finally:
        os.close(lock)
