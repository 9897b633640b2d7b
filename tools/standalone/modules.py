"""Local replacements for the modules that Bazel would fetch from its registry.

Bazel's own `@bazel_tools` depends on all of these, but a Python build loads almost nothing
from them.
"""

import zipfile
from pathlib import Path

import cache

_EMPTY = (
    "apple_support",
    "buildozer",
    "protobuf",
    "rules_cc",
    "rules_java",
    "rules_license",
    "zlib",
)

_FILES = {
    **{f"{name}/MODULE.bazel": f'module(name = "{name}")\n' for name in _EMPTY},
    "platforms/MODULE.bazel": """\
module(name = "platforms")
use_repo(use_extension("//host:extension.bzl", "host_platform"), "host_platform")
""",
    "rules_shell/MODULE.bazel": 'module(name = "rules_shell")\n',
    "rules_shell/shell/BUILD.bazel": "",
    "rules_shell/shell/sh_binary.bzl": """\
def sh_binary(name, srcs = [], **_kwargs):
    native.filegroup(name = name, srcs = srcs)
""",
    # Not a module: every test names it, so queries load it.
    "coverage/REPO.bazel": "",
    "coverage/BUILD.bazel": """\
package(default_visibility = ["//visibility:public"])
filegroup(name = "coverage_report_generator")
filegroup(name = "lcov_merger")
""",
    # The build must not depend on the network without anyone noticing.
    "downloader.cfg": "block *\n",
}

_COVERAGE = "bazel_tools+remote_coverage_tools_extension+remote_coverage_tools"


def options(bazel: Path) -> list[str]:
    """Returns the options with which `bazel` builds Python without downloading anything."""
    folder = cache.entry("modules", (bazel, _FILES), lambda new: _fill(new, bazel))
    modules = {name: folder / name for name in (*_EMPTY, "platforms", "rules_shell")}
    modules["rules_python"] = Path(__file__).resolve().with_name("rules_python")
    return [
        *(f"--override_module={name}={path}" for name, path in modules.items()),
        f"--override_repository={_COVERAGE}={folder / 'coverage'}",
        f"--downloader_config={folder / 'downloader.cfg'}",
        f"--registry={(folder / 'registry').as_uri()}",
        "--lockfile_mode=off",
    ]


def _fill(folder: Path, bazel: Path) -> None:
    (folder / "registry").mkdir()
    # The Bazel program is also a zip archive, which holds a copy of `platforms`.
    with zipfile.ZipFile(bazel) as archive:
        archive.extractall(folder, [n for n in archive.namelist() if n.startswith("platforms/")])
    for name, text in _FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
