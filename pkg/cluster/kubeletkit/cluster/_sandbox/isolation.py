"""The machine as a node sees it."""

import os
import socket
import sys
from pathlib import Path

from kubeletkit.cluster import _cgroups
from kubeletkit.cluster._components.node import NODE_NETWORK, Node
from kubeletkit.cluster.record import Setup
from kubeletkit.internal.cgroups import Cgroup
from kubeletkit.internal.linux import Mount, Namespace, mount, setns
from kubeletkit.internal.linux.namespaces import bind, cover, detach, hide_kubelet, unshare
from kubeletkit.internal.linux.networks import NetworkNamespace

_INERT = Mount.NO_SUID | Mount.NO_DEVICES | Mount.NO_EXEC

# The kubelet writes each of these that differs, and they hold for the whole machine.
_TUNABLES = {
    "kernel/keys/root_maxbytes": 25_000_000,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}


def enter(node: Node, network: NetworkNamespace) -> None:
    """Enters the node's cgroups and namespaces. The next child is pid 1, and calls `set_up`."""
    namespaces = Namespace.PID
    if node.cgroups:
        _cgroups.join(_cgroups.as_cgroup(node.cgroups))
        namespaces |= Namespace.CGROUP
    if node.own_network:
        setns(network.descriptor)
        namespaces |= Namespace.UTS | Namespace.IPC
    unshare(namespaces)


def set_up(setup: Setup, node: Node, network: NetworkNamespace) -> None:
    """Gives the new namespaces the node's folders, cgroups and network."""
    folder = node.folder
    mount("/proc", "proc", "proc", _INERT)
    needed = [setup.folder.path, *map(Path, (sys.prefix, sys.base_prefix, *sys.path))]
    needed += [Path(program).parent.parent for program in setup.programs.values()]
    hide_kubelet(folder.paths.root, folder.paths.cdi, needed)
    (logs := folder.path / "node/log").mkdir(exist_ok=True)
    if not folder.path.is_relative_to("/var/log"):
        bind(logs, Path("/var/log"))  # Pods' logs outlive a reboot, and take no memory.
    if node.cgroups:
        _show_cgroups(_cgroups.as_cgroup(node.cgroups), fresh_sysfs=node.own_network)
    elif (unified := _cgroups.ROOT / "unified").is_dir():
        cover(unified)  # crun refuses a hybrid machine, even with cgroups switched off.
    if node.own_network:
        socket.sethostname(node.name)
        _protect_sysctls()
    else:
        bind(network.path, NODE_NETWORK)
    mount("/", flags=Mount.SHARED | Mount.RECURSIVE)  # For volumes with mountPropagation.


def _show_cgroups(cgroup: Cgroup, *, fresh_sysfs: bool) -> None:
    """Makes the node's cgroup the root of each hierarchy."""
    root, stage = _cgroups.ROOT, Path("/run/cgroups")
    stage.mkdir()
    if cgroup.version == 1:
        cover(stage)
        for link in filter(Path.is_symlink, root.iterdir()):
            (stage / link.name).symlink_to(os.readlink(link))
    for hierarchy, point in Cgroup.at("/").directories.items():
        bind(cgroup.directories[hierarchy], stage / point.relative_to(root))
    detach(root)
    if fresh_sysfs:  # It lists the links of this network namespace.
        detach("/sys")
        mount("/sys", "sysfs", "sysfs", _INERT)
    mount(root, stage, flags=Mount.MOVE)
    stage.rmdir()
    if cgroup.version == 2:
        _cgroups.enter_leaf()


def _protect_sysctls() -> None:
    sysctls, copies = Path("/proc/sys"), Path("/run/sysctls")
    copies.mkdir()
    bind(sysctls / "net", sysctls / "net")  # These belong to the network namespace.
    bind(sysctls, sysctls, read_only=True)
    for name, value in _TUNABLES.items():
        (copy := copies / Path(name).name).write_text(f"{value}\n")
        bind(copy, sysctls / name)
    # The kubelet insists on the kernel's log, and would report the host's OOM kills as its own.
    if Path("/dev/kmsg").exists():
        bind("/dev/null", Path("/dev/kmsg"))
