"""Kubernetes' standard device attributes, which let a claim align devices of different drivers."""

import re
from pathlib import Path

from kubeletkit.core import KubeletKitError, StrPath, UsageError
from kubeletkit.dra._attributes import Attribute

_DOMAIN = "resource.kubernetes.io"
_ADDRESS = re.compile(r"([0-9a-f]{4,8}):([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")


def pci_attributes(
    device: StrPath, *, numa_list: bool = False, sysfs: StrPath = "/sys"
) -> dict[str, Attribute]:
    """The attributes `pciBusID`, `pcieRoot` and `numaNode` of `resource.kubernetes.io`.

    `numaNode` is left out where the kernel knows none. Raises `KubeletKitError` if the device is
    not there, or not on a PCI bus.

    Args:
        device: an address such as "0000:3b:00.0", or a path in sysfs that leads to the device or
            to a child of it, such as "/sys/class/net/eth0".
        numa_list: give `numaNode` as a list: the device's own, then the nearest on its socket.
        sysfs: where sysfs is mounted.
    """
    root = Path(sysfs).resolve()
    if address := _ADDRESS.fullmatch(str(device).lower()):
        # Vendors' libraries write the domain with eight digits, and the kernel with four.
        path = root / "bus/pci/devices" / f"{int(address[1], 16):04x}:{address[2]}"
    elif not (path := Path(device)).is_absolute():
        raise UsageError(f"{str(device)!r} is no PCI address like 0000:3b:00.0 and no full path")
    try:
        path = path.resolve(strict=True)
        on_bus = [each for each in (path, *path.parents) if _ADDRESS.fullmatch(each.name)]
        if not on_bus:
            raise KubeletKitError(f"{device} is not on a PCI bus: it is {path}")
        found: dict[str, Attribute] = {
            f"{_DOMAIN}/pciBusID": on_bus[0].name,
            f"{_DOMAIN}/pcieRoot": on_bus[-1].parent.name,
        }
        file = on_bus[0] / "numa_node"  # A kernel without NUMA has none.
        if file.exists() and (node := int(file.read_text())) >= 0:
            system = root / "devices/system"
            found[f"{_DOMAIN}/numaNode"] = (node, *_nearest(system, node)) if numa_list else node
    except (OSError, ValueError) as error:
        raise KubeletKitError(f"cannot read the PCI device {device}: {error}") from None
    return found


def _nearest(system: Path, node: int) -> list[int]:
    """The other NUMA nodes at the least distance, if they are on the same socket."""

    def sockets(of: int) -> set[str]:
        files = system.glob(f"node/node{of}/cpu[0-9]*/topology/physical_package_id")
        return {file.read_text() for file in files}

    nodes = sorted(int(path.name.removeprefix("node")) for path in system.glob("node/node[0-9]*"))
    distances = map(int, (system / f"node/node{node}/distance").read_text().split())
    others = {n: far for n, far in zip(nodes, distances, strict=True) if n != node}
    near = {n: far for n, far in others.items() if sockets(n) & sockets(node)}
    return [n for n, far in near.items() if far == min(near.values())]
