"""A node of somebody's own cluster. Nothing disturbs it unless they said that it may."""

import asyncio
import json
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kubeletkit.core import KubeletKitError, KubeletPaths, UsageError
from kubeletkit.e2e.harness.api import connect, url
from kubeletkit.e2e.harness.target import Target, merged
from kubeletkit.e2e.settings import Foreign
from kubeletkit.internal.cgroups import Cgroup, CgroupError
from kubeletkit.internal.documents import load_document
from kubeletkit.internal.model import name

_RESTART_SECONDS = 300


@dataclass(kw_only=True)
class ForeignTarget(Target):
    where: Foreign

    async def restart(self, **how: Any) -> None:
        command = self.where.restart_command
        shown = f"--restart-command `{shlex.join(command)}`"
        try:
            # A session of its own, so that Ctrl-C cannot leave the kubelet half restarted.
            process = await asyncio.create_subprocess_exec(
                *command, stdin=asyncio.subprocess.DEVNULL, stdout=2, start_new_session=True
            )
        except OSError as error:
            raise KubeletKitError(f"cannot run {shown}: {error.strerror}") from error
        try:
            status = await asyncio.wait_for(process.wait(), _RESTART_SECONDS)
        except TimeoutError:
            raise KubeletKitError(f"{shown} still runs after {_RESTART_SECONDS} s") from None
        except asyncio.CancelledError:
            await asyncio.wait_for(process.wait(), _RESTART_SECONDS)
            raise
        if status:
            raise KubeletKitError(f"{shown} exited with {status}")

    async def reconfigure(self, changes: Mapping[str, Any], machine: str | None) -> None:
        assert self.where.kubelet_config
        rewrite_config(self.where.kubelet_config, changes)
        self.drop_cpu_checkpoint()
        await self.restart()


def backup_of(config: Path) -> Path:
    return config.with_name(config.name + ".before-kubeletkit")


def rewrite_config(config: Path, changes: Mapping[str, Any]) -> None:
    """Put the original file plus `changes` at `config`; with none, the very file it was."""
    backup = backup_of(config)
    if not changes:
        if backup.exists():
            backup.replace(config)
        return
    text = json.dumps(merged(load_document(backup if backup.exists() else config), changes))
    if not backup.exists():
        config.rename(backup)
    config.unlink(missing_ok=True)
    config.touch(mode=backup.stat().st_mode & 0o777)
    config.write_text(text)


async def foreign_target(where: Foreign) -> Target:
    if where.kubelet_config and backup_of(where.kubelet_config).exists():
        raise UsageError(
            f"an earlier run was killed before it restored {where.kubelet_config}; "
            f"move {backup_of(where.kubelet_config)} back and restart the kubelet"
        )
    async with connect(where.kubeconfig, where.context) as client:
        node = await client.find(url("nodes", name=where.node_name))
        if node is None:
            known = ", ".join(name(other) for other in await client.list(url("nodes"), limit=20))
            raise UsageError(f"the cluster has no node {where.node_name!r}; it has {known}")
    here = _is_this_machine(node["status"]["nodeInfo"]["bootID"])
    paths = KubeletPaths(where.kubelet_root)
    cgroup = _cgroup_root() if here else None
    readable = os.access(paths.pod_resources_socket, os.W_OK)
    return ForeignTarget(
        where=where,
        kubeconfig=where.kubeconfig,
        context=where.context,
        node_name=where.node_name,
        image=where.image,
        paths=paths,
        cgroup=cgroup,
        lacks=lacking(where, paths, here=here, sockets=readable, cgroups=cgroup is not None),
    )


def lacking(
    where: Foreign, paths: KubeletPaths, *, here: bool, sockets: bool, cgroups: bool
) -> dict[str, str]:
    """The abilities that this run does not have, each with the way to get it."""
    lacks = {
        "kill": "kills or pauses the kubelet, which only a local cluster allows",
        "reboot": "reboots the node, which only a local cluster allows",
        "simulate": "needs a simulated machine, which only a local cluster offers",
        "switch_gates": "switches the cluster's feature gates, which only a local cluster allows",
    }
    if not here:
        lacks["sockets"] = "needs the kubelet's sockets: run it on the node itself"
    elif not sockets:
        lacks["sockets"] = (
            f"needs {paths.pod_resources_socket}: run it as root, or pass --kubelet-root"
        )
    if not cgroups:
        lacks["cgroups"] = "the node's cgroups are not visible: run it on the node itself"
    if not where.disruptive:
        lacks["whole_node"] = "fills the node: pass --disruptive"
        lacks["restart"] = "restarts the kubelet: pass --disruptive and --restart-command"
    elif not where.restart_command:
        lacks["restart"] = "restarts the kubelet: pass --restart-command"
    if "restart" in lacks or not (where.kubelet_config and where.kubelet_root):
        lacks["reconfigure"] = (
            "reconfigures the kubelet: pass --disruptive, --restart-command, --kubelet-config "
            "and --kubelet-root"
        )
    elif "sockets" in lacks:
        lacks["reconfigure"] = lacks["sockets"]
    return lacks


def _is_this_machine(boot_id: str) -> bool:
    """Whether the node shares our kernel. If not, a kubelet found here is some other node's."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() == boot_id
    except OSError:
        return False


def _cgroup_root() -> Cgroup | None:
    try:
        return Cgroup.at("/")
    except CgroupError:
        return None
