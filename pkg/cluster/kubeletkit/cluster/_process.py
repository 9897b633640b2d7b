"""What a cluster's processes inherit, and the last lines that they logged."""

import os
import sys
from pathlib import Path

from kubeletkit.internal.text import printable

# Nothing else is inherited: proxies, KUBECONFIG or ETCD_* would redirect a component.
_INHERITED = ("HOME", "LANG", "LC_", "LD_LIBRARY_PATH", "PATH", "PYTHON", "RUNFILES_", "TZ")


def environment() -> dict[str, str]:
    """Returns the variables for a child. With them it imports what this process can."""
    inherited = {name: text for name, text in os.environ.items() if name.startswith(_INHERITED)}
    return inherited | {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(map(os.path.abspath, sys.path))),
        "PYTHONUNBUFFERED": "1",
    }


def last_lines(log: Path, since: int = 0, count: int = 8) -> str:
    """Returns the end of a log, from byte `since` on, as indented lines that are safe to print."""
    try:
        with open(log, "rb") as file:
            file.seek(max(since, file.seek(0, os.SEEK_END) - 16384))
            lines = file.read().decode(errors="replace").splitlines()
    except OSError:
        return ""
    return "".join("\n  " + printable(line[:600], keep="\t") for line in lines[-count:])
