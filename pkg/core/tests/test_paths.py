from pathlib import Path

from kubeletkit.core import KubeletPaths


def test_the_defaults_are_the_kubelets(monkeypatch):
    monkeypatch.delenv("KUBELET_ROOT", raising=False)
    monkeypatch.delenv("CDI_ROOT", raising=False)
    assert KubeletPaths().kubelet_socket == Path("/var/lib/kubelet/device-plugins/kubelet.sock")
    assert KubeletPaths().cdi == Path("/var/run/cdi")


def test_the_environment_moves_the_root(monkeypatch):
    monkeypatch.setenv("KUBELET_ROOT", "/data/kubelet")
    assert KubeletPaths().plugins_registry == Path("/data/kubelet/plugins_registry")


def test_one_directory_can_stay_behind_when_the_root_moves():
    paths = KubeletPaths("/data/kubelet", device_plugins="/var/lib/kubelet/device-plugins")
    assert paths.pod_resources_socket == Path("/data/kubelet/pod-resources/kubelet.sock")
    assert paths.kubelet_socket == Path("/var/lib/kubelet/device-plugins/kubelet.sock")
