"""The blocking steps that begin and end a pod's sandbox and the runs of its containers."""

import logging
import secrets
import signal
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.cgroups import Cgroup, CgroupError
from kubeletkit.internal.store import CorruptCheckpoint
from kubeletkit.runtime import (
    Container,
    ContainerConfig,
    SandboxConfig,
    StartFailure,
    hierarchy,
    sysctls,
)
from kubeletkit.runtime.assembly import Assembler
from kubeletkit.runtime.bundles import Bundle, Live, RuntimeRefusal
from kubeletkit.runtime.records import Record
from kubeletkit.runtime.sandbox import Run, Sandbox, discard
from kubeletkit.runtime.spec import oci_spec

log = logging.getLogger(__name__)

_START_ERROR = 128


@dataclass(frozen=True, slots=True)
class Launcher:
    bundles: Path
    programs: Path
    assembler: Assembler
    cgroups: hierarchy.Hierarchy | None

    def bundle(self, container_id: str) -> Bundle:
        return Bundle(self.bundles / container_id, self.programs)

    def open_sandbox(self, sandbox: Sandbox, config: SandboxConfig, network: Path | None) -> None:
        """Make what the pod's containers share, or take over what is there."""
        sandbox.hostname = config.hostname
        inits = [run.live.init for run in sandbox.all_runs() if run.live and not run.ended.is_set()]
        member = next((init.pid for init in inits if init), None)
        try:
            sandbox.on_disk.mkdir(exist_ok=True)
            sandbox.on_disk.chmod(0o750)
            sandbox.shm.mkdir(parents=True, exist_ok=True)
            sandbox.shm.chmod(0o1777)
            texts = {sandbox.hosts: config.etc_hosts(), sandbox.resolv_conf: config.resolv_conf}
            for path, text in texts.items():
                if member is None or not path.exists():
                    path.write_text(text)
                    path.chmod(0o644)
            if self.cgroups:
                sandbox.cgroup = self.cgroups.create_pod(
                    config.pod, config.limits, config.hugepages
                )
            sandbox.namespaces.open(config.pod, config.hostname, member, network)
            if member is None:
                sysctls.apply(config.pod, sandbox.namespaces.for_spec())
        except (CgroupError, CorruptCheckpoint, OSError) as error:
            message = f"Failed to create pod sandbox: {error}"
            raise StartFailure("FailedCreatePodSandBox", message) from error
        try:
            if not config.pod["spec"].get("hostNetwork"):
                sandbox.listener = sandbox.namespaces.listen(config.relay[1])
        except OSError as error:  # The pod took the port while the node was down.
            log.warning("pod %s cannot reach %s:%d: %s", sandbox.uid, *config.relay, error)

    def launch(
        self, config: ContainerConfig, sandbox: Sandbox, attempt: int
    ) -> tuple[Run, tuple[str, ...]]:
        """Also returns the privileges it lacks. A `StartFailure` leaves nothing behind."""
        files = sandbox.files(config.container["name"], attempt)
        run = Run(_record(config, sandbox.uid, attempt, files.log), files)
        bundle, cgroup = self.bundle(run.record.container.id), sandbox.cgroup_of(run)
        shortfalls: tuple[str, ...] = ()
        try:
            discard(run.files)
            run.files.directory.mkdir(parents=True)
            if self.cgroups and cgroup:
                self.cgroups.create_container(cgroup, config.options)
            plan = self.assembler.plan(config, sandbox, run.files, cgroup)
            shortfalls = plan.security.shortfalls
            try:
                run.live = bundle.create(
                    oci_spec(plan), run.files, config.container, self._expect_join
                )
                if cgroup and run.live.init:
                    cgroup.join(run.live.init.pid)
                run.record = run.record.changed(started_at=datetime.now(UTC))
                run.files.save(run.record)
                bundle.start()
            except RuntimeRefusal as refusal:
                self._abort(run, cgroup)
                run.record = run.record.changed(
                    exit_code=_START_ERROR,
                    finished_at=datetime.now(UTC),
                    reason="StartError",
                    message=str(refusal),
                )
                run.files.save(run.record)
        except (KubeletKitError, OSError, UnicodeError) as error:
            with suppress(KubeletKitError, OSError):
                self._abort(run, cgroup)
                discard(run.files)
            if isinstance(error, StartFailure):
                raise
            raise StartFailure.create(str(error)) from error
        return run, shortfalls

    def resume(self, run: Run) -> Live:
        """Take over a recorded run, and start it if the node died just before doing so."""
        bundle = self.bundle(run.record.container.id)
        with suppress(RuntimeRefusal):  # Then it has ended, which its watcher will find.
            bundle.start()
        return bundle.find()

    def discard_stray(self, container_id: str, sandboxes: Iterable[Sandbox]) -> None:
        """Remove a container that has no record."""
        bundle = self.bundle(container_id)
        live = bundle.find()
        if live.init:
            live.init.signal(signal.SIGKILL)
        live.close()
        bundle.abandon()
        bundle.remove()
        for sandbox in sandboxes:
            if sandbox.cgroup and (cgroup := sandbox.cgroup.child(container_id)).exists():
                with suppress(CgroupError):
                    hierarchy.destroy(cgroup)

    def record_exit(self, run: Run, cgroup: Cgroup | None) -> Record:
        """Record how a run ended, and free its cgroup. Errors are logged, never raised."""
        oom_killed = False
        with suppress(CgroupError):
            oom_killed = cgroup is not None and cgroup.oom_kills() > 0
        record = run.files.outcome(run.record, oom_killed=oom_killed)
        try:
            run.files.save(record)
        except OSError as error:
            log.warning("cannot record the end of container %s: %s", record.container.id, error)
        try:
            if cgroup:
                hierarchy.destroy(cgroup)
        except CgroupError as error:
            log.warning("%s", error)
        return record

    def _expect_join(self) -> None:
        if self.cgroups:
            self.cgroups.expect_join()

    def _abort(self, run: Run, cgroup: Cgroup | None) -> None:
        if run.live:
            for process in filter(None, (run.live.init, run.live.monitor)):
                process.signal(signal.SIGKILL)
                process.join()
            run.live.close()
            run.live = None
        self.bundle(run.record.container.id).remove()
        if cgroup:
            hierarchy.destroy(cgroup)


def _record(config: ContainerConfig, pod_uid: str, attempt: int, log_path: Path) -> Record:
    container = Container(
        id=secrets.token_hex(32),
        pod_uid=pod_uid,
        name=config.container["name"],
        attempt=attempt,
        image=config.container["image"],
        image_id=config.image.id,
        started_at=datetime.now(UTC),
        log_path=str(log_path),
    )
    from_log = config.container.get("terminationMessagePolicy") == "FallbackToLogsOnError"
    return Record(container, _signal(config.image.stop_signal), from_log)


def _signal(name: str) -> int:
    """An image names its stop signal as `SIGQUIT`, `QUIT` or `3`."""
    for number in signal.Signals:
        if name.upper() in (number.name, number.name.removeprefix("SIG"), str(number.value)):
            return number.value
    return signal.SIGTERM.value
