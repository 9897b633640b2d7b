"""Resolves a pod's spec into what the runtime takes: variables, command and mounts."""

import asyncio
from pathlib import Path

from kubeletkit.images.store import Image
from kubeletkit.internal.kube import url
from kubeletkit.internal.model import Json, all_containers, ephemeral_containers, namespace, uid
from kubeletkit.node import _environment
from kubeletkit.node._dns import resolv_conf
from kubeletkit.node._pods.dependencies import Dependencies
from kubeletkit.node._services import service_links
from kubeletkit.node._volumes.manager import VolumeManager
from kubeletkit.node._volumes.plugins import VolumeHost
from kubeletkit.runtime import ContainerConfig, SandboxConfig, StartFailure

_SYNC_SECONDS = 5
_RESOLV_CONF = Path("/etc/resolv.conf")


def volume_host(deps: Dependencies, pod: Json) -> VolumeHost:
    fs_group = (pod["spec"].get("securityContext") or {}).get("fsGroup")
    return VolumeHost(
        pod=pod,
        on_disk=deps.root / "pods" / uid(pod),
        in_memory=deps.runtime_dir / "pods" / uid(pod),
        fs_group=None if deps.runtime.rootless else fs_group,
        memory_limit=deps.container_manager.pod_limits(pod).memory,
        create_tmpfs=deps.runtime.create_tmpfs,
        create_hugetlbfs=deps.runtime.create_hugetlbfs,
        node=deps.node,
        client=deps.client,
        objects=deps.objects,
        wake=lambda: deps.wakeups.wake(uid(pod)),
    )


def sandbox_config(deps: Dependencies, pod: Json) -> SandboxConfig:
    inherited = None
    if pod["spec"].get("hostNetwork") and deps.shares_network:
        inherited = _RESOLV_CONF.read_text(errors="replace") if _RESOLV_CONF.exists() else ""
    resolver, warnings = resolv_conf(pod, deps.cluster_dns, deps.node.cluster_domain, inherited)
    for reason, message in warnings:
        deps.events.emit(pod, "Warning", reason, message)
    return SandboxConfig(
        pod=pod,
        hostname=_environment.hostname(pod, deps.node),
        etc_hosts=lambda: _environment.hosts_file(pod, deps.node, own_address(deps, pod)),
        resolv_conf=resolver,
        limits=deps.container_manager.pod_limits(pod),
        relay=deps.api_server,
        hugepages=deps.container_manager.pod_hugepages(pod),
    )


def own_address(deps: Dependencies, pod: Json) -> str:
    """Where a pod is reached from inside its network: at its IP, if that network has it."""
    if pod["spec"].get("hostNetwork") and not deps.shares_network:
        return deps.node.ip
    return deps.runtime.pod_ip(uid(pod)) or "127.0.0.1"


async def container_config(
    deps: Dependencies, pod: Json, name: str, image: Image, volumes: VolumeManager
) -> ContainerConfig:
    """Call it right before each start, since device plugins are told. Raises `StartFailure`."""
    options = await deps.container_manager.run_options(pod, find_container(pod, name))
    pod = deps.container_manager.allocated(pod)
    container = find_container(pod, name)
    objects = {
        (kind, key): await deps.client.find(url(f"{kind}s", namespace(pod), key))
        for kind, key in _environment.referenced_objects(container)
    }
    services = await _services(deps, pod) | _environment.service_variables(pod, deps.api_server)
    # The status may not show the address yet, or still show the one from before a reboot.
    addressed = pod | {"status": {"podIP": deps.runtime.pod_ip(uid(pod))}}
    own = _environment.environment(addressed, container, deps.node, objects, services)
    env = {**options.edits.env, **own}
    args = _environment.command_line(container, image, env)
    mounts = await volumes.mounts(container, env)
    score = _environment.oom_score_adj(pod, container, deps.node.capacity["memory"].value)
    return ContainerConfig(pod, container, image, args, env, mounts, score, options)


def find_container(pod: Json, name: str) -> Json:
    return next(c for c in all_containers(pod) + ephemeral_containers(pod) if c["name"] == name)


async def _services(deps: Dependencies, pod: Json) -> dict[str, str]:
    try:
        async with asyncio.timeout(_SYNC_SECONDS):
            await deps.services.synced.wait()
    except TimeoutError:
        message = "services have not yet been read at least once, cannot construct envvars"
        raise StartFailure.config(message) from None
    return service_links(pod, deps.services.objects.values())
