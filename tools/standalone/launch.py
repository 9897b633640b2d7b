"""Runs Bazel on a machine that has only Python, and reaches only PyPI and conda-forge."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import cache
import conda
import modules

_HERE = Path(__file__).resolve().parent


def main(arguments: list[str]) -> None:
    version = (_HERE.parents[1] / ".bazelversion").read_text().strip()
    prefix = conda.install("bazel", [f"bazel=={version}", "openjdk=25"])
    # conda's bin/bazel is a script that forces --batch and splits quoted arguments.
    bazel = prefix / "bin/bazel-real"
    if arguments == ["--version"]:  # refused after any start-up option
        os.execl(bazel, bazel, *arguments)

    startup = [
        # Bazel's helper programs find their libraries only from below the prefix.
        f"--output_user_root={prefix / 'share/bazel'}",
        f"--server_javabase={prefix / 'lib/jvm'}",
        f"--bazelrc={_bazelrc(bazel)}",
    ]
    os.execl(bazel, bazel, *startup, *arguments)


def _bazelrc(bazel: Path) -> Path:
    options = [
        *modules.options(bazel),
        f"--repo_env=STAND_IN_PYTHON={_bare_python()}",
        f"--repo_env=STAND_IN_INSTALLER={_HERE / 'wheels.py'}",
        # The sandbox has a /tmp of its own, which would hide a cache kept below the real one.
        f"--sandbox_add_mount_pair={cache.root()}",
    ]
    text = "".join(f"common {shlex.quote(option)}\n" for option in options)

    def write(folder: Path) -> None:
        (folder / "bazelrc").write_text(text)

    return cache.entry("options", text, write) / "bazelrc"


def _bare_python() -> Path:
    """An interpreter with no packages, so that a target sees only those it declares."""

    def create(folder: Path) -> None:
        subprocess.run([cache.PYTHON, "-m", "venv", "--without-pip", folder], check=True)

    return cache.entry("python", (cache.PYTHON, sys.version), create) / "bin/python"


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
