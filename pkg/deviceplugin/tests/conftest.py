import pytest

from kubeletkit.core import KubeletPaths
from kubeletkit.deviceplugin.kubelet import DeviceManager
from kubeletkit.internal.rpc.watcher import PluginWatcher


@pytest.fixture
def paths(short_tmp):
    return KubeletPaths(short_tmp / "kubelet")


@pytest.fixture
async def manager(paths):
    async with DeviceManager(paths) as manager, PluginWatcher(paths, {"DevicePlugin": manager}):
        yield manager
