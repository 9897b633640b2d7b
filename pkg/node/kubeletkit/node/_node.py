"""Puts the node together, in the order that keeps a restart invisible."""

import contextlib
import json
import logging
import shutil
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit

from kubeletkit.core import KubeletPaths
from kubeletkit.dra.kubelet import ClaimManager
from kubeletkit.internal.kube import ApiError, Client, Events, Informer, connect, url
from kubeletkit.internal.releases import Release, parse_release
from kubeletkit.internal.tasks import Backoff, Tasks
from kubeletkit.machine import file, hardware
from kubeletkit.machine.config import allocatable, capacity
from kubeletkit.node import _server
from kubeletkit.node._admission_metrics import AdmissionMetrics
from kubeletkit.node._boot import Boot
from kubeletkit.node._cm.manager import ContainerManager
from kubeletkit.node._images import NodeImages
from kubeletkit.node._lease import renew_lease
from kubeletkit.node._node_status import NodeInfo, NodeStatusManager, declared_features
from kubeletkit.node._pods.dependencies import Dependencies, Wakeups
from kubeletkit.node._pods.workers import PodWorkers
from kubeletkit.node._server.holdings import holdings_route
from kubeletkit.node._server.reports import report_routes
from kubeletkit.node._volumes.objects import ObjectCache
from kubeletkit.node.config import load_config
from kubeletkit.resize.kubelet import allocated_pods_routes
from kubeletkit.runtime import NetworkConfig, Runtime
from kubeletkit.runtime.crun import CrunRuntime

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
    pull_socket: Path | None = None
    network: Path | None = None


@contextlib.asynccontextmanager
async def running_node(
    options: NodeOptions, make_runtime: Callable[..., Runtime] = CrunRuntime
) -> AsyncIterator[None]:
    """Run the node. Leaving does not stop its containers: the next node adopts them."""
    paths = KubeletPaths(options.root_dir)
    paths.root.mkdir(mode=0o750, parents=True, exist_ok=True)

    config = load_config(options.config)
    gates = config.feature_gates
    machine = file.load(options.machine) if options.machine else hardware.discover()
    storage = shutil.disk_usage(paths.root).total
    for_pods = allocatable(machine, config, storage)
    root, runtime_dir = paths.root.absolute(), options.runtime_dir.absolute()
    images = NodeImages(options.image_dir.absolute(), options.pull_socket)
    network = _read_network(options.network) if options.network else None
    wakeups = Wakeups()

    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        client = await enter(connect(options.kubeconfig))
        tasks = await enter(Tasks())
        events = Events(client, "kubelet", options.name)
        tasks.spawn(events.run())

        runtime = make_runtime(
            root=root,
            runtime_dir=runtime_dir,
            programs=options.programs.absolute(),
            cgroup_root=config.cgroup_root,
            on_exit=wakeups.wake,
            event=events.emit,
            network=network,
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
            allocatable=for_pods,
            advertised=lambda: node_status.extended_resources(),
            claims=claims,
            runtime=runtime,
            events=events,
            wake=wakeups.wake,
        )
        boot = Boot(options.runtime_dir)
        images.loaded.add_host_image()
        release = await _await_api_server(client, options.name)
        manager.follow(release)
        await enter(runtime)
        had_checkpoint = await enter(manager.serve_plugins())

        node = NodeInfo(
            name=options.name,
            ip=options.ip,
            port=config.port,
            boot_id=boot.id,
            cluster_domain=config.cluster_domain,
            capacity=capacity(machine, config, storage),
            allocatable=for_pods,
            enforces_limits=runtime.enforces_limits,
            features=declared_features(config, release),
            simulated=machine.simulated,
        )
        node_status: NodeStatusManager = NodeStatusManager(
            client,
            node,
            manager.device_capacity,
            manager.capacity_changed,
            reset=not had_checkpoint,
        )
        tasks.spawn(node_status.informer.run())
        services = Informer(client, url("services"), max_delay=2.0)
        tasks.spawn(services.run())
        server = urlsplit(client.credentials.server)
        pod_tasks = await enter(Tasks())  # These end before the runtime and the managers do.
        deps = Dependencies(
            client=client,
            events=events,
            runtime=runtime,
            container_manager=manager,
            admissions=AdmissionMetrics(),
            boot=boot,
            wakeups=wakeups,
            node=node,
            images=images,
            objects=ObjectCache(client, pod_tasks),
            services=services,
            tasks=pod_tasks,
            root=root,
            runtime_dir=runtime_dir,
            api_server=(server.hostname or "127.0.0.1", server.port or 443),
            cluster_dns=config.cluster_dns,
            shares_network=network is None or network.alone,
            longest_back_off=timedelta(seconds=config.max_container_restart_period),
        )
        pods = PodWorkers(deps)
        await pods.start()

        # Only now, with its pods admitted again, does the node answer questions about them.
        serves_allocated = gates["KubeletAllocatedPodsEndpoint"]
        routes = allocated_pods_routes(manager.allocated_pods) if serves_allocated else []
        pod_resources = manager.serve_pod_resources(pods.all, release)
        metrics = [*manager.metrics, *pod_resources.metrics, *deps.admissions.families]
        routes += [*report_routes(pods.all, metrics), holdings_route(paths, config)]
        await enter(_server.serve(config, runtime, pods.find, routes))
        await enter(pod_resources)
        tasks.spawn(node_status.run())
        tasks.spawn(renew_lease(client, lambda: node_status.node))
        log.info("node %s is up", options.name)
        yield


def _read_network(path: Path) -> NetworkConfig:
    given = json.loads(path.read_bytes())
    return NetworkConfig(Path(given["node"]), Path(given["plugins"]), given["cni"], given["alone"])


async def _await_api_server(client: Client, node_name: str) -> Release:
    """Returns its release. One that is starting refuses with any status, so each is retried."""
    backoff = Backoff(most=0.1)
    said = ""
    while True:
        try:
            await client.list(url("nodes"), fieldSelector=f"metadata.name={node_name}")
            return parse_release((await client.get("/version"))["gitVersion"])
        except ApiError as error:
            if error.message != said:
                log.info("waiting for the API server: %s", said := error.message)
        await backoff.sleep()
