"""The plugin that offers what a scan finds, and scans again when /dev changes."""

import asyncio
import contextlib
import itertools
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path

from kubeletkit.core import UsageError
from kubeletkit.core._rpc import DirectoryWatch
from kubeletkit.core._tasks import Signal, Tasks
from kubeletkit.deviceplugin import Allocation, Device, DeviceNode, DevicePlugin, Mount, _wire
from kubeletkit.deviceplugin._host._config import HostResource
from kubeletkit.deviceplugin._host._scan import Unit, directories, is_glob, scan

_log = logging.getLogger(__package__)

# Neither sysfs nor the target of a symbolic link raises an event in a watched directory.
_RESCAN_PERIOD = 10.0


def host_plugin(resource: HostResource, root: Path = Path("/")) -> DevicePlugin:
    several = len(resource.paths) > 1 or resource.usb or any(map(is_glob, resource.paths))
    spread = resource.count > 1 and several and not resource.together
    return (_SpreadingPlugin if spread else _HostPlugin)(resource, root)


def preview(resource: HostResource) -> list[Unit]:
    """What the plugin would offer now. Raises UsageError if it would refuse to start."""
    units = scan(resource)
    try:
        _wire.listing(_wire.index(_shares(units, resource.count)).values())
    except UsageError as error:
        raise UsageError(f"{resource.name}: {error}") from error
    return units


def _shares(units: Sequence[Unit], count: int) -> Iterator[Device]:
    # The first share has no suffix, so that raising the count keeps the IDs in use.
    for n in range(count if units else 0):
        for unit in units:
            id_ = f"{unit.name}::{n}" if n else unit.name
            yield Device(id_, numa_nodes=unit.numa_nodes, data=unit)


class _HostPlugin(DevicePlugin):
    def __init__(self, config: HostResource, root: Path) -> None:
        self.resource = config.name
        self._config = config
        self._root = root
        self._changed = Signal()

    async def lifespan(self) -> AsyncIterator[None]:
        with contextlib.ExitStack() as watches:
            async with Tasks() as tasks:
                for directory, depth in directories(self._config, self._root):
                    watch = watches.enter_context(DirectoryWatch(directory, depth=depth))
                    tasks.spawn(self._notice(watch))
                yield

    async def _notice(self, watch: DirectoryWatch) -> None:
        async for _ in watch:
            self._changed.set()

    async def devices(self) -> AsyncIterator[Iterator[Device]]:
        known = None
        while True:
            units = await asyncio.to_thread(scan, self._config, self._root)
            if units != known:
                if not units:
                    _log.warning("%s: nothing matches at the moment", self.resource)
                known = units
                yield _shares(units, self._config.count)
            await self._changed.wait(_RESCAN_PERIOD)

    async def allocate(self, devices: Sequence[Device]) -> Allocation:
        units: list[Unit] = list(dict.fromkeys(device.data for device in devices))
        permissions = self._config.permissions
        return Allocation(
            device_nodes=[
                DeviceNode(path, permissions=permissions) for u in units for path in u.device_files
            ],
            mounts=[
                Mount(path, read_only="w" not in permissions)
                for unit in units
                for path in unit.other_files
            ],
        )


class _SpreadingPlugin(_HostPlugin):
    """Gives a container shares of different devices, the least used first."""

    async def prefer(
        self, available: Sequence[Device], required: Sequence[Device], count: int
    ) -> list[Device]:
        shares: defaultdict[Unit, list[Device]] = defaultdict(list)
        for device in available:
            shares[device.data].append(device)
        held = {device.data for device in required}
        order = sorted(shares, key=lambda unit: (unit in held, -len(shares[unit])))
        rounds = itertools.zip_longest(*(shares[unit] for unit in order))
        return [device for turn in itertools.islice(rounds, count) for device in turn if device]
