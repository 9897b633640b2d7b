"""A cluster's setup with no programs behind it."""

import os

from kubeletkit.cluster import ClusterOptions
from kubeletkit.cluster.folder import Folder
from kubeletkit.cluster.record import PORTS, Setup

PROGRAMS = (
    *("etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager"),
    *("crun", "kubelet", "containerd", "ctr", "runc", "cni"),
)
FURTHER_PORTS = ("node-2", "node-3")


def make_setup(path, *, version="1.34.3", cgroups=None, **options):
    return Setup(
        id="0123456789abcdef",
        folder=Folder(path),
        options=ClusterOptions(**options),
        kubernetes_version=version,
        programs={name: f"/programs/bin/{name}" for name in PROGRAMS},
        ports={name: 12000 + index for index, name in enumerate((*PORTS, *FURTHER_PORTS))},
        cgroups=cgroups or {},
        on_overlay=False,
        keep_folder=False,
    )


def killed_cluster(path, **options):
    """Leaves the folder that a cluster leaves when its supervisor is killed."""
    setup = make_setup(path, **options)
    os.makedirs(path, exist_ok=True)
    setup.folder.claim(setup.to_json())
    return setup
