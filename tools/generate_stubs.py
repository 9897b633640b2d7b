"""Compiles .proto files into the typed package `kubeletkit.proto`.

Bazel and the wheel's build hook both run this, so they ship the same code.
"""

import argparse
import shlex
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

PACKAGE = Path("kubeletkit/proto")

# protoc runs a plugin as a program. The scripts that mypy-protobuf installs are not on the PATH
# of a Bazel action, so we write our own.
_PLUGINS = {"mypy": "main", "mypy_grpc": "grpc"}


def generate(source: Path, output: Path) -> None:
    """Compiles each `source/API/VERSION/*.proto` into `output/kubeletkit/proto/API/VERSION/`."""
    protos = sorted(path.relative_to(source) for path in source.glob("*/*/*.proto"))
    if not protos:
        raise SystemExit(f"{source} has no API/VERSION/*.proto")
    output.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as scratch:
        options = [
            # Mapping the folder onto the package gives the stubs the right imports.
            f"--proto_path={PACKAGE}={source}",
            f"--python_out={output}",
            f"--grpc_python_out={output}",
        ]
        for name, function in _PLUGINS.items():
            plugin = _write_plugin(Path(scratch, name), function)
            options += [f"--plugin=protoc-gen-{name}={plugin}", f"--{name}_out=quiet:{output}"]
        if protoc.main(["protoc", *options, *(str(PACKAGE / proto) for proto in protos)]):
            raise SystemExit("protoc failed")

    for folder in {parent for proto in protos for parent in proto.parents}:
        (output / PACKAGE / folder / "__init__.py").touch()
    (output / PACKAGE / "py.typed").touch()


def _write_plugin(path: Path, function: str) -> Path:
    code = (
        f"import sys; sys.path[:] = {sys.path!r}; "
        f"from mypy_protobuf.main import {function}; {function}()"
    )
    path.write_text(f"#!/bin/sh\nexec {shlex.join([sys.executable, '-c', code])}\n")
    path.chmod(0o700)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder of the APIs")
    parser.add_argument("output", type=Path, help="the import root to write below")
    args = parser.parse_args()
    generate(args.source, args.output)


if __name__ == "__main__":
    main()
