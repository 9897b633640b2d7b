"""Which pod has which network. Files stand in for the namespaces, and a counter for the plugin."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from kubeletkit.internal.linux.networks import CniError
from kubeletkit.internal.tasks import Tasks
from kubeletkit.runtime import NetworkConfig, networks


@pytest.fixture
def plugin(monkeypatch):
    """`leases` holds each linked network's address by its id. `failure` is raised by an ADD."""
    plugin, numbers = SimpleNamespace(leases={}, failure=None), itertools.count(2)

    def cni(_self, command, name):
        if command == "DEL":
            return plugin.leases.pop(name, None)
        if plugin.failure:
            raise plugin.failure
        plugin.leases[name] = f"10.0.0.{next(numbers)}"
        return {"ips": [{"address": f"{plugin.leases[name]}/20"}]}

    namespace = SimpleNamespace(path=None, close=lambda: None)
    monkeypatch.setattr(networks, "NetworkNamespace", SimpleNamespace(create=lambda: namespace))
    monkeypatch.setattr(networks, "bind", lambda _source, target: target.touch())
    monkeypatch.setattr(networks, "detach", lambda _target: None)
    monkeypatch.setattr(networks.PodNetworks, "_cni", cni)
    return plugin


def start(directory, *pods):
    started = networks.PodNetworks(NetworkConfig(directory, directory, {}, alone=True), directory)
    started.adopt(pods)
    return started


async def until(check):
    async with asyncio.timeout(60):
        while not check():
            await asyncio.sleep(0.01)


async def test_a_pod_takes_a_network_that_was_made_ahead(tmp_path, plugin):
    node = start(tmp_path)
    async with Tasks() as tasks:
        tasks.spawn(node.run())
        await until(lambda: len(plugin.leases) == 2)
        plugin.failure = CniError("too late")
        path = await node.take("a")
    assert node.ip("a") == plugin.leases[path.name]


async def test_a_restart_keeps_each_pods_address_and_frees_all_others(tmp_path, plugin):
    before = start(tmp_path)
    kept, *others = [await before.take(uid) for uid in ("stays", "ended", "vanished")]
    before.release("ended")
    after = start(tmp_path, "stays", "ended")
    assert [after.ip(uid) for uid in ("stays", "ended", "vanished")] == ["10.0.0.2", None, None]
    async with Tasks() as tasks:
        tasks.spawn(after.run())
        await until(lambda: not any(path.exists() for path in others))
    assert await after.take("stays") == kept
    assert plugin.leases.keys().isdisjoint(path.name for path in others)


async def test_a_failed_link_leaves_nothing_and_can_be_tried_again(tmp_path, plugin):
    node, plugin.failure = start(tmp_path), CniError("no addresses left")
    with pytest.raises(CniError, match="no addresses left"):
        await node.take("a")
    assert (node.ip("a"), [p for p in tmp_path.rglob("*") if p.is_file()]) == (None, [])
    plugin.failure = None
    assert (await node.take("a")).exists()
