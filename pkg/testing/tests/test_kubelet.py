import asyncio
import queue

import pytest

from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.deviceplugin import Allocation, Device, DeviceNode, DevicePlugin, Mount
from kubeletkit.testing import AsyncKubelet, Kubelet

WIDGET = "example.com/widget"


class Widgets(DevicePlugin):
    resource = WIDGET

    def __init__(self, name="one"):
        self.name, self.broken, self.calls = name, queue.Queue(), []

    def devices(self):
        broken = None
        while True:
            yield [Device(f"w{n}", healthy=n != broken, numa_nodes=[n]) for n in range(2)]
            broken = self.broken.get()

    def allocate(self, devices):
        self.calls.append("allocate")
        return Allocation(
            env={"BY": self.name},
            mounts=[Mount("/a", "/b", read_only=True)],
            device_nodes=[DeviceNode("/dev/null")],
        )

    def pre_start(self, devices):
        self.calls.append("pre_start")


@pytest.fixture
def kubelet():
    with Kubelet(timeout=60) as running:
        yield running
    assert not running.paths.root.exists()


def test_a_container_shows_what_the_plugin_gave_it(kubelet):
    kubelet.start(plugin := Widgets())
    container = kubelet.allocate(WIDGET, numa_nodes=[1])
    assert (container.devices, container.env) == (["w1"], {"BY": "one"})
    assert container.mounts == [Mount("/a", "/b", read_only=True)]
    assert container.device_nodes == [DeviceNode("/dev/null")]
    assert kubelet.restart_container(container) == container
    assert plugin.calls == ["allocate", "pre_start", "pre_start"]


@pytest.mark.parametrize("registration", ["direct", "watcher"])
def test_devices_stay_held_over_a_restart_until_released(kubelet, registration):
    kubelet.start(Widgets(), registration=registration)
    both = kubelet.allocate(WIDGET, 2)
    kubelet.restart()
    with pytest.raises(KubeletKitError, match="Requested: 1, Available: 0"):
        kubelet.allocate(WIDGET)
    kubelet.release(both)
    assert kubelet.allocate(WIDGET, 2).devices == ["w0", "w1"]


def test_health_is_followed_even_when_the_counts_stay(kubelet):
    kubelet.start(plugin := Widgets())
    for broken, healthy in [(0, ["w1"]), (1, ["w0"])]:
        plugin.broken.put(broken)
        kubelet.wait_for(WIDGET, capacity=2, healthy=healthy)
        kubelet.release(container := kubelet.allocate(WIDGET))
        assert container.devices == healthy


def test_a_wait_that_runs_out_says_what_was_there(kubelet):
    kubelet.start(Widgets())
    kubelet.timeout = 0.01
    with pytest.raises(TimeoutError, match=r"capacity 2, and the healthy devices \['w0', 'w1'\]"):
        kubelet.wait_for(WIDGET, healthy=0)
    with pytest.raises(KubeletKitError, match="no plugin has listed a.com/typo"):
        kubelet.allocate("a.com/typo")
    kubelet.timeout = 60


def test_a_plugins_mistake_is_raised_from_start(kubelet):
    (plugin := Widgets()).resource = "widget"
    with pytest.raises(UsageError, match="needs a domain"):
        kubelet.start(plugin)


async def test_a_rollout_in_an_async_test():
    async with AsyncKubelet(timeout=60) as kubelet:
        await kubelet.start(old := Widgets("old"))
        await kubelet.start(new := Widgets("new"))
        await kubelet.stop(old)
        assert (await kubelet.allocate(WIDGET)).env == {"BY": "new"}
        await kubelet.stop(new)
        await kubelet.wait_for(WIDGET, capacity=2, healthy=0)


async def test_a_plugin_that_never_lists_does_not_hang_the_test():
    class Stuck(Widgets):
        async def devices(self):
            await asyncio.Event().wait()

    async with AsyncKubelet(timeout=0.05) as kubelet:
        with pytest.raises(TimeoutError, match="the plugin has not answered"):
            await kubelet.start(Stuck())
