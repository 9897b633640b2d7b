"""Builds the API reference from the docstrings: `python tools/api_reference.py OUTPUT_FOLDER`.

It needs tools/requirements/dev.txt, and reads kubeletkit from this checkout.
"""

import argparse
import runpy
import sys
import tempfile
import warnings
from pathlib import Path

import pdoc

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the folder to write to")
    output = parser.parse_args().output
    # The packages whose names are held to their promise. The command line has pages of its own.
    public = set(runpy.run_path(str(ROOT / "e2e/tests/released/surface.py"))["PACKAGES"]) - {"cli"}
    warnings.filterwarnings("error", module="pdoc")  # Such as an annotation that it cannot read.
    with tempfile.TemporaryDirectory() as stubs:
        runpy.run_path(str(ROOT / "tools/generate_stubs.py"))["generate"](
            ROOT / "proto", Path(stubs)
        )
        sys.path[:0] = [stubs, *map(str, ROOT.glob("pkg/*"))]
        pdoc.render.configure(docformat="google", show_source=False)
        pdoc.pdoc(*(f"kubeletkit.{name}" for name in sorted(public)), output_directory=output)


if __name__ == "__main__":
    main()
