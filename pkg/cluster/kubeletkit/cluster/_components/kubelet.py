"""The real kubelet as a back end, with containerd and the CRI proxy between the two."""

import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from kubeletkit.cluster import _cgroups, _gates
from kubeletkit.cluster._components.component import Answers, Component, Listens
from kubeletkit.cluster._components.node import Node
from kubeletkit.cluster._errors import ClusterError
from kubeletkit.cluster._options import ClusterOptions, of_node
from kubeletkit.cluster._process import python
from kubeletkit.cluster.record import Setup
from kubeletkit.core import Quantity, UsageError
from kubeletkit.internal.cgroups import Cgroup
from kubeletkit.internal.linux.networks import CNI_VERSION
from kubeletkit.internal.releases import kubelet_settings

if TYPE_CHECKING:
    from kubeletkit.machine.hardware import Machine

PAUSE_IMAGE = "kubeletkit.invalid/pause:latest"


class KubeletNode(Node):
    own_network = True
    kubernetes_programs = ("kubelet",)
    system_programs = ("containerd", "ctr")
    pinned_programs: ClassVar = {"runc": ("kubelet", "bin/runc")}

    @property
    def containerd_socket(self) -> Path:
        return self.folder.path / "run/containerd.sock"

    @property
    def proxy_socket(self) -> Path:
        return self.folder.path / "run/cri.sock"

    @staticmethod
    def check(options: ClusterOptions, cgroups: Mapping[str, str]) -> None:
        if os.geteuid() != 0:
            raise ClusterError("the real kubelet needs root; use sudo, or the built-in node")
        if not cgroups:
            raise ClusterError(
                "the real kubelet needs cgroups, and this process cannot make any with the cpu and "
                "memory controllers; in a container, start it with --privileged"
            )

    @staticmethod
    def check_machine(machine: "Machine") -> None:
        """The kubelet sets a limit for each of its page sizes, where the cgroup has hugetlb."""
        from kubeletkit.machine.hardware import discover

        lacking = machine.hugepages.keys() - discover().hugepages.keys()
        if lacking and (cgroups := _cgroups.choose()):
            own = Cgroup({name: Path(path).parent for name, path in cgroups.items()})
            if own.has("hugetlb"):
                size = Quantity.from_bytes(min(lacking))
                raise UsageError(
                    f"hugepages.{size}: this host's kernel knows no such pages, so the real "
                    "kubelet could not set their limit; leave them out, or use the other node"
                )

    def components(self, setup: Setup) -> list[Component]:
        machine = of_node(setup.options, self.name).machine
        arguments = setup.folder.path, self.name, *([machine] if machine else [])
        proxy = Component(
            name=self.named("cri-proxy"),
            command=python("kubeletkit.cluster._cri_proxy", *arguments),
            after=(Listens(self.containerd_socket),),
            ready=(Listens(self.proxy_socket),),
            on_node=self.name,
        )
        defaults = {
            "containerRuntimeEndpoint": f"unix://{self.proxy_socket}",
            "cgroupDriver": "cgroupfs",
            **kubelet_settings(setup.release),
            "failSwapOn": False,
            "makeIPTablesUtilChains": False,
            "oomScoreAdj": 0,
            "resolvConf": "",
            "volumePluginDir": "/var/lib/kubelet/volume-plugins",
            "serializeImagePulls": False,  # One registry that hangs must not stall other pods.
            # A full disk on the host must not evict pods, or delete images that were loaded.
            "evictionHard": {"memory.available": "100Mi"},
            "imageGCHighThresholdPercent": 100,
        }
        command, after = (setup.programs["kubelet"],), (*proxy.ready, Answers("/version"))
        chosen = {**setup.options.config.get("featureGates", {}), **setup.options.feature_gates}
        gates = _gates.complete(chosen, setup.release, "kubelet")
        gates = _gates.for_kubernetes(gates, setup.release, "kubelet")
        kubelet = self._kubelet(setup, command, defaults, gates, after)
        return [self._containerd(setup), proxy, kubelet]

    async def load(self, setup: Setup, archive: Path, name: str | None) -> list[str]:
        from kubeletkit.cluster import _containerd

        return await _containerd.load(self.import_command(setup), self.folder.images, archive, name)

    def import_command(self, setup: Setup) -> list[str]:
        """The command that puts the archive named after it into containerd."""
        ctr = [setup.programs["ctr"], f"--address={self.containerd_socket}", "--namespace=k8s.io"]
        return [*ctr, "images", "import", f"--snapshotter={_snapshotter(setup)}"]

    def _containerd(self, setup: Setup) -> Component:
        folder = self.folder
        path, network = folder.config("containerd.toml"), folder.config("cni/pods.conflist")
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
            "grpc.address": str(self.containerd_socket),
            f"{cri}.sandbox_image": PAUSE_IMAGE,
            # Lowering a score takes a capability that root lacks in many containers and VMs.
            # So containerd lowers its own if it can, and gives no container less than it has.
            "oom_score": -999,
            f"{cri}.restrict_oom_score_adj": True,
            # It would load a profile into the host's kernel.
            f"{cri}.disable_apparmor": True,
            f"{cri}.containerd.snapshotter": _snapshotter(setup),
            f"{runc}.runtime_type": "io.containerd.runc.v2",
            f"{runc}.options.BinaryName": setup.programs["runc"],
            f"{cri}.cni.bin_dir": setup.programs["cni"],
            f"{cri}.cni.conf_dir": str(network.parent),
        }
        plugins = {"cniVersion": CNI_VERSION, "name": "pods", "plugins": [self.pod_network]}
        # JSON's strings, lists and booleans are TOML's too.
        toml = functools.partial(json.dumps, ensure_ascii=False)
        return Component(
            name=self.named("containerd"),
            command=(setup.programs["containerd"], f"--config={path}"),
            files={
                path: "".join(f"{key} = {toml(value)}\n" for key, value in settings.items()),
                network: json.dumps(plugins),
            },
            ready=(Listens(self.containerd_socket),),
            on_node=self.name,
        )


def _snapshotter(setup: Setup) -> str:
    return "native" if setup.on_overlay else "overlayfs"
