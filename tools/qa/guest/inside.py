"""Runs in the guest, as root: `python -m tools.qa.guest.inside UID COMMAND...`.

It starts the command as systemd would, in a cgroup that already holds a process and that belongs
to the user. It fails if the command fails or leaves that cgroup other than it found it.
"""

import os
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from tools.qa.guest.image import SCRATCH

_ROOT = Path("/sys/fs/cgroup")
# What systemd gives to a user's manager. It leaves out cpuset.
_DELEGATED = ("cpu", "memory", "pids")


def main(uid: int, command: Sequence[str]) -> int:
    if not Path(SCRATCH).is_mount():
        sys.exit("this changes cgroups and file modes, so it runs only in the guest")
    scope = _make_scope(uid)
    (scope / "cgroup.procs").write_text("0")
    home = tempfile.mkdtemp(dir=SCRATCH, prefix="")
    os.chown(home, uid, uid)
    if uid:
        _open_up([sys.executable, *sys.path, os.environ["KUBELETKIT_CACHE"]])
    before = _state(scope)
    environment = {**os.environ, "HOME": home, "TMPDIR": home}
    status = subprocess.call(
        command, cwd=home, env=environment, user=uid, group=uid, extra_groups=()
    )
    if (after := _state(scope)) != before:
        sys.exit(f"the caller's cgroup had {before}, and was left with {after}")
    return status


def _make_scope(uid: int) -> Path:
    controllers = _DELEGATED if uid else (_ROOT / "cgroup.controllers").read_text().split()
    parent = Path(tempfile.mkdtemp(dir=_ROOT, suffix=".slice"))
    parent.chmod(0o755)
    for cgroup in (_ROOT, parent):
        (cgroup / "cgroup.subtree_control").write_text(" ".join(f"+{c}" for c in controllers))
    (scope := parent / "run.scope").mkdir()
    for name in (".", *Path("/sys/kernel/cgroup/delegate").read_text().split()):
        if (scope / name).exists():
            os.chown(scope / name, uid, uid)
    return scope


def _open_up(paths: Iterable[str]) -> None:
    """Lets anyone reach what may be in a private home folder. Only the guest's overlay changes."""
    ends = {end for path in paths for end in (Path(path).absolute(), Path(path).resolve())}
    for folder in {folder for end in ends for folder in (end, *end.parents) if folder.is_dir()}:
        if not (mode := folder.stat().st_mode) & stat.S_IXOTH:
            folder.chmod(mode | stat.S_IROTH | stat.S_IXOTH)


def _state(scope: Path) -> dict[str, list[str]]:
    return {
        "children": sorted(child.name for child in scope.iterdir() if child.is_dir()),
        "controllers passed on": (scope / "cgroup.subtree_control").read_text().split(),
    }


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
