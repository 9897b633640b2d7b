"""The blocking steps that begin and end a pod's sandbox and the runs of its containers."""

import logging
import secrets
import signal
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.cgroups import Cgroup, CgroupError, Limits
from kubeletkit.internal.model import Json
from kubeletkit.internal.store import CorruptCheckpoint
from kubeletkit.runtime import hierarchy
from kubeletkit.runtime.assembly import Assembler, Request
from kubeletkit.runtime.bundles import Bundle, Live, RuntimeRefusal
from kubeletkit.runtime.environment import hostname, hosts_file
from kubeletkit.runtime.pods import Pod, Run, discard
from kubeletkit.runtime.records import Record
from kubeletkit.runtime.spec import oci_spec
from kubeletkit.runtime.values import Container, StartFailure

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

    def open_sandbox(self, home: Pod, pod: Json, limits: Limits, api_port: int) -> None:
        """Make what the pod's containers share, or take over what is there."""
        node = self.assembler.node
        inits = [run.live.init for run in home.all_runs() if run.live and not run.ended.is_set()]
        member = next((init.pid for init in inits if init), None)
        try:
            home.on_disk.mkdir(0o750, exist_ok=True)
            home.shm.mkdir(parents=True, exist_ok=True)
            home.shm.chmod(0o1777)
            if member is None:
                home.hosts.write_text(hosts_file(pod, node))
                home.hosts.chmod(0o644)
            assert home.volumes is not None
            home.volumes.make_directories()
            if self.cgroups:
                home.cgroup = self.cgroups.create_pod(pod, limits)
            home.namespaces.open(pod, hostname(pod, node), member)
        except (CgroupError, CorruptCheckpoint, OSError) as error:
            message = f"Failed to create pod sandbox: {error}"
            raise StartFailure("FailedCreatePodSandBox", message) from error
        try:
            home.listener = home.namespaces.listen(api_port)
        except OSError as error:  # It took the port while the node was away.
            log.warning("pod %s cannot reach the API server: %s", home.uid, error)

    def launch(self, request: Request, home: Pod, attempt: int) -> tuple[Run, tuple[str, ...]]:
        """Start a container, and say what it lacks. A `StartFailure` leaves nothing behind."""
        run = Run(
            _record(request, home.uid, attempt), home.files(request.container["name"], attempt)
        )
        bundle, cgroup = self.bundle(run.record.container.id), home.cgroup_of(run)
        shortfalls: tuple[str, ...] = ()
        try:
            discard(run.files)
            run.files.directory.mkdir(parents=True)
            if self.cgroups and cgroup:
                self.cgroups.create_container(cgroup, request.extras.limits, request.extras.cpus)
            plan = self.assembler.plan(request, home, run.files, cgroup)
            shortfalls = plan.security.shortfalls
            try:
                stdin = bool(request.container.get("stdin"))
                run.live = bundle.create(oci_spec(plan), run.files, stdin=stdin)
                if cgroup and run.live.init:
                    cgroup.join(run.live.init.pid)
                run.record = _with(run.record, started_at=datetime.now(UTC))
                run.files.save(run.record)
                bundle.start()
            except RuntimeRefusal as refusal:
                self._abort(run, cgroup)
                run.record = _with(
                    run.record,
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

    def discard_stray(self, container_id: str, homes: Iterable[Pod]) -> None:
        """Remove a container that has no record."""
        bundle = self.bundle(container_id)
        live = bundle.find()
        if live.init:
            live.init.signal(signal.SIGKILL)
        live.close()
        bundle.abandon()
        bundle.remove()
        for home in homes:
            if home.cgroup and (cgroup := home.cgroup.child(container_id)).exists():
                with suppress(CgroupError):
                    hierarchy.destroy(cgroup)

    def conclude(self, run: Run, cgroup: Cgroup | None) -> Record:
        """Record how a run ended, and free its cgroup. It never fails: the end must be known."""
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


def _record(request: Request, pod_uid: str, attempt: int) -> Record:
    container = Container(
        id=secrets.token_hex(32),
        pod_uid=pod_uid,
        name=request.container["name"],
        attempt=attempt,
        image=request.container["image"],
        image_id=request.image.id,
        started_at=datetime.now(UTC),
    )
    from_log = request.container.get("terminationMessagePolicy") == "FallbackToLogsOnError"
    return Record(container, _signal(request.image.stop_signal), from_log)


def _signal(name: str) -> int:
    """An image names its stop signal as `SIGQUIT`, `QUIT` or `3`."""
    for number in signal.Signals:
        if name.upper() in (number.name, number.name.removeprefix("SIG"), str(number.value)):
            return number.value
    return signal.SIGTERM.value


def _with(record: Record, **changes: Any) -> Record:
    return replace(record, container=replace(record.container, **changes))
