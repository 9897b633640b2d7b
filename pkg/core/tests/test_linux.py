import errno
import os
import signal
import sys
from pathlib import Path

import pytest

from kubeletkit.internal import linux


def run(*argv, env=None):
    with open(linux.memfd_create("output"), "rb") as output:
        pidfd = linux.pidfd_open(linux.spawn(argv, env or {}, {1: output.fileno()}))
        code = linux.reap(pidfd)
        os.close(pidfd)
        output.seek(0)
        return code, output.read()


def test_a_program_gets_its_arguments_and_variables_unchanged():
    script = 'printf "%s|" "$0" "$1" "$A" "$HOME"; exit 3'
    assert run("sh", "-c", script, Path("a b"), "\udcff", env={"A": "é=$"}) == (
        3,
        b"a b|\xff|\xc3\xa9=$||",
    )


def test_a_program_leads_a_session_of_its_own():
    assert run(sys.executable, "-c", "import os; exit(os.getsid(0) != os.getpid())")[0] == 0


def test_a_program_inherits_no_ignored_or_blocked_signal():
    handler = signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2})
    try:
        _, status = run("grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status")
    finally:
        signal.signal(signal.SIGUSR1, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    # Those from 32 on are the C library's own.
    assert [int(bits, 16) % 2**31 for bits in status.split()[1::2]] == [0, 0]


def test_a_stream_that_is_left_out_is_dev_null():
    assert run("readlink", "/proc/self/fd/0", "/proc/self/fd/2") == (0, b"/dev/null\n" * 2)


def test_two_descriptors_can_change_places(tmp_path):
    with open(tmp_path / "a", "w") as a, open(tmp_path / "b", "w") as b:
        files = {a.fileno(): b.fileno(), b.fileno(): a.fileno()}
        script = f"import os; os.write({a.fileno()}, b'first'); os.write({b.fileno()}, b'second')"
        os.waitpid(linux.spawn([sys.executable, "-c", script], {}, files), 0)
    assert [(tmp_path / name).read_text() for name in "ab"] == ["second", "first"]


def test_a_missing_program_is_named():
    with pytest.raises(FileNotFoundError, match="no-such-program"):
        run("no-such-program")


def test_a_null_byte_is_refused_rather_than_cut_off():
    with pytest.raises(ValueError, match="null byte"):
        run("echo", "a\0b")


async def test_a_process_is_signalled_and_awaited_through_its_descriptor():
    pidfd = linux.pidfd_open(pid := linux.spawn(["sleep", "600"], {}, {}))
    assert not os.get_inheritable(pidfd)
    linux.send_signal(pidfd, signal.SIGTERM)
    await linux.readable(pidfd)
    assert linux.reap(pidfd) == 128 + signal.SIGTERM
    linux.send_signal(pidfd, signal.SIGKILL)
    assert linux.reap(pidfd) is None
    os.close(pidfd)
    with pytest.raises(ProcessLookupError, match="pidfd_open"):
        linux.pidfd_open(pid)


def test_a_failed_call_names_itself_and_its_path(tmp_path):
    with pytest.raises(OSError, match=r"umount2: .*missing") as failure:
        linux.unmount(tmp_path / "missing")
    assert failure.value.errno in (errno.ENOENT, errno.EPERM)
