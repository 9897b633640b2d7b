"""Puts the node together, in the order that keeps a restart invisible."""

import contextlib
import logging
import shutil
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from kubeletkit import machine as _hardware
from kubeletkit.core import KubeletPaths
from kubeletkit.dra.kubelet import ClaimManager
from kubeletkit.internal.kube import ApiError, Client, Events, connect, url
from kubeletkit.internal.tasks import Backoff, Tasks
from kubeletkit.node import _introspection, _server
from kubeletkit.node._boot import Boot
from kubeletkit.node._cm import ContainerManager
from kubeletkit.node._pods import Pods, Services, Wakeups
from kubeletkit.node._presence import Identity, Presence
from kubeletkit.node.config import load_config
from kubeletkit.resize.kubelet import allocated_pods_routes
from kubeletkit.runtime import ImageStore, NodeFacts, Runtime

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class NodeOptions:
    kubeconfig: Path
    config: Path
    name: str
    ip: str
    image_dir: Path
    programs: Path
    machine: str | None
    root_dir: Path
    runtime_dir: Path


@contextlib.asynccontextmanager
async def running_node(options: NodeOptions) -> AsyncIterator[None]:
    """Run the node. Leaving does not stop its containers: the next node adopts them."""
    paths = KubeletPaths(options.root_dir)
    paths.root.mkdir(mode=0o750, parents=True, exist_ok=True)

    config = load_config(options.config)
    gates = config.feature_gates
    machine = _hardware.simulate(options.machine) if options.machine else _hardware.discover()
    storage = shutil.disk_usage(paths.root).total
    allocatable = _hardware.allocatable(machine, config, storage)
    wakeups = Wakeups()

    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        client = await enter(connect(options.kubeconfig))
        tasks = await enter(Tasks())
        events = Events(client, "kubelet", options.name)
        tasks.spawn(events.run())

        runtime = Runtime(
            root=paths.root,
            runtime_dir=options.runtime_dir,
            image_dir=options.image_dir,
            programs=options.programs,
            cgroup_root=config.cgroup_root,
            client=client,
            node=NodeFacts(options.name, options.ip, machine.memory, allocatable),
            on_exit=wakeups.wake,
            event=events.emit,
        )
        claims = ClaimManager(
            paths,
            client,
            options.name,
            gates=gates,
            on_health=wakeups.wake,
            on_driver=wakeups.wake_all,
        )
        # It may refuse the configuration, so it comes before any wait and any change to the pods.
        manager = ContainerManager(
            paths=paths,
            config=config,
            machine=machine,
            allocatable=allocatable,
            advertised=lambda: presence.extended_resources(),
            claims=claims,
            runtime=runtime,
            events=events,
            wake=wakeups.wake,
        )
        boot = Boot(options.runtime_dir)
        ImageStore(options.image_dir).add_host_image()
        await _await_api_server(client, options.name)
        await enter(runtime)
        had_checkpoint = await enter(manager.serve_plugins())

        identity = Identity(
            name=options.name,
            ip=options.ip,
            port=config.port,
            boot_id=boot.id,
            capacity=_hardware.capacity(machine, config, storage),
            allocatable=allocatable,
            enforces_limits=runtime.enforces_limits,
        )
        presence: Presence = Presence(
            client,
            identity,
            manager.device_capacity,
            manager.capacity_changed,
            reset=not had_checkpoint,
        )
        tasks.spawn(presence.informer.run())
        services = Services(
            client=client,
            events=events,
            runtime=runtime,
            container_manager=manager,
            boot=boot,
            wakeups=wakeups,
            host_ip=options.ip,
            longest_back_off=timedelta(seconds=config.max_container_restart_period),
        )
        pods = await enter(Pods(services, options.name))

        # Only now, with its pods admitted again, does the node answer questions about them.
        routes = _introspection.routes(config)
        if gates["KubeletAllocatedPodsEndpoint"]:
            routes += allocated_pods_routes(manager.allocated_pods)
        await enter(_server.serve(config, runtime, pods.find, routes))
        await enter(manager.serve_pod_resources(pods.all))
        tasks.spawn(presence.report())
        tasks.spawn(presence.renew_lease())
        log.info("node %s is up", options.name)
        yield


async def _await_api_server(client: Client, node_name: str) -> None:
    """A server that is starting refuses with every kind of status, so each one is retried."""
    backoff = Backoff(most=0.1)
    said = ""
    while True:
        try:
            await client.list(url("nodes"), fieldSelector=f"metadata.name={node_name}")
            return
        except ApiError as error:
            if error.message != said:
                log.info("waiting for the API server: %s", said := error.message)
        await backoff.sleep()
