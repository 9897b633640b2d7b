"""Gathers the packages of this repository, and their generated stubs, into one wheel."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


# How many type arguments the base takes depends on the version of hatchling.
class GatherPackages(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        generate = runpy.run_path(str(root / "tools/generate_stubs.py"))["generate"]
        namespaces = [*sorted(root.glob("pkg/*/kubeletkit")), root / "e2e/kubeletkit"]
        self._scratch = tempfile.TemporaryDirectory()
        scratch = Path(self._scratch.name)

        if version == "editable":
            generate(root / "proto", root / "proto")
            roots = [root / "proto", *(namespace.parent for namespace in namespaces)]
            paths = scratch / "kubeletkit.pth"
            paths.write_text("".join(f"{path}\n" for path in roots))
            build_data["force_include_editable"] = {str(paths): paths.name}
            return

        generate(root / "proto", scratch)
        for namespace in [scratch / "kubeletkit", *namespaces]:
            for marker in namespace.glob("*/__init__.py"):
                package = marker.parent
                build_data["force_include"][str(package)] = f"kubeletkit/{package.name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
