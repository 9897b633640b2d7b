import pytest

from kubeletkit.core import KubeletPaths
from kubeletkit.deviceplugin import Device
from kubeletkit.node._cm.devices import Devices

from .harness import WIDGET, Widgets, container, until


@pytest.mark.parametrize(
    ("release", "offered"), [((1, 35), [[1], [0, 1], [1, 2], [0, 1, 2]]), ((1, 36), [[1]])]
)
async def test_from_1_36_hints_skip_numa_nodes_without_the_resource(short_tmp, release, offered):
    paths, asking = KubeletPaths(short_tmp), container(widgets=1)
    pod = {"metadata": {"uid": "p"}, "spec": {"containers": [asking]}}
    async with Devices(paths) as devices, Widgets([Device("w", numa_nodes=[1])]).serve(paths=paths):
        devices.follow(release)
        await until(devices.allocatable)
        hints = devices.hints(pod, asking, (0, 1, 2))[WIDGET]
    assert sorted(sorted(hint.numa) for hint in hints) == sorted(offered)
