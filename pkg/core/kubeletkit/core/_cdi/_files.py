"""CDI files on disk: writing one, and looking names up in folders of them."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from kubeletkit.core._cdi._edits import CdiError, ContainerEdits
from kubeletkit.core._cdi._names import check_kind
from kubeletkit.core._cdi._spec import Spec
from kubeletkit.core._documents import load_document
from kubeletkit.core._errors import KubeletKitError
from kubeletkit.core._store import write_atomic

_IDENTIFIER = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_FAULTS_SHOWN = 3


def spec_path(directory: Path, kind: str, identifier: str | None = None) -> Path:
    """Where the file of `kind` belongs, always directly in `directory`.

    `identifier` tells apart several files of one kind, such as one for each claim.
    """
    check_kind(kind)
    stem = kind.replace("/", "-")
    if identifier is not None:
        if not _IDENTIFIER.fullmatch(identifier):
            raise CdiError(f"{identifier!r} cannot be part of a CDI file's name")
        stem += "_" + identifier.replace("/", "_")
    return directory / f"{stem}.json"


def write_spec(directory: Path, spec: Spec, identifier: str | None = None) -> Path:
    """Write `spec` at `spec_path` so that no runtime sees half of it, and return the path."""
    path = spec_path(directory, spec.kind, identifier)
    directory.mkdir(parents=True, exist_ok=True)
    write_atomic(path, json.dumps(spec.to_json(), indent=2, ensure_ascii=False).encode())
    return path


def load_spec(path: Path) -> Spec:
    """Read a JSON or YAML file, within the limits of `load_document`, or raise `CdiError`."""
    try:
        document = load_document(path)
    except KubeletKitError as error:
        raise CdiError(str(error)) from error
    try:
        return Spec.from_json(document)
    except CdiError as error:
        raise CdiError(f"{path}: {error}") from None


def resolve(names: Iterable[str], directories: Iterable[Path]) -> ContainerEdits:
    """Add up the edits of the devices `names`, as a container runtime does.

    A later directory overrides an earlier one. An invalid file, or a name that two files of one
    directory define, affects only its own devices.

    Raises:
        CdiError: "unresolvable CDI devices ...", followed by the faults that may explain it.
    """
    wanted = dict.fromkeys(names)
    if not wanted:
        return ContainerEdits()
    found: dict[str, tuple[Path, Spec]] = {}
    faults: list[str] = []
    for directory in directories:
        seen: dict[str, Path] = {}
        for path, spec in _specs(directory, faults):
            for name in (f"{spec.kind}={device}" for device in spec.devices):
                if name not in wanted:
                    continue
                if seen.setdefault(name, path) == path:
                    found[name] = path, spec
                else:
                    found.pop(name, None)
                    faults.insert(0, f"both {seen[name]} and {path} define {name}")
    if missing := [name for name in wanted if name not in found]:
        hint = f" ({'; '.join(faults[:_FAULTS_SHOWN])})" if faults else ""
        raise CdiError(f"unresolvable CDI devices {', '.join(missing)}{hint}")

    edits: list[ContainerEdits] = []
    used: set[Path] = set()
    for name in wanted:
        path, spec = found[name]
        if path not in used:
            used.add(path)
            edits.append(spec.common)
        edits.append(spec.devices[name.partition("=")[2]])
    return ContainerEdits.merge(edits)


def _specs(directory: Path, faults: list[str]) -> Iterator[tuple[Path, Spec]]:
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except FileNotFoundError:
        return
    except OSError as error:
        faults.append(f"{directory}: {error.strerror}")
        return
    for entry in entries:
        # A driver may remove its file at any moment.
        with contextlib.suppress(FileNotFoundError):
            if entry.name.endswith((".json", ".yaml")) and entry.is_file():
                stat = entry.stat()
                try:
                    yield _cached(entry.path, (stat.st_ino, stat.st_ctime_ns, stat.st_size))
                except CdiError as error:
                    faults.append(str(error))


@functools.lru_cache(maxsize=1024)
def _cached(path: str, _revision: tuple[int, int, int]) -> tuple[Path, Spec]:
    """Keeps a container's start from parsing the files of every other container."""
    return Path(path), load_spec(Path(path))
