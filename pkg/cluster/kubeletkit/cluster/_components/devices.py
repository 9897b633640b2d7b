"""Declares `kubeletkit.simdevices`, which serves the devices of a node's machine file."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from kubeletkit.cluster._components.component import API_READY, Component, Listens
from kubeletkit.cluster._components.node import Node
from kubeletkit.cluster._options import MAX_NODES, ClusterOptions, node_names, of_node
from kubeletkit.cluster._process import python
from kubeletkit.cluster.record import Setup
from kubeletkit.core import UsageError
from kubeletkit.internal.releases import Release, has, lacks

if TYPE_CHECKING:
    from kubeletkit.machine.hardware import DeviceGroup


def served(
    options: ClusterOptions, node: str, unwritten: Mapping[Path, bytes] | None = None
) -> "tuple[DeviceGroup, ...]":
    """The node's devices that have a plugin or a driver. Its file may still be `unwritten`."""
    path = Path(of_node(options, node).machine or "")
    if not path.is_absolute():  # A shape, or the real machine.
        return ()
    try:
        return _served((unwritten or {}).get(path) or path.read_bytes())
    except FileNotFoundError:  # The cluster is down.
        return ()


def socket(node: Node) -> Path:
    return node.folder.path / "run/devices.sock"


def server(setup: Setup, node: Node) -> Component:
    return Component(
        name=node.named("devices"),
        command=python(
            "kubeletkit.simdevices",
            f"--machine={of_node(setup.options, node.name).machine}",
            f"--node-name={node.name}",
            f"--kubeconfig={setup.folder.kubeconfig}",
            f"--state={node.folder.path / 'node/failed_devices'}",
            f"--socket={socket(node)}",
        ),
        leftovers=(socket(node),),
        after=(API_READY,),
        ready=(Listens(socket(node)),),
        on_node=node.name,
        # A new kubelet knows no devices, so its start is not over until they are back.
        follows=node.named("node"),
    )


def needed_gates(
    options: ClusterOptions, release: Release, unwritten: Mapping[Path, bytes] | None
) -> dict[str, bool]:
    """Those that must be switched on for the devices. Refuses devices that cannot be served."""
    gates = {}
    for node in node_names(options):
        for group in served(options, node, unwritten):
            for feature, what in _needs(group):
                chosen = {feature: True, **options.feature_gates}
                if cause := lacks(feature, release, chosen):
                    raise UsageError(f"serving the machine's {group.name} {what} {cause}")
                if not has(feature, release, options.feature_gates):
                    gates[feature] = True
    return gates


def _needs(group: "DeviceGroup") -> Iterator[tuple[str, str]]:
    if group.driver:
        yield "ResourceAPI", "with a DRA driver"
        yield "DynamicResourceAllocation", "with a DRA driver"
    if group.partitions:
        yield "DRAPartitionableDevices", "with partitions"
        # Until counters have slices of their own, a device and its partitions must fit in one.
        parts = [(1, group.capacity), *((kind.count, kind.capacity) for kind in group.partitions)]
        if sum(n for n, _ in parts) > 128 or sum(n * len(used) for n, used in parts) > 1024:
            yield "CountersInOwnSlices", "with so many partitions"
    if group.shared:
        yield "DRAConsumableCapacity", "as shared devices"
    attributes = group.attributes, *(kind.attributes for kind in group.partitions)
    if any(isinstance(value, tuple) for each in attributes for value in each.values()):
        yield "DRAListTypeAttributes", "with lists as attributes"


@functools.lru_cache(MAX_NODES)
def _served(file: bytes) -> "tuple[DeviceGroup, ...]":
    from kubeletkit.machine.file import parse

    groups = parse(file, "the machine file").devices
    return tuple(group for group in groups if group.resource or group.driver)
