"""Gathers what a container needs from the node's files, and arrives at its OCI specification."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kubeletkit.images.host import DEFAULT_PATH
from kubeletkit.internal import model
from kubeletkit.internal.cdi import CdiError, Mount
from kubeletkit.internal.cdi.files import resolve
from kubeletkit.internal.cgroups import Cgroup
from kubeletkit.internal.model import Json
from kubeletkit.runtime import ContainerConfig, StartFailure, mounts, rootfs
from kubeletkit.runtime.records import Files
from kubeletkit.runtime.sandbox import Sandbox
from kubeletkit.runtime.security import Privileges, security
from kubeletkit.runtime.spec import Plan, clean, propagates


@dataclass(frozen=True, slots=True)
class Assembler:
    privileges: Privileges
    cdi_directories: Sequence[Path]
    simulated: Sequence[Path] = ()
    """Paths in /sys and /proc that are made up for the node, and so for its containers."""

    def plan(
        self, config: ContainerConfig, sandbox: Sandbox, files: Files, cgroup: Cgroup | None
    ) -> Plan:
        """Make the container's root and describe the rest. Blocks; raises `StartFailure`."""
        pod, container, image = config.pod, config.container, config.image
        rootless, plugins = self.privileges.rootless, config.options.edits
        namespaces = _namespaces(sandbox, container)
        try:
            cdi = resolve(config.options.cdi_devices, self.cdi_directories)
        except CdiError as error:
            raise StartFailure.create(f"CDI device injection failed: {error}") from error
        edits = plugins + cdi

        rights = security(pod, container, rootfs.accounts(image), self.privileges)
        if not rootless:
            rights = replace(rights, groups=tuple(sorted({*rights.groups, *edits.additional_gids})))
        # Where a plugin and the pod name one path, the pod wins.
        asked = [*plugins.mounts]
        asked += (replace(m, container_path=clean(m.container_path)) for m in config.mounts)
        mounts.create_sources([mount for mount in asked if mount.type is None])
        asked += cdi.mounts
        devices = edits.device_nodes
        if not rights.privileged:
            devices, closed = mounts.split_closed(devices)
            asked = [*(mounts.without_devices(mount, devices) for mount in asked), *closed]
        binds, nodes = mounts.device_files(devices, may_make=not rootless)
        own = _own_mounts(config, sandbox, files, cgroup)
        own += (mounts.bind(path, str(path), writable=False) for path in self.simulated)
        if rights.privileged:
            own += mounts.host_devices()
        root = rootfs.create(image, files.rootfs, rootless=rootless)
        if propagates(asked, "slave", "shared"):
            rootfs.make_mount_point(root)
        others = [*mounts.uncovered(own, asked), *asked, *binds]
        from_image = mounts.uncovered(rootfs.image_mounts(image, root, others), asked)
        defaults = {"PATH": DEFAULT_PATH, "HOSTNAME": sandbox.hostname}
        if container.get("tty"):
            defaults["TERM"] = "xterm"
        env = {**defaults, **image.env, **config.env, **cdi.env}
        if any("\0" in text for text in (*config.args, *env.values())):
            raise StartFailure.config("an argument or environment variable holds a NUL character")
        return Plan(
            rootfs=str(root),
            args=config.args,
            env=env,
            security=rights,
            cwd=container.get("workingDir") or image.working_dir or "/",
            terminal=bool(container.get("tty")),
            oom_score_adj=max(config.oom_score_adj, self.privileges.lowest_oom_score),
            namespaces=namespaces,
            mounts=[*from_image, *others],
            devices=nodes,
            hooks=edits.hooks,
            annotations={
                **config.options.annotations,
                "io.kubernetes.cri.container-name": container["name"],
                "io.kubernetes.cri.sandbox-name": model.name(pod),
                "io.kubernetes.cri.sandbox-namespace": model.namespace(pod),
                "io.kubernetes.cri.sandbox-uid": model.uid(pod),
            },
        )


def _namespaces(sandbox: Sandbox, container: Json) -> dict[str, str | None]:
    namespaces = sandbox.namespaces.for_spec()
    if (name := container.get("targetContainerName")) and "pid" in namespaces:
        target = sandbox.running(name)
        if not (target and target.live and target.live.init):
            raise StartFailure.create(f'invalid target container: "{name}" is not running')
        namespaces["pid"] = f"/proc/{target.live.init.pid}/ns/pid"
    return namespaces


def _own_mounts(
    config: ContainerConfig, sandbox: Sandbox, files: Files, cgroup: Cgroup | None
) -> list[Mount]:
    spec = config.pod["spec"]
    files.termination_log.touch()
    files.termination_log.chmod(0o666)
    message_path = config.container.get("terminationMessagePath") or "/dev/termination-log"
    own = [
        mounts.bind("/dev/shm" if spec.get("hostIPC") else sandbox.shm, "/dev/shm"),
        mounts.bind(sandbox.hosts, "/etc/hosts"),
        mounts.bind(sandbox.resolv_conf, "/etc/resolv.conf"),
        mounts.bind(files.termination_log, message_path),
    ]
    return [*own, *(mounts.cgroup_mounts(cgroup) if cgroup else ())]
