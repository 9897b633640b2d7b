"""Run with `python -m pytest` in this folder."""

import pytest
from plugin import Widgets

from kubeletkit.core import KubeletKitError

pytest_plugins = ["kubeletkit.testing"]


def test_a_container_is_told_its_widgets(kubelet):
    kubelet.start(Widgets())
    container = kubelet.allocate("example.com/widget", numa_nodes=[0])
    assert container.env == {"WIDGETS": "w1"}


def test_widgets_stay_taken_over_a_kubelet_restart(kubelet):
    kubelet.start(Widgets())
    kubelet.allocate("example.com/widget", 2)
    kubelet.restart()
    with pytest.raises(KubeletKitError, match="Available: 0"):
        kubelet.allocate("example.com/widget")
