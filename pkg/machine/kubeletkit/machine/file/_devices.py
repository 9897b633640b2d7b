"""Reads a machine file's devices.

What a driver will publish is checked by `kubeletkit.dra` itself. That is imported late, since it
takes longer than all else here.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kubeletkit.core import Quantity
from kubeletkit.internal.documents import Fields
from kubeletkit.machine.file._values import blaming, count
from kubeletkit.machine.hardware import DeviceGroup, Partition, PciDevice

_MAX_DEVICES = 1024
_MAX_WITH_PARTITIONS = 4096
_TOO_MANY_PARTS = f"the limit is {_MAX_WITH_PARTITIONS} devices with their parts"
_DRA_KEYS = ("attributes", "capacity", "shared", "partitions")
_KEYS = (
    *("name", "count", "numaNodes", "resource", "driver"),
    *("pciAddress", "vendor", "device", "class", *_DRA_KEYS),
)
_ADDRESS = re.compile(r"(?:([0-9a-f]{4}):)?([0-9a-f]{2}):([01][0-9a-f])\.([0-7])")
# A driver adds these to every device.
_STANDARD = {
    "partition": 0,
    **{f"resource.kubernetes.io/{name}": 0 for name in ("pciBusID", "pcieRoot", "numaNode")},
}


def read_devices(machine: Fields, numa_nodes: Sequence[int]) -> tuple[DeviceGroup, ...]:
    sections = machine.sections("devices")
    counts = [count(fields, "count", _MAX_DEVICES, 1) for fields in sections]
    if sum(counts) > _MAX_DEVICES:
        raise machine.error("devices", f"there are {sum(counts)}; the limit is {_MAX_DEVICES}")
    if sum(counts) + sum(len(f.sections("partitions")) for f in sections) > _MAX_WITH_PARTITIONS:
        raise machine.error("devices", _TOO_MANY_PARTS)
    given = list(map(_given_addresses, sections, counts))
    bus, groups = _Bus(itertools.chain(*given)), []
    names: set[str] = set()
    for fields, many, own in zip(sections, counts, given, strict=True):
        fields.only(_KEYS)
        name = fields.parsed("name", _name)
        nodes = _numa_nodes(fields, numa_nodes, many)
        addresses = bus.place(fields, nodes, own)
        members = (PciDevice(f"{name}-{n}", nodes[n], addresses[n], "") for n in range(many))
        group = DeviceGroup(
            name,
            tuple(members),
            resource=fields.parsed("resource", _resource, None),
            vendor=fields.parsed("vendor", _pci_id, 0x1234),
            device=fields.parsed("device", _pci_id, 1),
            device_class=fields.parsed("class", _pci_class, 0x120000),
        )
        groups.append(group := _with_driver(fields, group))
        for each in _names(group):
            if each in names:
                raise fields.error("name", f"two devices would be named {each}")
            names.add(each)
            if len(names) > _MAX_WITH_PARTITIONS:
                raise fields.error("partitions", _TOO_MANY_PARTS)
    return tuple(replace(g, members=tuple(map(bus.with_root, g.members))) for g in groups)


def _names(group: DeviceGroup) -> Iterator[str]:
    for member in group.members:
        yield member.name
        for partition in group.partitions:
            yield from (f"{member.name}-{partition.name}-{n}" for n in range(partition.count))


def _numa_nodes(fields: Fields, known: Sequence[int], many: int) -> list[int | None]:
    """Each device's. The first few are on the first node, and so on."""
    chosen = fields.get("numaNodes", list[int], known)
    if unknown := set(chosen).difference(known):
        raise fields.error(
            "numaNodes", f"there is no NUMA node {min(unknown)}; the last is {known[-1]}"
        )
    if "numaNodes" in fields and len(chosen) > many:
        raise fields.error("numaNodes", f"lists {len(chosen)}, but the count is {many}")
    return [chosen[n * len(chosen) // many] if chosen else None for n in range(many)]


def _given_addresses(fields: Fields, many: int) -> Sequence[int]:
    with blaming(fields, "pciAddress"):
        given = [_parse_address(text) for text in fields.get("pciAddress", list[str], ())]
        if len(given) == 1:  # The next functions follow, as an SR-IOV card's do.
            return range(given[0], given[0] + many)
        if given and len(given) != many:
            raise ValueError(f"lists {len(given)}, but the count is {many}")
    return given


class _Bus:
    """Hands out PCI addresses. A NUMA node has one root complex in each domain that it uses."""

    def __init__(self, given: Iterable[int]) -> None:
        self._given_domains = {address >> 16 for address in given}
        self._taken: set[str] = set()
        self._node_of: dict[str, int | None] = {}  # by bus, such as 0000:3b
        self._chosen: Counter[int | None] = Counter()

    def place(self, fields: Fields, nodes: Sequence[int | None], given: Sequence[int]) -> list[str]:
        with blaming(fields, "pciAddress"):
            addresses = [_format_address(n) for n in given or map(self._choose, nodes)]
            for address, node in zip(addresses, nodes, strict=True):
                if address in self._taken:
                    raise ValueError(f"two devices would be at {address}")
                if self._node_of.setdefault(address[:7], node) != node:
                    raise ValueError(
                        f"the bus {address[:7]} cannot be on two NUMA nodes; "
                        "choose one in numaNodes, or list an address for each device"
                    )
                self._taken.add(address)
        return addresses

    def with_root(self, device: PciDevice) -> PciDevice:
        domain, node = device.address[:4], device.numa_node
        first = min(bus for bus, on in self._node_of.items() if (bus[:4], on) == (domain, node))
        return replace(device, root=f"pci{first}")

    def _choose(self, node: int | None) -> int:
        """In a domain of the node's own, so that it avoids the addresses that the file gives."""
        slot, bus = divmod(self._chosen[node], 256)
        self._chosen[node] += 1
        domains = itertools.count(0x100 if node is None else node + 1, 0x100)
        domain = next(each for each in domains if each not in self._given_domains)
        return domain << 16 | bus << 8 | slot << 3


def _parse_address(text: str) -> int:
    if not (match := _ADDRESS.fullmatch(text.lower())):
        raise ValueError(f"{text[:40]!r} is not a PCI address like 0000:3b:00.0")
    domain, bus, slot, function = (int(part, 16) for part in match.groups("0"))
    return domain << 16 | bus << 8 | slot << 3 | function


def _format_address(number: int) -> str:
    domain, bus, slot = number >> 16 & 0xFFFF, number >> 8 & 0xFF, number >> 3 & 0x1F
    return f"{domain:04x}:{bus:02x}:{slot:02x}.{number & 7}"


def _pci_id(text: str) -> int:
    if not re.fullmatch(r"(0x)?[0-9a-f]{4}", text.lower()):
        raise ValueError(f"{text[:40]!r} is not four hexadecimal digits, such as 10de")
    return int(text, 16)


def _pci_class(text: str) -> int:
    if not (match := re.fullmatch(r"(?:0x)?([0-9a-f]{4}([0-9a-f]{2})?)", text.lower())):
        raise ValueError(f"{text[:40]!r} is not four or six hexadecimal digits, such as 0302")
    return int(match[1].ljust(6, "0"), 16)


def _name(text: str) -> str:
    # Two of these and their numbers make a partition's name, which is a DNS label.
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,22}[a-z0-9])?", text):
        raise ValueError(
            f"{text[:40]!r} must be at most 24 lower-case letters, digits and '-', "
            "with a letter or digit at each end"
        )
    return text


def _resource(text: str) -> str:
    from kubeletkit.deviceplugin.protocol import resource_name_problem

    if problem := resource_name_problem(text):
        raise ValueError(f"{text[:80]!r} is no resource name: {problem}")
    return text


def _with_driver(fields: Fields, group: DeviceGroup) -> DeviceGroup:
    if "driver" not in fields:
        for key in filter(fields.__contains__, _DRA_KEYS):
            raise fields.error(key, "only DRA has this, so it needs a driver")
        return group
    if group.resource:
        raise fields.error("driver", "give a resource for a device plugin or a driver, not both")
    from kubeletkit.dra.names import check_label, check_subdomain

    with blaming(fields, "driver"):
        check_subdomain("the name", driver := fields.text("driver"), 63)
    attributes, capacity = _properties(fields, group.name, {})
    shared = fields.get("shared", bool, False)
    if shared and "partitions" in fields:
        raise fields.error("shared", "a device is either shared or has partitions")
    group = replace(group, driver=driver, attributes=attributes, capacity=capacity, shared=shared)
    for key in capacity if "partitions" in fields else ():
        with blaming(fields.section("capacity"), key):
            check_label("as a counter that partitions draw on,", key)
    partitions = tuple(_partition(each, group) for each in fields.sections("partitions"))
    return replace(group, partitions=partitions)


def _partition(fields: Fields, whole: DeviceGroup) -> Partition:
    fields.only(("name", "count", "capacity", "attributes"))
    name, many = fields.parsed("name", _name), count(fields, "count", 64)
    attributes, capacity = _properties(fields, name, whole.attributes)
    if not capacity:
        raise fields.error("capacity", "is required: it is what a part takes from its device")
    for key, amount in capacity.items():
        if key not in whole.capacity:
            raise fields.section("capacity").error(key, "the whole device has no such capacity")
        if amount.milli * many > whole.capacity[key].milli:
            raise fields.section("capacity").error(
                key, f"{many} parts of {amount} exceed the device's {whole.capacity[key]}"
            )
    return Partition(name, many, capacity, attributes)


def _properties(
    fields: Fields, name: str, inherited: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Quantity]]:
    """The attributes and the capacity."""
    from kubeletkit.dra import Device

    section, attributes = fields.section("attributes"), {}
    for key, value in section.raw.items():
        with blaming(section, key):
            if key in _STANDARD:
                raise ValueError("the driver sets this itself; leave it out")
            attributes[key] = _attribute(value)
            Device(name, attributes={key: attributes[key]})
    with blaming(fields, "attributes"):
        Device(name, attributes=(together := {**_STANDARD, **inherited, **attributes}))
    capacity = fields.get("capacity", dict[str, Quantity], dict[str, Quantity]())
    with blaming(fields, "capacity"):
        Device(name, attributes=together, capacity=capacity)
    return attributes, capacity


def _attribute(value: Any) -> Any:
    from kubeletkit.dra import Version

    if isinstance(value, list):
        return tuple(map(_attribute, value))
    if isinstance(value, dict) and value.keys() == {"version"}:
        return Version(str(_attribute(value["version"])))
    # DRA has no fractions, and 0403 was not meant as octal: both stay as they were written.
    spelling = getattr(value, "spelling", str(value))
    if isinstance(value, int | float) and not isinstance(value, bool):
        return int(value) if re.fullmatch(r"0|-?[1-9][0-9]*", spelling) else spelling
    return value
