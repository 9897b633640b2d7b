"""Declares the real kubelet, containerd, and the proxy between the two."""

import functools
import json
from pathlib import Path

from kubeletkit.cluster._builtin import kubelet_configuration, node_is_up
from kubeletkit.cluster._component import (
    NODE_IP,
    NODE_NAME,
    Answers,
    Component,
    Listens,
    Setup,
    python,
)
from kubeletkit.cluster._folder import Folder

PAUSE_IMAGE = "kubeletkit.invalid/pause:latest"

_POD_RANGE = "10.244.0.0/16"


def containerd_socket(folder: Folder) -> Path:
    return folder.path / "run/containerd.sock"


def containerd(setup: Setup) -> Component:
    folder = setup.folder
    path, network = folder.config("containerd.toml"), folder.config("cni/bridge.conflist")
    cri = 'plugins."io.containerd.grpc.v1.cri"'
    runc = f"{cri}.containerd.runtimes.runc"
    settings = {
        "version": 2,
        "root": str(folder.path / "node/containerd"),
        # The first writes under /opt, and the rest probe for file systems that are not used.
        "disabled_plugins": [
            "io.containerd.internal.v1.opt",
            *(f"io.containerd.snapshotter.v1.{name}" for name in ("aufs", "btrfs", "zfs")),
        ],
        "grpc.address": str(containerd_socket(folder)),
        f"{cri}.sandbox_image": PAUSE_IMAGE,
        # Lowering a score takes a capability that root lacks in many containers and VMs.
        f"{cri}.restrict_oom_score_adj": True,
        # It would load a profile into the host's kernel.
        f"{cri}.disable_apparmor": True,
        f"{cri}.containerd.snapshotter": snapshotter(setup),
        f"{runc}.runtime_type": "io.containerd.runc.v2",
        f"{runc}.options.BinaryName": setup.programs["runc"],
        f"{cri}.cni.bin_dir": setup.programs["cni"],
        f"{cri}.cni.conf_dir": str(network.parent),
    }
    bridge = {
        "type": "bridge",
        "bridge": "pods",
        "isDefaultGateway": True,
        "ipam": {"type": "host-local", "subnet": _POD_RANGE},
    }
    # JSON's strings, lists and booleans are TOML's too.
    toml = functools.partial(json.dumps, ensure_ascii=False)
    return Component(
        name="containerd",
        command=(setup.programs["containerd"], f"--config={path}"),
        files={
            path: "".join(f"{key} = {toml(value)}\n" for key, value in settings.items()),
            network: json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}),
        },
        ready=(Listens(containerd_socket(folder)),),
        on_node=True,
    )


def cri_proxy(setup: Setup) -> Component:
    return Component(
        name="cri-proxy",
        command=python("kubeletkit.cluster._kubelet.proxy", setup.folder.path),
        after=(Listens(containerd_socket(setup.folder)),),
        ready=(Listens(proxy_socket(setup.folder)),),
        on_node=True,
    )


def node(setup: Setup) -> Component:
    path = setup.folder.config("kubelet.json")
    defaults = {
        "containerRuntimeEndpoint": f"unix://{proxy_socket(setup.folder)}",
        "cgroupDriver": "cgroupfs",
        "failCgroupV1": False,
        "failSwapOn": False,
        "makeIPTablesUtilChains": False,
        "oomScoreAdj": 0,
        "resolvConf": "",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        # A full disk on the host must not evict pods, or delete images that cannot be pulled.
        "evictionHard": {"memory.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,
    }
    return Component(
        name="node",
        command=(
            setup.programs["kubelet"],
            f"--kubeconfig={setup.folder.pki / 'node.kubeconfig'}",
            f"--config={path}",
            f"--hostname-override={NODE_NAME}",
            f"--node-ip={NODE_IP}",
        ),
        files={path: kubelet_configuration(setup, defaults, setup.kubernetes_gates)},
        after=(Listens(proxy_socket(setup.folder)), Answers("/version")),
        ready=node_is_up(setup),
        on_node=True,
    )


def proxy_socket(folder: Folder) -> Path:
    return folder.path / "run/cri.sock"


def snapshotter(setup: Setup) -> str:
    return "native" if setup.on_overlay else "overlayfs"
