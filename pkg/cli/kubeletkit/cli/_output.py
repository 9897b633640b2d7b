"""Results on standard output. Names and messages come from others, so they stay plain text."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from kubeletkit.internal.text import printable


def table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], file: TextIO | None = None
) -> None:
    """Print aligned columns as kubectl does: never wrapped or cut, so that grep and awk work."""
    cells = [[header.upper() for header in headers], *([printable(c) for c in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        line = "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(line.rstrip(), file=file)


def document(value: object, output: str) -> None:
    """Print plain data as "json" or "yaml"."""
    if output == "json":
        print(json.dumps(value, indent=2))
    else:
        import yaml

        yaml.safe_dump(value, sys.stdout, sort_keys=False)
