import contextlib
import os

import pytest

from kubeletkit.core import KubeletPaths
from kubeletkit.deviceplugin.host import host_plugin
from kubeletkit.deviceplugin.kubelet import DeviceManager
from kubeletkit.internal.cdi.files import resolve
from kubeletkit.internal.rpc.watcher import PluginWatcher

from .fakes import WIDGET, offers, start, until
from .hosts import Machine


@pytest.fixture
def paths(short_tmp):
    return KubeletPaths(short_tmp / "kubelet")


@pytest.fixture
async def manager(paths):
    async with DeviceManager(paths) as manager, PluginWatcher(paths, {"DevicePlugin": manager}):
        yield manager


@pytest.fixture
def machine(short_tmp):
    return Machine(short_tmp)


@pytest.fixture
def serving(manager, paths, machine):
    @contextlib.asynccontextmanager
    async def serving(resource, count, cdi=False):
        folder = machine.root / "cdi" if cdi else None
        plugin = host_plugin(resource, machine.root, state=paths.device_plugins, cdi=folder)
        async with plugin.serve(paths=paths):
            await offers(manager, count, count)
            yield
        await until(lambda: not manager.connected(WIDGET))

    return serving


@pytest.fixture
def files(manager, machine):
    async def files(holder):
        """Starts the container, and returns each host file by its path inside, below dev."""
        options = await start(manager, holder)
        edits = options.edits + resolve(options.cdi_devices, [machine.root / "cdi"])
        pairs = [(node.path, node.host_path) for node in edits.device_nodes]
        pairs += [(mount.container_path, mount.host_path) for mount in edits.mounts]
        return {path.partition("dev/")[2]: os.path.realpath(host) for path, host in pairs}

    return files
