"""Unpacks the wheels of a lock file, each into a folder of its own.

As a program, prints the import path that each package needs, as JSON.
"""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import cache


def install(lock: Path) -> dict[str, Path]:
    """Returns the folder of each package, by the name that rules_python gives it."""
    folder = cache.entry(
        "wheels", (cache.PYTHON, sys.version, lock.read_bytes()), lambda new: _fill(new, lock)
    )
    return {path.name: path for path in sorted(folder.iterdir()) if path.is_dir()}


def import_paths(packages: dict[str, Path]) -> dict[str, list[str]]:
    """Returns, for each package, its own folder and those of all that it depends on."""
    direct = {name: _requirements(path) & packages.keys() for name, path in packages.items()}
    paths = {}
    for name in packages:
        needed = {name}
        while more := {other for each in needed for other in direct[each]} - needed:
            needed |= more
        paths[name] = [str(packages[each]) for each in sorted(needed)]
    return paths


def _fill(folder: Path, lock: Path) -> None:
    cache.announce("installing Python packages (first run only)")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        # pip checks the hashes, and knows the machine's index, proxy and certificates.
        pip = [_python_with_pip(Path(scratch)), "-m", "pip", "--disable-pip-version-check"]
        options = ["-qq", "--require-hashes", "--no-deps", "--only-binary=:all:"]
        command = [*pip, "download", *options, f"--dest={scratch}", f"--requirement={lock}"]
        if subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
            raise SystemExit(f"tools/bazel: pip could not download the packages of {lock}.")
        for wheel in Path(scratch).glob("*.whl"):
            _unpack(wheel, folder / _normalize(wheel.name.partition("-")[0]))

    # Sandboxes and containers see these folders read-only, and would compile them at every start.
    # A file that does not compile is a template or test data, and is never imported.
    subprocess.run([cache.PYTHON, "-Wignore", "-m", "compileall", "-qq", "-j0", folder])


def _python_with_pip(scratch: Path) -> str:
    for python in (sys.executable, str(cache.PYTHON)):
        if _succeeds(python, "-m", "pip", "--version"):
            return python
    if _succeeds(str(cache.PYTHON), "-m", "venv", str(scratch / "venv")):
        return str(scratch / "venv/bin/python")
    raise SystemExit(
        f"tools/bazel: {cache.PYTHON} has neither pip nor ensurepip. Install pip: "
        "`sudo apt install python3-pip` on Debian and Ubuntu, `sudo dnf install python3-pip` on "
        "Fedora. Without root, put another Python first on PATH, such as one from uv or pyenv."
    )


def _succeeds(*command: str) -> bool:
    return subprocess.run(command, capture_output=True).returncode == 0


def _unpack(wheel: Path, folder: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            path = archive.extract(member, folder)
            if member.external_attr >> 16 & 0o100:
                os.chmod(path, 0o755)
    for library in folder.glob("*.data/p*lib"):  # purelib and platlib
        shutil.copytree(library, folder, dirs_exist_ok=True)


def _requirements(folder: Path) -> set[str]:
    """Markers need no evaluation: the caller keeps only the packages that pip chose."""
    distribution = importlib.metadata.Distribution.at(next(folder.glob("*.dist-info")))
    return {
        _normalize(re.split(r"[^\w.-]", requirement)[0])
        for requirement in distribution.requires or ()
        if not re.search(r"\bextra\s*==", requirement)
    }


def _normalize(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


if __name__ == "__main__":
    json.dump(import_paths(install(Path(sys.argv[1]))), sys.stdout)
