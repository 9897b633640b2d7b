"""The per-user folder that holds everything `tools/bazel` installs."""

import fcntl
import hashlib
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

# The interpreter itself, even if a virtual environment started us.
PYTHON = Path(sys.executable).resolve()


def root() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home, "kubeletkit", "build").resolve()


def entry(name: str, inputs: object, create: Callable[[Path], None]) -> Path:
    """Returns the folder that `create` fills, calling it only once for the same `inputs`.

    Concurrent callers wait for the first. An interrupted attempt is discarded by the next.
    The folder is filled in place, because conda and venv write its path into their files. That
    path is one of the inputs, so a cache that was copied or moved is filled afresh.
    """
    digest = hashlib.sha256(repr((root(), inputs)).encode()).hexdigest()[:12]
    folder = root() / f"{name}-{digest}"
    complete = folder / ".complete"
    if os.path.exists(complete):
        return folder

    try:
        root().mkdir(parents=True, exist_ok=True)
        lock = (root() / f"{folder.name}.lock").open("w")
    except OSError as error:
        raise SystemExit(
            f"tools/bazel: cannot write to {root()}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder of your own."
        ) from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            create(folder)
            complete.touch()
    return folder


def announce(message: str) -> None:
    print(f"tools/bazel: {message}", file=sys.stderr, flush=True)
