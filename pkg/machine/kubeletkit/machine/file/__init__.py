"""The machine file, and the machines that come with the package."""

import os
import re
from pathlib import Path

from kubeletkit.core import UsageError
from kubeletkit.internal.documents import Fields, parse_documents
from kubeletkit.internal.documents.load import MAX_BYTES
from kubeletkit.machine.file._hardware import read_machine
from kubeletkit.machine.hardware import Machine, simulate

_HERE = Path(__file__).parent


def load(spec: str) -> Machine:
    """The machine of a shape such as `2x4x2`, of a shipped name, or in a file.

    Raises `UsageError`, which names the key of a wrong value.
    """
    return simulate(spec) if is_shape(spec) else parse(content(spec), spec)


def is_shape(spec: str) -> bool:
    return bool(re.fullmatch(r"[0-9]+x[0-9]+x[0-9]+", spec.lower()))


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_HERE.glob("*.yaml"))}


def content(spec: str) -> bytes:
    """A shipped machine's file, or the one at this path. It is read once, so it may be a pipe."""
    try:
        with open(shipped().get(spec) or os.path.expanduser(spec), "rb") as file:
            return file.read(MAX_BYTES + 1)
    except (FileNotFoundError, ValueError):
        raise UsageError(
            f"{spec[:200]!r} is not a machine; write SOCKETSxCORESxTHREADS, such as 2x4x2, "
            f"the path of a machine file, or one of {', '.join(shipped())}"
        ) from None
    except OSError as error:
        raise UsageError(f"cannot read {spec[:200]}: {error.strerror}") from None


def parse(data: bytes, source: str) -> Machine:
    documents = parse_documents(data, source)
    if len(documents) != 1:
        raise UsageError(f"{source}: expected one machine, found {len(documents)} YAML documents")
    return read_machine(Fields(documents[0], source))
