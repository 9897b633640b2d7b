import argparse
import lzma
import sys
from pathlib import Path

import pytest

from kubeletkit.core import KubeletKitError, UsageError
from tools.qa.guest import command, image, machine
from tools.qa.guest.machine import Attempt, GuestError
from tools.qa.guest.verdict import shortfalls

IMAGE = image.Image(Path("kernel"), Path("initramfs"))
PARTLY = '<properties><property name="partly skipped" value="cgroups"/></properties>'
NOTED = '<properties><property name="note" value="a remark"/></properties>'


def report(body):
    return f'<testsuites><testcase name="RS-U1 a title">{body}</testcase></testsuites>'


@pytest.mark.parametrize(
    ("status", "junit", "expected"),
    [
        (0, report(""), []),
        (0, report(NOTED), []),
        (0, report('<skipped type="pytest.xfail"/>'), []),
        (0, report(f"{PARTLY}<skipped/>"), ["RS-U1 was partly skipped"]),
        (0, report('<skipped type="pytest.skip"/>'), ["RS-U1 was skipped"]),
        (1, report("<failure/>"), ["RS-U1 failed"]),
        (1, report(""), ["it exited with status 1"]),
        (0, "<testsuites/>", ["no case ran"]),
        (0, "", ["no case ran"]),
        (2, None, ["no case ran"]),
    ],
)
def test_only_a_whole_pass_counts(status, junit, expected):
    assert shortfalls(status, junit) == expected


def test_modules_load_after_what_they_need_and_built_in_ones_not_at_all(tmp_path):
    files = {"9p": tmp_path / "9p.ko.xz", "9pnet": tmp_path / "9pnet.ko"}
    files["9p"].write_bytes(lzma.compress(b"\0depends=9pnet,netfs\0"))
    files["9pnet"].write_bytes(b"\0depends=\0")
    assert list(image.load_order(["virtio_pci", "9p", "9pnet"], files).items()) == [
        ("9pnet", b"\0depends=\0"),
        ("9p", b"\0depends=9pnet,netfs\0"),
    ]


def test_missing_tools_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(GuestError, match="x86_64"):
        machine.find_qemu()
    with pytest.raises(KubeletKitError, match="comes from apt"):
        image.fetch_parts(tmp_path)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--patience=nan"], "from 1 up"),
        (["--node=kubelet", "--as=user"], "needs root"),
        (["resize"], "there is no suite"),
    ],
)
def test_a_wrong_call_is_refused_before_any_boot(words, complaint):
    command.add_arguments(parser := argparse.ArgumentParser())
    with pytest.raises(UsageError, match=complaint):
        command.run(parser.parse_args(words))


@pytest.fixture
def qemu(tmp_path):
    """Hangs with KVM, crashes with "broken", and is otherwise a shell on this machine."""
    (path := tmp_path / "qemu").write_text(
        f"""#!/bin/sh
        case "$*" in
        *"-accel kvm"*) exec sleep 600 ;;
        *"-accel broken"*) echo Kernel panic >&2; exit 1 ;;
        esac
        echo {image.READY}; exec sh"""
    )
    path.chmod(0o755)
    return str(path)


async def test_a_boot_that_hangs_or_crashes_is_tried_again(qemu, tmp_path):
    plan = [Attempt("kvm", 0.01), Attempt("broken", 60), Attempt("tcg", 60)]
    async with machine.boot(qemu, IMAGE, tmp_path / "log", plan) as guest:
        assert guest.accelerator == "tcg"


async def test_the_last_failed_boot_shows_the_console(qemu, tmp_path):
    with pytest.raises(GuestError, match="stopped, with broken\n  Kernel panic"):
        async with machine.boot(qemu, IMAGE, tmp_path / "log", [Attempt("broken", 60)]):
            pass


async def test_a_command_gets_its_words_unchanged_and_gives_its_output_and_status(qemu, tmp_path):
    program = "import sys; print(); print(sys.argv[1], end=''); sys.exit(3)"
    lines = []
    async with machine.boot(qemu, IMAGE, tmp_path / "log", [Attempt("tcg", 60)]) as guest:
        assert await guest.run([sys.executable, "-c", program, "$x; 'y'\nz"], lines.append) == 3
        assert await guest.read(str(tmp_path / "missing")) is None
    assert lines == ["", "$x; 'y'", "z"]
