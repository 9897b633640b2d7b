import sys
from xml.etree import ElementTree

import pytest

from kubeletkit.cli._main import main


def run(*argv):
    with pytest.raises(SystemExit) as stopped:
        main(["check", "device-plugin", "--no-namespaces", *argv])
    return stopped.value.code


def test_a_failure_is_explained_in_plain_text_and_in_junit(tmp_path, capsys):
    report = tmp_path / "out" / "junit.xml"
    script = r"printf '\033[2J<oops>\n'; exit 3"
    assert run("--only", "registers,stops", "--junit", str(report), "--", "sh", "-c", script) == 1
    out = capsys.readouterr().out
    for text in ("FAIL  registers", "SKIP  stops", "Seen:", "A kubelet:", "Fix:", r"\x1b[2J<oops>"):
        assert text in out
    assert "0 passed, 1 failed, 0 warned, 1 skipped" in out
    failed, skipped = ElementTree.parse(report).iter("testcase")
    assert failed.get("name").startswith("registers")
    assert "<oops>" in failed.find("failure").text
    assert skipped.find("skipped") is not None


def test_the_host_device_plugin_passes(capsys):
    program = f"import sys; sys.path[:] = {sys.path}; from kubeletkit.cli._main import main; main()"
    plugin = ["plugin", "--resource", "a.com/null", "--path", "/dev/null"]
    flags = ["--only", "paths,unknown-id,stops", "--skip", "stops", "--timeout", "1m"]
    assert run(*flags, "--", sys.executable, "-c", program, *plugin) == 0
    assert "2 passed, 0 failed, 0 warned, 0 skipped" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "text"),
    [
        ("", "name the program"),
        ("--only nope -- true", "there is no check 'nope'"),
        ("--only stops --skip stops -- true", "no check to run"),
        ("--timeout 0 -- true", "not a time"),
        ("--junit /dev/null/x -- true", "cannot write"),
        ("-- no-such-program", "no such executable"),
    ],
)
def test_a_wrong_call_exits_2_with_the_cause(argv, text, capsys):
    assert run(*argv.split()) == 2
    assert text in capsys.readouterr().err


def test_the_checks_can_be_listed(capsys):
    assert run("--list") == 0
    assert "fresh-socket advice" in " ".join(capsys.readouterr().out.split())
