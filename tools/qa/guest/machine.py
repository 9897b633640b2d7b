"""A qemu guest with no network, which sees this machine's files and cannot change them."""

import asyncio
import contextlib
import functools
import os
import secrets
import shlex
import shutil
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.linux import die_with_parent
from tools.qa.guest.image import READY, SHARE, Image

_QEMU = "qemu-system-x86_64"
_CPUS = 2
_MEMORY = "4G"
_KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 cgroup_no_v1=all mitigations=off hugepages=16"
_SHARING = "security_model=none,multidevs=remap"
_LONGEST_LINE = 16 << 20


class GuestError(KubeletKitError):
    """The guest did not boot, or stopped."""


@dataclass(frozen=True)
class Attempt:
    """One try at booting."""

    accelerator: str
    seconds: float


def attempts(*, kvm: bool, patience: float) -> list[Attempt]:
    """KVM can open and still not run a guest, and an emulated boot hangs now and then."""
    kvm = kvm and os.access("/dev/kvm", os.R_OK | os.W_OK)
    return [Attempt("kvm", 20)] * kvm + [Attempt("tcg", 30 * patience)] * 3


def find_qemu() -> str:
    if (architecture := os.uname().machine) != "x86_64":
        raise GuestError(f"the guest runs this machine's programs on x86_64, not {architecture}")
    if path := shutil.which(_QEMU):
        return path
    raise GuestError(f"{_QEMU} is not on PATH; install it with `apt-get install qemu-system-x86`")


class Guest:
    """A root shell in the guest, for one command at a time."""

    def __init__(self, qemu: asyncio.subprocess.Process, log: Path, accelerator: str) -> None:
        assert qemu.stdin
        assert qemu.stdout
        self.accelerator = accelerator
        self._input, self._output, self._log = qemu.stdin, qemu.stdout, log

    async def run(self, command: Sequence[str], show: Callable[[str], object]) -> int:
        """Passes each line of the command's output and errors to `show`. Returns its status."""
        end = secrets.token_hex(16)
        # Through a pipe, because the port can be open only once and /dev/stderr must work.
        script = f"{{ {shlex.join(command)}; echo {end} $?; }} </dev/null 2>&1 | cat\n"
        self._input.write(os.fsencode(script))
        while True:
            line, ended, status = (await self._line()).partition(end)
            if line or not ended:
                show(line)
            if ended:
                return int(status)

    async def read(self, path: str) -> str | None:
        """A text file of the guest's, if it exists."""
        lines: list[str] = []
        return None if await self.run(["cat", path], lines.append) else "\n".join(lines)

    async def booted(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                while await self._line() != READY:
                    pass
        except TimeoutError:
            raise self._error(f"did not boot in {seconds:g} s") from None

    async def _line(self) -> str:
        if line := await self._output.readline():
            return line.decode(errors="replace").removesuffix("\n")
        raise self._error("stopped")

    def _error(self, what: str) -> GuestError:
        last = self._log.read_text(errors="replace").splitlines()[-30:]
        return GuestError("\n  ".join([f"the guest {what}, with {self.accelerator}", *last]))


@contextlib.asynccontextmanager
async def boot(qemu: str, image: Image, log: Path, plan: Sequence[Attempt]) -> AsyncIterator[Guest]:
    """The guest of the first attempt that boots. It ends with the block, or with this process."""
    for left, attempt in enumerate(plan, 1 - len(plan)):
        async with _running([qemu, *arguments(image, attempt.accelerator)], log) as process:
            guest = Guest(process, log, attempt.accelerator)
            try:
                await guest.booted(attempt.seconds)
            except GuestError as error:
                if not left:
                    raise
                print(f"Trying again: {str(error).splitlines()[0]}", file=sys.stderr)
            else:
                yield guest
                return


def arguments(image: Image, accelerator: str) -> list[str]:
    """qemu's standard streams become the guest's shell, and its errors the kernel's console."""
    # Emulating vector instructions is slower than doing without them.
    cpu = "host" if accelerator == "kvm" else "Nehalem"
    return [
        *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none"),
        *("-accel", accelerator, "-cpu", cpu, "-smp", str(_CPUS), "-m", _MEMORY),
        *("-kernel", str(image.kernel), "-initrd", str(image.initramfs)),
        *("-append", _KERNEL_OPTIONS),
        *("-virtfs", f"local,path=/,mount_tag={SHARE},readonly=on,{_SHARING}"),
        *("-chardev", "file,id=console,path=/dev/stderr,append=on", "-serial", "chardev:console"),
        *("-chardev", "stdio,id=shell,signal=off", "-device", "virtio-serial-pci"),
        *("-device", "virtserialport,chardev=shell"),
    ]


@contextlib.asynccontextmanager
async def _running(command: Sequence[str], log: Path) -> AsyncIterator[asyncio.subprocess.Process]:
    log.write_bytes(b"")
    with log.open("ab") as errors:
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=PIPE,
            stdout=PIPE,
            stderr=errors,
            limit=_LONGEST_LINE,
            process_group=0,  # Ctrl-C is for us.
            preexec_fn=functools.partial(die_with_parent, os.getpid()),
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()
