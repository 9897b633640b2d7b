"""The caller's side of a node's simulated devices."""

import asyncio
import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kubeletkit.cluster._components import devices
from kubeletkit.cluster._components.nodes import node_named
from kubeletkit.cluster._errors import ClusterError
from kubeletkit.cluster._handle import control
from kubeletkit.cluster._options import ClusterOptions
from kubeletkit.cluster._status import SimulatedDevice
from kubeletkit.cluster.record import Setup
from kubeletkit.core import UsageError
from kubeletkit.internal.releases import Release

_log = logging.getLogger("kubeletkit.cluster")

_MAX_LISTED = 64


def with_their_gates(
    options: ClusterOptions, release: Release, unwritten: Mapping[Path, bytes] | None = None
) -> ClusterOptions:
    if gates := devices.needed_gates(options, release, unwritten):
        _log.warning("switching on %s, for the machine's devices", ", ".join(gates))
    return dataclasses.replace(options, feature_gates={**options.feature_gates, **gates})


async def listed(setup: Setup, node: str) -> dict[str, SimulatedDevice]:
    node_named(setup, node)
    if not devices.served(setup.options, node):
        return {}
    answer = await _ask(setup, node)
    return {each["name"]: SimulatedDevice(**each) for each in answer["devices"]}


async def set_health(setup: Setup, node: str, name: str, *, healthy: bool) -> None:
    if not (known := list(await listed(setup, node))):
        raise UsageError(f"the node {node} has no simulated devices; a machine file lists them")
    if name not in known:
        more = ", and more that `kubeletkit cluster device list` shows" * (len(known) > _MAX_LISTED)
        names = ", ".join(known[:_MAX_LISTED])
        raise UsageError(f"the node {node} has no device {name!r:.80}, only {names}{more}")
    # A node that is stopped could not report the change.
    wait = node_named(setup, node).named("node") in control.pids(setup.folder)
    try:
        async with asyncio.timeout(timeout := setup.options.timeout):
            await _ask(setup, node, name=name, healthy=healthy, wait=wait)
    except TimeoutError:
        raise ClusterError(
            f"{name} has changed, but after {timeout:g} s {node} does not show it"
        ) from None


async def _ask(setup: Setup, node_name: str, **request: Any) -> dict[str, Any]:
    node = node_named(setup, node_name)
    try:
        return await control.ask(setup.folder, devices.socket(node), **request)
    except control.NotRunning:
        if not control.pids(setup.folder):
            raise
        log = setup.folder.log(node.named("devices"))
        raise ClusterError(f"the devices of {node_name} are not being served; see {log}") from None
