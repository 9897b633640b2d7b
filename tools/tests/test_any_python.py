"""No source needs what some build of Python lacks. `kubeletkit.internal.linux` has those calls."""

import ast
import re
from pathlib import Path

import pytest

import kubeletkit

# What conda-forge's builds lack beside Debian's, and the calls that came after Python 3.11.
OPTIONAL = re.compile(
    r"""
    os\.(pidfd_\w+ | P_PIDFD | PIDFD_\w+ | memfd_create | MFD_\w+ | posix_spawnp? | copy_file_range
        | RWF_\w+ | getrandom | eventfd\w* | timerfd_\w+ | unshare | setns | CLONE_\w+ | statx)
    | signal\.pidfd_\w+ | fcntl\.F_\w*SEAL\w* | select\.EPOLLEXCLUSIVE
    | socket\.(IPPROTO_MPTCP | SO_INCOMING_CPU | TCP_NOTSENT_LOWAT) | asyncio\.\w*ChildWatcher
    """,
    re.VERBOSE,
)


def optional_names(source):
    nodes = list(ast.walk(ast.parse(source)))
    aliases = {n.asname: n.name for n in nodes if isinstance(n, ast.alias)}
    names = set()
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name(id=module), attr=name):
                names.add(f"{aliases.get(module, module)}.{name}")
            case ast.ImportFrom(module=module, names=imported):
                names |= {f"{module}.{each.name}" for each in imported}
    return sorted(filter(OPTIONAL.fullmatch, names))


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("os.waitid(os.P_PIDFD, os.pidfd_open(1), 0)", ["os.P_PIDFD", "os.pidfd_open"]),
        ("from os import getpid, memfd_create as create", ["os.memfd_create"]),
        ("import signal as s; s.pidfd_send_signal", ["signal.pidfd_send_signal"]),
        ("os.posix_spawnp('true', ['true'], {}, setsid=True)", ["os.posix_spawnp"]),
        ("linux.pidfd_open(os.getpid())  # not os.pidfd_open", []),
    ],
)
def test_an_optional_name_is_found_however_it_is_imported(source, found):
    assert optional_names(source) == found


def test_no_source_uses_an_optional_name():
    folders = [*map(Path, kubeletkit.__path__), Path(__file__).parents[1]]
    files = [file for folder in folders for file in folder.rglob("*.py")]
    assert {"core", "node", "cluster", "check", "e2e", "standalone"} <= {
        file.parent.name for file in files
    }
    assert {file: names for file in files if (names := optional_names(file.read_bytes()))} == {}
