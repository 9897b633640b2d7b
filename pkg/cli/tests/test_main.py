import re
import subprocess
import sys

import pytest

from kubeletkit.cli import main
from kubeletkit.cli._output import table
from kubeletkit.cli.parser import make_parser
from kubeletkit.internal.text import printable


@pytest.mark.parametrize("argv", [[], ["nonsense"]])
def test_a_wrong_call_exits_with_2(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "usage: kubeletkit" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["cluster", "e2e", "plugin", "resources", "resize", "check"])
def test_every_command_explains_itself(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: kubeletkit {command}" in capsys.readouterr().out


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert re.fullmatch(r"kubeletkit \d+\.\d+\.\d+\S*\n", capsys.readouterr().out)


@pytest.mark.parametrize(("text", "seconds"), [("1m30s", 90), ("500ms", 0.5), ("2.5", 2.5)])
@pytest.mark.parametrize(
    "call",
    [
        "e2e --hold",
        "resources list --timeout",
        "resources free --timeout",
        "resources watch --timeout",
        "resources watch --interval",
        "resources export --timeout",
        "resources export --interval",
        "check device-plugin --timeout",
        "check dra-driver --timeout",
        "resize web --timeout",
    ],
)
def test_every_time_is_a_go_duration_or_seconds(call, text, seconds):
    words = call.split()
    args = make_parser(words[0]).parse_args([*words, text])
    assert getattr(args, words[-1].removeprefix("--")) == seconds


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "kubeletkit.cli", "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "argparse" in loaded
    assert not loaded & {"aiohttp", "asyncio", "grpc", "kubernetes", "pytest", "rich", "yaml"}


def test_text_from_others_cannot_steer_the_terminal(capsys):
    table(["name", "n"], [["\x1b[2Jé\n", 1]])
    assert capsys.readouterr().out == "NAME         N\n\\x1b[2Jé\\n   1\n"
    assert printable("a\nb\r", keep="\n") == "a\nb\\r"
