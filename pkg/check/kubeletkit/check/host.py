"""The node as the program under test sees it: folders, variables and private namespaces."""

import asyncio
import contextlib
import math
import os
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kubeletkit.check._program import Program
from kubeletkit.check.runner import Crash, awaiting
from kubeletkit.core import KubeletKitError, KubeletPaths, UsageError
from kubeletkit.internal import relay
from kubeletkit.internal.rpc import socket_id
from kubeletkit.internal.tasks import Signal, Tasks
from kubeletkit.machine.hardware import Machine
from kubeletkit.machine.sysfs import tree

NODE_NAME = "kubeletkit"

_STANDARD = KubeletPaths("/var/lib/kubelet", cdi="/var/run/cdi")


@dataclass(frozen=True)
class Waits:
    """The longer waits within a check, in seconds. `Settings.timeout` cuts them short."""

    starting: float = 5.0
    """For this long, a program that looks ready may still be starting."""
    prompted: float = 10.0
    """Slices that return this soon after a registration may have been prompted by it."""
    slices: float = math.inf
    """For deleted slices to return."""
    taint: float = 10.0
    """For an unhealthy device to be tainted."""


@dataclass(frozen=True)
class Settings:
    """What the user asked for. `timeout` is the seconds that each check may take."""

    command: Sequence[str]
    timeout: float = 20.0
    isolate: bool = True
    waits: Waits = Waits()
    machine: Machine | None = None
    """What the program finds in /sys, if not the real one."""

    def __post_init__(self) -> None:
        if sys.platform != "linux":
            raise KubeletKitError("checks need Linux, as the programs that they test do")
        if self.machine and not self.isolate:
            raise UsageError("--machine cannot go with --no-namespaces: it is shown in them")
        if not shutil.which(self.command[0]):
            raise UsageError(f"cannot run {self.command[0]}: there is no such executable program")


class Host:
    """Starts instances of the program on one temporary kubelet root, and ends them all on exit.

    `paths` and `cdi_directories` are for the checker's own use. The program finds the same
    folders at their standard paths. Its network is empty, but for `ports`, which lead to the same
    ports on the checker's loopback. `keep` names further files that it must be able to see.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        env: Mapping[str, str] | None = None,
        ports: Sequence[int] = (),
        keep: Sequence[Path] = (),
    ) -> None:
        self.settings = settings
        self.programs: list[Program] = []
        self.began = time.time()
        self.changed = Signal()
        """Wakes `until`. Set it whenever something happens that a check could be waiting for."""
        self._env = dict(env or {})
        self._ports = ports
        self._keep = keep

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            # Socket paths are short, and test runners set a long TMPDIR.
            parent = "/tmp" if os.access("/tmp", os.W_OK) else None
            temporary = tempfile.TemporaryDirectory("", "k", parent, ignore_cleanup_errors=True)
            self._folder = Path(stack.enter_context(temporary)).resolve()
            # No longer than /var/lib/kubelet, so every socket's path fits the limit here too.
            self.paths = KubeletPaths(self._folder / "k", cdi=self._folder / "cdi")
            self.cdi_directories = (self._folder / "static-cdi", self.paths.cdi)
            for path in (*vars(self.paths).values(), *self.cdi_directories):
                path.mkdir(parents=True, exist_ok=True)
            (self._folder / "kubeconfig").touch()
            if machine := self.settings.machine:
                tree.write(machine, self._folder / "machine")
            self._tasks = await stack.enter_async_context(Tasks())
            stack.push_async_callback(self.kill_all)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def start(self) -> Program:
        """Start one more instance, with a POD_UID of its own."""
        seen = _STANDARD if self.settings.isolate else self.paths
        changes = {
            # The user's own cluster must stay out of reach, also without namespaces.
            "KUBECONFIG": str(self._folder / "kubeconfig"),
            "KUBERNETES_SERVICE_HOST": None,
            "KUBERNETES_SERVICE_PORT": None,
            "KUBELET_ROOT": str(seen.root),
            "CDI_ROOT": str(seen.cdi),
            "NODE_NAME": NODE_NAME,
            "POD_UID": str(uuid.uuid4()),
            "PYTHONPATH": os.environ.get("PYTHONPATH"),
            "PYTHONUNBUFFERED": "1",
        }
        executable = os.path.abspath(shutil.which(self.settings.command[0]) or ".")
        try:
            self.programs.append(program := Program(self.changed.set))
        except OSError as error:
            raise KubeletKitError(f"cannot start a process: {error}") from error
        listeners = await program.launch(
            {
                "command": self.settings.command,
                "changes": changes | self._env,
                "isolate": self.settings.isolate,
                "root": str(self.paths.root),
                "cdi": str(self.paths.cdi),
                "static_cdi": str(self.cdi_directories[0]),
                "keep": [str(path) for path in (self._folder, executable, *self._keep)],
                "ports": self._ports,
                "machine": self.settings.machine and str(self._folder / "machine"),
            }
        )
        for listener in listeners:
            self._tasks.spawn(relay.carry(listener, *listener.getsockname()))
        return program

    async def kill_all(self) -> None:
        await asyncio.gather(*(program.kill() for program in self.programs))

    def remove_sockets(self, directory: Path) -> set[Path]:
        """Returns those that it removed."""
        files = (Path(folder, name) for folder, _, names in os.walk(directory) for name in names)
        sockets = set(filter(socket_id, files))
        for path in sockets:
            path.unlink(missing_ok=True)
        return sockets

    def outside(self, path: str | Path) -> Path:
        """Where the checker finds a path that the program has named."""
        named = Path(os.path.normpath(path))
        if self.settings.isolate and named.is_relative_to(_STANDARD.root):
            return self.paths.root / named.relative_to(_STANDARD.root)
        return named

    async def file_mode(self, path: str) -> int | None:
        """The `st_mode` of a host path that the newest instance has named, if there is one."""
        if (mode := await self.programs[-1].file_mode(path)) is not None:
            return mode
        try:  # The program's view lacks the machine's /run and /var/lib.
            return os.stat(self.outside(path)).st_mode
        except (OSError, ValueError):
            return None

    async def until(
        self, condition: Callable[[], object], what: str, *, seconds: float | None = None
    ) -> bool:
        """Wait for `condition`, or return False after `seconds`. Raises Crash as `check_alive`."""
        with awaiting(what), contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    self.check_alive(f"while we waited for {what}")
                    await self.changed.wait()
                return True
        return bool(condition())

    async def pause(self, what: str, seconds: float) -> None:
        """Allow time for something that cannot be seen. Raises Crash as `check_alive`."""
        await self.until(lambda: False, what, seconds=seconds)

    def check_alive(self, when: str = "unasked") -> None:
        """Raise Crash, once, for each instance that has ended without being told to."""
        for program in self.programs:
            if program.status is not None and not program.exit_expected:
                program.exit_expected = True
                raise Crash(f"the program {program.ending} {when}")

    def last_lines(self) -> list[str]:
        """The end of the newest instance's output."""
        return self.programs[-1].last_lines() if self.programs else []
