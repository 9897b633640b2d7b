"""CDI files on disk: writing one, and looking names up in folders of them."""

import functools
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.cdi import CdiError, ContainerEdits
from kubeletkit.internal.cdi.names import check_kind
from kubeletkit.internal.cdi.spec import Spec
from kubeletkit.internal.documents import load_document
from kubeletkit.internal.store import write_atomic

_IDENTIFIER = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_FAULTS_SHOWN = 3
_FAULT_LENGTH = 500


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
    # With `indent`, json would use its encoder in Python, in the way of every pod's start.
    write_atomic(path, json.dumps(spec.to_json(), ensure_ascii=False).encode())
    return path


def load_spec(path: Path) -> Spec:
    """Read a JSON or YAML file, within the limits of `load_document`, or raise `CdiError`."""
    try:
        return Spec.from_json(load_document(path))
    except CdiError as error:
        raise CdiError(f"{path}: {error}") from None
    except KubeletKitError as error:
        raise CdiError(str(error)) from error.__cause__
    except Exception as error:
        # The file is another vendor's, and a YAML parser can raise nearly anything.
        raise CdiError(f"{path}: {type(error).__name__}: {error}") from error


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
        # The text travels in gRPC headers and events, which take only so much, and only UTF-8.
        shown = "; ".join(fault[:_FAULT_LENGTH] for fault in faults[:_FAULTS_SHOWN])
        hint = f" ({shown.encode(errors='replace').decode()})" if faults else ""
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
        if not entry.name.endswith((".json", ".yaml")):
            continue
        try:
            # Opening a FIFO or a device could block for ever.
            if not entry.is_file():
                continue
            stat = entry.stat()
            spec = _cached(entry.path, (stat.st_ino, stat.st_ctime_ns, stat.st_size))
        except FileNotFoundError:
            continue  # A driver may remove its file at any moment.
        except OSError as error:
            spec = f"cannot read {entry.path}: {error.strerror}"
        if isinstance(spec, Spec):
            yield Path(entry.path), spec
        else:
            faults.append(spec)


@functools.lru_cache(maxsize=1024)
def _cached(path: str, _revision: tuple[int, int, int]) -> Spec | str:
    """The file's content or its fault, so that a container's start parses only what changed."""
    try:
        return load_spec(Path(path))
    except CdiError as error:
        if isinstance(error.__cause__, OSError):
            raise error.__cause__ from None  # It may pass, so it is not remembered.
        return str(error)
