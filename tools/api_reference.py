"""Builds the API reference from the docstrings: `python tools/api_reference.py OUTPUT_FOLDER`.

It needs tools/requirements/dev.txt, and reads kubeletkit from this checkout.
"""

import argparse
import importlib
import re
import runpy
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import jinja2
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
        modules = [f"kubeletkit.{name}" for name in sorted(public)]
        _link_to_exports(modules)
        pdoc.pdoc(*modules, output_directory=output)


def _link_to_exports(modules: list[str]) -> None:
    """Has pdoc name a class by where it is exported, not by where it is defined."""
    exports = {
        f"{thing.__module__}.{thing.__name__}": f"{module.__name__}.{name}"
        for module in map(importlib.import_module, modules)
        for name in module.__all__
        if isinstance(thing := getattr(module, name), type)
    }

    @jinja2.pass_context
    def linkify(context: Any, code: str, *args: Any, **kwargs: Any) -> str:
        code = code.replace('</span><span class="o">.</span><span class="n">', ".")  # Highlighting.
        code = re.sub(r"kubeletkit[\w.]+", lambda found: exports.get(found[0], found[0]), code)
        return pdoc.render_helpers.linkify(context, code, *args, **kwargs)

    @jinja2.pass_context
    def link(context: Any, base: tuple[str, str], text: str | None = None) -> str:
        if ".".join(base) in exports:
            return linkify(context, ".".join(base))
        if base[0].startswith("kubeletkit.internal"):  # Its readers cannot look that up.
            return base[1]
        return pdoc.render_helpers.link(context, base, text)

    pdoc.render.env.filters.update(linkify=linkify, link=link)


if __name__ == "__main__":
    main()
