"""Fails if one package imports what another keeps private: `check_imports.py FILE...`.

A leading underscore means "this package only". Bazel's visibility keeps the order of packages.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path


def private_imports(path: Path, source: str) -> Iterator[str]:
    """`path` is relative to the repository. A package's tests count as part of it."""
    own = path.parts[1] if path.parts[0] == "pkg" else path.parts[0]
    mine = {own, "internal"} if own == "core" else {own}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                match name.split("."):
                    case ["kubeletkit", package, *_] if package not in mine and "._" in name:
                        yield f"{path}:{node.lineno}: {name} is private to {package}"


if __name__ == "__main__":
    paths = map(Path, sys.argv[1:])
    found = [line for path in paths for line in private_imports(path, path.read_text())]
    sys.exit("\n".join(found) or None)
