"""Builds replies in the kubelet's shape, which has one entry for each device and NUMA node."""

from collections.abc import Iterable, Iterator

from kubeletkit.internal import model
from kubeletkit.internal.model import Json, name, namespace
from kubeletkit.podresources.kubelet._source import (
    ClaimRecord,
    DeviceRecord,
    MemoryRecord,
    MemorySource,
    Source,
)
from kubeletkit.proto.podresources.v1 import api_pb2 as v1
from kubeletkit.proto.podresources.v1alpha1 import api_pb2 as v1alpha1


def pod_resources(source: Source, pod: Json, *, with_claims: bool) -> v1.PodResources:
    reply = v1.PodResources(name=name(pod), namespace=namespace(pod))
    sidecars = filter(model.is_sidecar, model.init_containers(pod))
    memory = source.memory if isinstance(source, MemorySource) else lambda *_: ()
    for container in (*sidecars, *model.app_containers(pod)):
        reply.containers.add(
            name=container["name"],
            devices=_entries(source.devices(pod, container)),
            cpu_ids=sorted(source.cpus(pod, container)),
            memory=map(_block, memory(pod, container)),
            dynamic_resources=map(_claim, source.claims(pod, container) if with_claims else ()),
        )
    return reply


def pod_resources_v1alpha1(source: Source, pod: Json) -> v1alpha1.PodResources:
    reply = v1alpha1.PodResources(name=name(pod), namespace=namespace(pod))
    for container in model.app_containers(pod):
        devices = reply.containers.add(name=container["name"]).devices
        for entry in _entries(source.devices(pod, container)):
            devices.add(resource_name=entry.resource_name, device_ids=entry.device_ids)
    return reply


def allocatable(source: Source) -> v1.AllocatableResourcesResponse:
    # The kubelet omits a device whose topology is set but empty. Monitors must cope with that.
    devices = (d for d in source.allocatable_devices() if d.numa_nodes is None or d.numa_nodes)
    memory = source.allocatable_memory() if isinstance(source, MemorySource) else ()
    return v1.AllocatableResourcesResponse(
        devices=_entries(devices),
        cpu_ids=sorted(source.allocatable_cpus()),
        memory=(_block(block) for block in memory if block.size),
    )


def _block(block: MemoryRecord) -> v1.ContainerMemory:
    nodes = v1.TopologyInfo(nodes=[v1.NUMANode(ID=node) for node in sorted(block.numa_nodes)])
    return v1.ContainerMemory(memory_type=block.type, size=block.size, topology=nodes)


def _entries(devices: Iterable[DeviceRecord]) -> Iterator[v1.ContainerDevices]:
    for device in devices:
        if not device.numa_nodes:
            yield v1.ContainerDevices(resource_name=device.resource, device_ids=[device.id])
        for node in device.numa_nodes or ():
            entry = v1.ContainerDevices(resource_name=device.resource, device_ids=[device.id])
            entry.topology.nodes.add(ID=node)
            yield entry


def _claim(claim: ClaimRecord) -> v1.DynamicResource:
    reply = v1.DynamicResource(claim_name=claim.name, claim_namespace=claim.namespace)
    for device in claim.devices:
        reply.claim_resources.add(
            driver_name=device.driver,
            pool_name=device.pool,
            device_name=device.device,
            share_id=device.share_id,
            cdi_devices=[v1.CDIDevice(name=cdi_name) for cdi_name in device.cdi_devices],
        )
    return reply
