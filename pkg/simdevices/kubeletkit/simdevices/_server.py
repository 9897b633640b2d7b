"""Runs a node's plugins and drivers, and lets the cluster's handle break their devices.

The control socket opens once the devices are visible, which is how the cluster knows that. It takes
one line of JSON a connection: `{}`, or `{"name", "healthy", "wait"}` to change a device. The answer
is `{"devices": [...]}` or `{"error": ...}`.
"""

import asyncio
import contextlib
import json
import logging
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from kubeletkit import deviceplugin, dra, podresources
from kubeletkit.core import KubeletPaths
from kubeletkit.dra.protocol import RESOURCE_API
from kubeletkit.internal import relay
from kubeletkit.internal.kube import ApiError, Client, connect, url
from kubeletkit.internal.model import Json, name
from kubeletkit.internal.tasks import Backoff
from kubeletkit.machine.hardware import DeviceGroup
from kubeletkit.simdevices import _effect
from kubeletkit.simdevices._driver import SimulatedDriver
from kubeletkit.simdevices._health import Health
from kubeletkit.simdevices._plugin import SimulatedPlugin
from kubeletkit.simdevices._units import Unit, units_of

_log = logging.getLogger(__name__)


class Server:
    def __init__(self, groups: Sequence[DeviceGroup], node: str, state: Path) -> None:
        self._node = node
        self._units = units = list(units_of(groups))
        self._health = health = Health(units, state)
        resources = dict.fromkeys(group.resource for group in groups if group.resource)
        drivers = dict.fromkeys(group.driver for group in groups if group.driver)
        self._plugins = [SimulatedPlugin(each, units, health) for each in resources]
        self._drivers = [SimulatedDriver(each, units, health) for each in drivers]

    @contextlib.asynccontextmanager
    async def running(self, kubeconfig: Path, socket: Path) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            enter = stack.enter_async_context
            self._api: Client = await enter(connect(kubeconfig))
            self._kubelet = await enter(podresources.AsyncClient(KubeletPaths()))
            if self._plugins:
                await enter(deviceplugin.serve(*self._plugins))
            if self._drivers:
                for driver in self._drivers:
                    await self._introduce(driver.name)
                await enter(dra.serve(*self._drivers, node_name=self._node, kubeconfig=kubeconfig))
            await self._until_shown()
            await enter(relay.serve(relay.unix_listener(socket), self._converse))
            _log.info("%d devices are visible", len(self._units))
            yield

    async def _introduce(self, driver: str) -> None:
        """Creates the driver's DeviceClass, unless another node or the user has made it."""
        selector = {"cel": {"expression": f"device.driver == {json.dumps(driver)}"}}
        head = {"apiVersion": RESOURCE_API, "kind": "DeviceClass", "metadata": {"name": driver}}
        try:
            body = head | {"spec": {"selectors": [selector]}}
            await self._api.create(url("deviceclasses", api=RESOURCE_API), body)
        except ApiError as error:
            if error.status != 409:
                raise
        # An earlier run's slices would make it look as if the kubelet had registered this one.
        for old in await _effect.slices_of(self._api, self._node, driver):
            await self._api.delete(url("resourceslices", name=name(old), api=RESOURCE_API))

    async def _until_shown(self) -> None:
        backoff = Backoff(0.02, 0.2)
        while not await self._is_shown():
            await backoff.sleep()

    async def _is_shown(self) -> bool:
        def healthy(units: Sequence[Unit]) -> set[str]:
            return {unit.name for unit in units} - self._health.failed

        by_resource = {plugin.resource: healthy(plugin.units) for plugin in self._plugins}
        by_driver = {driver.name: healthy(driver.units) for driver in self._drivers}
        try:
            if not await _effect.plugins_shown(self._api, self._kubelet, self._node, by_resource):
                return False
            return await _effect.drivers_shown(self._api, self._node, by_driver)
        except (ApiError, podresources.Unavailable):
            return False

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(ValueError):  # The supervisor connects, and says nothing.
            answer = await self._answer(json.loads(await reader.readline()))
            writer.write(json.dumps(answer).encode() + b"\n")

    async def _answer(self, request: Json) -> Json:
        if "name" in request:
            try:
                self._health.set(request["name"], healthy=request["healthy"])
            except OSError as error:
                return {"error": f"cannot save the state of the devices: {error}"}
            if request["wait"]:
                await self._until_shown()
        return {"devices": [self._describe(unit) for unit in self._units]}

    def _describe(self, unit: Unit) -> Json:
        return {
            "name": unit.name,
            "resource": unit.group.resource,
            "driver": unit.group.driver,
            "address": unit.card.address,
            "numa_node": unit.card.numa_node,
            "healthy": unit.name not in self._health.failed,
        }
