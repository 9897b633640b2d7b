"""Runs the benchmarks, and prints medians, quartiles and ratios."""

import argparse
import json
import logging
import os
import platform
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from kubeletkit.core import UsageError
from kubeletkit.e2e.runner.command import run_under_absl
from kubeletkit.internal.tasks.program import run_until_terminated
from tools.qa.benchmarks import (
    admission,
    comeback,
    drivers,
    first_release,
    idle_drivers,
    library,
    nodes,
    operators,
    resize_many,
    scale,
    startup,
)
from tools.qa.benchmarks.figure import Figure, table

_GROUPS = {
    "pods": nodes.pods,
    "pod_network": nodes.pod_network,
    "burst": nodes.burst,
    "first_release": first_release.first_release,
    "capacity": nodes.capacity,
    "comeback": comeback.comeback,
    "resize_suite": nodes.resize_suite,
    "cluster_up": startup.cluster_up,
    "three_nodes": startup.three_nodes,
    "library": library.library,
    "drivers": drivers.drivers,
    "commands": startup.commands,
    "scale": scale.scale,
    "admission": admission.admission,
    "resize_many": resize_many.resize_many,
    "idle_drivers": idle_drivers.idle_drivers,
    "operators": operators.operators,
}


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(_GROUPS)} (default: all)")
    add("--samples", type=int, default=15, help="for the quick figures (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write every sample there")


def _run(args: argparse.Namespace) -> int:
    if unknown := [name for name in args.groups if name not in _GROUPS]:
        raise UsageError(f"there is no group {unknown[0]!r}; the groups are {', '.join(_GROUPS)}")
    if args.samples < 1:
        raise UsageError(f"--samples must be at least 1, not {args.samples}")
    # Under `bazel run`, a relative path means the caller's folder.
    report = args.json and Path(os.environ.get("BUILD_WORKING_DIRECTORY", ""), args.json)
    if report and not report.parent.is_dir():
        raise UsageError(f"--json: there is no folder {report.parent}")
    # An installed package has its bytecode, so a checkout is measured with it too.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    logging.getLogger("kubeletkit").setLevel(logging.ERROR)
    figures = run_until_terminated(_measure(args.groups or list(_GROUPS), args.samples))
    setting = {
        "machine": f"{os.cpu_count()} CPUs, {platform.machine()}",
        "python": platform.python_version(),
        "pods": "hostNetwork, except in pod_network and the resize cases",
        "kubelet": nodes.KUBELET_SETTINGS,
        "resize cases at once": nodes.PARALLEL,
    }
    print(*(f"{key}: {value}" for key, value in setting.items()), "", table(figures), sep="\n")
    if report:
        results = [asdict(figure) | {"result": figure.result} for figure in figures]
        report.write_text(json.dumps({"setting": setting, "figures": results}, indent=2))
    return 0


async def _measure(groups: Sequence[str], samples: int) -> list[Figure]:
    figures = []
    for name in groups:
        print(f"measuring {name}", file=sys.stderr)
        figures += [figure async for figure in _GROUPS[name](samples)]
    return figures


def main() -> None:
    run_under_absl("bench", _add_arguments, _run)
