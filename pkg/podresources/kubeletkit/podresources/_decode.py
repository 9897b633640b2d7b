"""Turns replies into values, undoing the wire's repetitions and its lack of order."""

from collections.abc import Iterable

from kubeletkit.podresources import _values as values
from kubeletkit.proto.podresources.v1 import api_pb2 as v1


def pods(reply: v1.ListPodResourcesResponse) -> tuple[values.Pod, ...]:
    return tuple(sorted(map(pod, reply.pod_resources), key=lambda p: (p.namespace, p.name)))


def pod(message: v1.PodResources) -> values.Pod:
    containers = tuple(
        values.Container(
            name=container.name,
            devices=_devices(container.devices),
            cpus=frozenset(container.cpu_ids),
            memory=_memory(container.memory),
            claims=_claims(container.dynamic_resources),
        )
        for container in message.containers
    )
    return values.Pod(
        message.name,
        message.namespace,
        containers,
        frozenset(message.cpu_ids),
        _memory(message.memory),
    )


def resources(reply: v1.AllocatableResourcesResponse) -> values.Resources:
    cpus = frozenset(reply.cpu_ids)
    return values.Resources(_devices(reply.devices), cpus, _memory(reply.memory))


def _devices(entries: Iterable[v1.ContainerDevices]) -> tuple[values.Device, ...]:
    # A device on several NUMA nodes comes once for each, and an entry may list several IDs.
    nodes: dict[tuple[str, str], set[int]] = {}
    for entry in entries:
        on = _numa_nodes(entry.topology)
        for device_id in entry.device_ids:
            nodes.setdefault((entry.resource_name, device_id), set()).update(on)
    return tuple(values.Device(*key, tuple(sorted(nodes[key]))) for key in sorted(nodes))


def _memory(blocks: Iterable[v1.ContainerMemory]) -> tuple[values.Memory, ...]:
    found = (values.Memory(b.memory_type, b.size, _numa_nodes(b.topology)) for b in blocks)
    return tuple(sorted(found, key=lambda block: (block.type, block.numa_nodes)))


def _numa_nodes(topology: v1.TopologyInfo) -> tuple[int, ...]:
    return tuple(sorted({node.ID for node in topology.nodes}))


def _claims(entries: Iterable[v1.DynamicResource]) -> tuple[values.Claim, ...]:
    # A kubelet repeats devices and CDI names when several pods have prepared the claim.
    claims: dict[tuple[str, str], dict[tuple[str, str, str, str], set[str]]] = {}
    for entry in entries:
        devices = claims.setdefault((entry.claim_name, entry.claim_namespace), {})
        for d in entry.claim_resources:
            names = devices.setdefault(
                (d.driver_name, d.pool_name, d.device_name, d.share_id), set()
            )
            names.update(cdi.name for cdi in d.cdi_devices)
    return tuple(
        values.Claim(
            *key,
            tuple(
                values.ClaimDevice(driver, pool, device, share or None, tuple(sorted(names)))
                for (driver, pool, device, share), names in sorted(claims[key].items())
            ),
        )
        for key in sorted(claims)
    )
