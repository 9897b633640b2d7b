"""Reads the manual's code blocks, and gives them a reader's shell."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

# Links lead anywhere in the checkout, so this leaves Bazel's tree of links.
ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PATIENCE = 300

FENCE = re.compile(r"(?ms)^(?:<!-- example: ([^\n]*) -->\n+)?```(\w*)\n(.*?)^```$")


@dataclass(frozen=True)
class Block:
    """`way` is the text of the `<!-- example: ... -->` above it, or else its language."""

    page: str
    line: int
    language: str
    way: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


BLOCKS = [
    Block(page.name, text.count("\n", 0, m.start(3)), m[2], m[1] or m[2], m[3])
    for page, text in ((page, page.read_text()) for page in PAGES)
    for m in FENCE.finditer(text)
]


def block(way):
    (found,) = (each for each in BLOCKS if each.way == way)
    return found


def prose(page):
    return FENCE.sub("", page.read_text())


def commands(text):
    """The arguments of each call of `kubeletkit` in shell text."""
    # Followed by several spaces, it is the node's name in a printed table.
    start = r"(?m)(?:^|\$ |\$\(|; |sudo |run: |=yes )kubeletkit (?! )([^\n;)|&>]*)"
    calls = re.findall(start, text.replace("\\\n", " "))
    return [shlex.split(call, comments=True) for call in calls]


class Shell:
    """A folder to work in, where every default leads to a place of the test's own."""

    def __init__(self, folder):
        self.folder = folder
        self.cluster = folder / "kubeletkit/cluster"
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "BUILD_"))}
        self.env |= {
            "PATH": f"{folder}/bin:{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join([str(folder), *map(os.path.abspath, sys.path)]),
            "PYTHONUNBUFFERED": "1",
            "XDG_STATE_HOME": str(folder),
            "KUBECACHEDIR": f"{folder}/kubectl-cache",
        }
        self._point_at(folder / "nowhere")
        for name in ("deploy", "examples"):
            (folder / name).symlink_to(ROOT / name)
        self.program("bin/python", shlex.quote(sys.executable))
        self.program("bin/kubeletkit", "python -P -m kubeletkit.cli")

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    def program(self, name, line):
        self.write(name, f'#!/bin/sh\nexec {line} "$@"\n').chmod(0o755)

    def use_cluster(self):
        """Does what `cluster up` asks its reader to."""
        self._point_at(self.cluster)
        self.env |= {"PATH": f"{self.cluster}/bin:{self.env['PATH']}", "NODE_NAME": "kubeletkit"}

    def run(self, script):
        """Returns the script's standard output. Every command in it must succeed."""
        with tempfile.TemporaryFile("w+") as output:
            with self.start(script, stdout=output) as process:
                status = process.wait(PATIENCE)
            output.seek(0)
            printed = output.read()
        assert status == 0, f"{script}\n{printed}"
        return printed

    @contextlib.contextmanager
    def start(self, script, stdout=None):
        """Runs a script, and at the end kills whatever is left of it."""
        assert not re.search(r"\b(sudo|systemd-run|podman|docker|bazel)\b", script), (
            "this acts on the machine: put <!-- example: not run, REASON --> above it"
        )
        with subprocess.Popen(
            ["bash", "-e", "-o", "pipefail", "-c", script],
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def _point_at(self, directory):
        places = {"KUBECONFIG": "kubeconfig", "KUBELET_ROOT": "kubelet", "CDI_ROOT": "cdi"}
        self.env |= {name: str(directory / place) for name, place in places.items()}


@contextlib.contextmanager
def new_shell():
    with tempfile.TemporaryDirectory(prefix="kk", dir="/tmp") as folder:
        shell = Shell(Path(folder))
        try:
            yield shell
        finally:
            if shell.cluster.exists():
                shell.run("kubeletkit cluster down")
