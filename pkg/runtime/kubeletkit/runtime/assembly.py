"""Gathers what a container needs from the node's files, and arrives at its OCI specification."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kubeletkit.images import Image
from kubeletkit.images.host import DEFAULT_PATH
from kubeletkit.internal import cdi as _cdi
from kubeletkit.internal import model
from kubeletkit.internal.cgroups import Cgroup
from kubeletkit.internal.model import Json
from kubeletkit.runtime import mounts, rootfs
from kubeletkit.runtime.environment import command_line, hostname
from kubeletkit.runtime.pods import Pod
from kubeletkit.runtime.records import Files
from kubeletkit.runtime.security import Privileges, oom_score_adj, security
from kubeletkit.runtime.spec import Plan
from kubeletkit.runtime.values import Extras, NodeFacts, StartFailure


@dataclass(frozen=True, slots=True)
class Request:
    """One container to start."""

    pod: Json
    container: Json
    extras: Extras
    image: Image
    env: Mapping[str, str]
    """From the pod's spec."""


@dataclass(frozen=True, slots=True)
class Assembler:
    node: NodeFacts
    privileges: Privileges
    cdi_directories: Sequence[Path]

    def plan(self, request: Request, home: Pod, files: Files, cgroup: Cgroup | None) -> Plan:
        """Make the container's root and describe the rest. Blocks; raises `StartFailure`."""
        pod, container, image = request.pod, request.container, request.image
        rootless, plugins = self.privileges.rootless, request.extras.edits
        try:
            cdi = _cdi.resolve(request.extras.cdi_devices, self.cdi_directories)
        except _cdi.CdiError as error:
            raise StartFailure.create(f"CDI device injection failed: {error}") from error
        edits = plugins + cdi

        rights = security(pod, container, rootfs.accounts(image), self.privileges)
        if not rootless:
            rights = replace(rights, groups=tuple(sorted({*rights.groups, *edits.additional_gids})))
        env = {**plugins.env, **request.env}
        args = command_line(container, image, env)

        assert home.volumes is not None
        asked = [*mounts.volume_mounts(container, home.volumes, env)]
        # Where a plugin and the pod name one path, the pod wins.
        asked = [*plugins.mounts, *asked]
        mounts.create_sources([mount for mount in asked if mount.type is None])
        asked += cdi.mounts
        devices = edits.device_nodes
        if not rights.privileged:
            devices, closed = mounts.split_closed(devices)
            asked = [*(mounts.without_devices(mount, devices) for mount in asked), *closed]
        binds, nodes = mounts.device_files(devices, may_make=not rootless)
        own = self._own_mounts(request, home, files, cgroup)
        if rights.privileged:
            own += mounts.host_devices()
        root = rootfs.create(image, files.rootfs, rootless=rootless)
        others = [*mounts.uncovered(own, asked), *asked, *binds]
        from_image = mounts.uncovered(rootfs.image_mounts(image, root, others), asked)
        defaults = {"PATH": DEFAULT_PATH, "HOSTNAME": hostname(pod, self.node)}
        if container.get("tty"):
            defaults["TERM"] = "xterm"
        env = {**defaults, **image.env, **env, **cdi.env}
        if any("\0" in text for text in (*args, *env.values())):
            raise StartFailure.config("an argument or environment variable holds a NUL character")
        score = oom_score_adj(pod, container, self.node.memory)
        return Plan(
            rootfs=str(root),
            args=args,
            env=env,
            security=rights,
            cwd=container.get("workingDir") or image.working_dir or "/",
            terminal=bool(container.get("tty")),
            oom_score_adj=max(score, self.privileges.lowest_oom_score),
            namespaces=home.namespaces.for_spec(),
            mounts=[*from_image, *others],
            devices=nodes,
            hooks=edits.hooks,
            annotations={
                **request.extras.annotations,
                "io.kubernetes.cri.container-name": container["name"],
                "io.kubernetes.cri.sandbox-name": model.name(pod),
                "io.kubernetes.cri.sandbox-namespace": model.namespace(pod),
                "io.kubernetes.cri.sandbox-uid": model.uid(pod),
            },
        )

    def _own_mounts(
        self, request: Request, home: Pod, files: Files, cgroup: Cgroup | None
    ) -> list[_cdi.Mount]:
        spec = request.pod["spec"]
        files.termination_log.touch()
        files.termination_log.chmod(0o666)
        message_path = request.container.get("terminationMessagePath") or "/dev/termination-log"
        own = [
            mounts.bind("/dev/shm" if spec.get("hostIPC") else home.shm, "/dev/shm"),
            mounts.bind(home.hosts, "/etc/hosts"),
            mounts.bind(files.termination_log, message_path),
        ]
        if spec.get("hostNetwork") and os.path.exists("/etc/resolv.conf"):
            copy = shutil.copy("/etc/resolv.conf", files.directory)
            own.append(mounts.bind(copy, "/etc/resolv.conf"))
        return [*own, *(mounts.cgroup_mounts(cgroup) if cgroup else ())]
