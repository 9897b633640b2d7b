"""The plugin that offers what a scan finds, and scans again when /dev changes."""

import contextlib
import itertools
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from pathlib import Path

from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.deviceplugin import Allocation, Device, DeviceNode, DevicePlugin, Mount, _wire
from kubeletkit.deviceplugin.host._checkpoint import Allocations
from kubeletkit.deviceplugin.host._config import HostResource
from kubeletkit.deviceplugin.host._grants import Grant, Host, device_id, split_id
from kubeletkit.deviceplugin.host.cdi import CdiFile, cdi_name
from kubeletkit.deviceplugin.host.scan import Unit, is_glob, places, scan
from kubeletkit.deviceplugin.host.watch import Found, Rescanner


def host_plugin(
    resource: HostResource,
    root: Path = Path("/"),
    *,
    state: Path | None = None,
    cdi: Path | None = None,
) -> DevicePlugin:
    """A plugin for `resource`.

    It remembers its allocations below the kubelet's directory `state`, or else only while it runs.
    With a `cdi` directory, it hands devices over by CDI name.
    """
    sources = len(resource.paths) + len(resource.groups)
    several = sources > 1 or resource.usb or any(map(is_glob, resource.paths))
    spread = resource.count > 1 and several and not resource.together
    return (_SpreadingPlugin if spread else _HostPlugin)(resource, root, state, cdi)


def preview(resource: HostResource) -> list[Unit]:
    """What the plugin would offer now. Raises UsageError if it would refuse to start."""
    units = scan(resource)
    try:
        _wire.listing(_wire.index(_shares(Host(units), {}, resource.count)).values())
    except UsageError as error:
        raise UsageError(f"{resource.name}: {error}") from error
    return units


def _shares(host: Host, grants: Mapping[str, Grant], count: int) -> Iterator[Device]:
    offers = host.offers(grants)
    for share in range(count if host.units else 0):
        for name, unit in offers[share].items():
            yield Device(device_id(name, share), numa_nodes=unit.numa_nodes, data=unit)


class _HostPlugin(DevicePlugin):
    _allocations: Allocations

    def __init__(
        self, config: HostResource, root: Path, state: Path | None, cdi: Path | None
    ) -> None:
        self.resource = config.name
        self._config = config
        self._root = root
        self._state = state
        self._cdi = CdiFile(cdi, config) if cdi else None
        self._rescanner = Rescanner(config, root, config.name)

    async def lifespan(self) -> AsyncIterator[None]:
        if self._cdi:
            self._cdi.check_directory()
        with contextlib.ExitStack() as stack:
            state = self._state or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._allocations = Allocations(state, self.resource)
            async with self._rescanner.watching():
                yield

    async def devices(self) -> AsyncIterator[Iterator[Device]]:
        async with contextlib.aclosing(self._rescanner.offers(self._rescan)) as offers:
            async for offer in offers:
                yield offer

    def allocate(self, devices: Sequence[Device]) -> Allocation:
        with self._current() as (host, saved):
            offers, units = host.offers(saved.grants), {}
            for device in devices:
                name, share = split_id(device.id)
                if name not in offers[share]:
                    raise KubeletKitError(f"the device {device.id} has just been removed")
                units[device.id] = offers[share][name]
            files = places(units.values()).items()
            held = host.follow(saved.grants).values()
            grants = {
                unit: Grant(unit.files, cdi_name(unit.files, host, held) if self._cdi else None)
                for unit in dict.fromkeys(units.values())
            }
            saved.add({id_: grants[unit] for id_, unit in units.items()})
        if self._cdi:
            return Allocation(cdi_devices=[grant.cdi for grant in grants.values() if grant.cdi])
        permissions = self._config.permissions
        return Allocation(
            device_nodes=[
                DeviceNode(path, inside, permissions=permissions)
                for inside, (path, file) in files
                if file.is_device
            ],
            mounts=[
                Mount(path, inside, read_only="w" not in permissions)
                for inside, (path, file) in files
                if not file.is_device
            ],
        )

    def pre_start(self, devices: Sequence[Device]) -> None:
        with self._current() as (host, saved):
            offers = host.offers(saved.grants)
            for device in devices:
                if problem := host.problem(device.id, saved.find(device.id), offers):
                    raise KubeletKitError(f"the device {device.id} of {self.resource} {problem}")

    def _rescan(self) -> Found[Iterator[Device]]:
        grants: Mapping[str, Grant] = {}
        if self._allocations.reachable():
            with self._current() as (host, saved):
                grants = saved.grants
        else:
            host = self._scan()
        count = self._config.count
        return Found(host.units, lambda: _shares(host, grants, count), host.renamed(grants))

    def _scan(self) -> Host:
        return Host(scan(self._config, self._root), cdi=bool(self._cdi))

    @contextlib.contextmanager
    def _current(self) -> Iterator[tuple[Host, Allocations]]:
        """The host and the allocations as they are now. Both files are then made to agree."""
        with self._allocations.locked() as saved:
            host = self._scan()
            saved.load(host.units)
            try:
                yield host, saved
            finally:
                followed = host.follow(saved.grants)
                if self._cdi:
                    self._cdi.update(host, followed.values())
                saved.amend(followed)


class _SpreadingPlugin(_HostPlugin):
    """Gives a container shares of different devices, the least used first."""

    async def prefer(
        self, available: Sequence[Device], required: Sequence[Device], count: int
    ) -> list[Device]:
        shares: defaultdict[str, list[Device]] = defaultdict(list)
        for device in available:
            shares[device.data.name].append(device)
        held = {device.data.name for device in required}
        order = sorted(shares, key=lambda unit: (unit in held, -len(shares[unit])))
        rounds = itertools.zip_longest(*(shares[unit] for unit in order))
        return [device for turn in itertools.islice(rounds, count) for device in turn if device]
