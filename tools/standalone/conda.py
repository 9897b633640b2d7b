"""Installs programs from conda-forge, with no conda and no root.

As a program, installs the packages named by its arguments and prints their prefix.
"""

import asyncio
import sys
from pathlib import Path

import cache
import wheels

_LOCK = Path(__file__).resolve().parents[1] / "requirements/bazel.txt"


def install(name: str, specs: list[str]) -> Path:
    """Returns a prefix that holds the packages."""
    return cache.entry(name, specs, lambda prefix: asyncio.run(_fill(prefix, specs)))


async def _fill(prefix: Path, specs: list[str]) -> None:
    sys.path[:0] = wheels.import_paths(wheels.install(_LOCK))["py_rattler"]
    import rattler

    cache.announce(f"installing {' and '.join(specs)} from conda-forge (first run only)")
    try:
        records = await rattler.solve(
            ["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, prefix, show_progress=sys.stderr.isatty())
    except Exception as error:  # rattler's errors have no common base
        raise SystemExit(
            f"tools/bazel: could not install {' and '.join(specs)} from conda-forge: {error}"
        ) from None


if __name__ == "__main__":
    print(install("programs", sys.argv[1:]))
