"""The `//e2e:parity` program."""

import argparse
import secrets
from pathlib import Path

from kubeletkit.core import UsageError
from kubeletkit.e2e.runner.command import run_under_absl
from kubeletkit.internal.tasks.program import run_until_terminated
from tools.qa.parity.differences import INTENDED
from tools.qa.parity.rounds import Run
from tools.qa.parity.subject import Subject
from tools.qa.parity.subjects import claims, devices, placement, pod_resources, probes, resizes

_SUBJECTS: dict[str, type[Subject]] = {
    "claims": claims.Claims,
    "devices": devices.Devices,
    "placement": placement.Placement,
    "pod_resources": pod_resources.PodResources,
    "probes": probes.Probes,
    "resizes": resizes.Resizes,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("subjects", nargs="*", metavar="SUBJECT", help="files of subjects to run (default: all)")
    add("--seed", type=int, help="repeat an earlier run (default: a new one)")
    add("--operations", type=int, default=500, help="at least this many (default: %(default)s)")
    add("--kubernetes-bin", type=Path, metavar="DIR", help="another release's binaries")
    add("--trace", action="store_true", help="print each operation, and logs on a difference")


def run(args: argparse.Namespace) -> int:
    if unknown := [name for name in args.subjects if name not in _SUBJECTS]:
        known = ", ".join(_SUBJECTS)
        raise UsageError(f"there is no subject {unknown[0]!r}; the subjects are {known}")
    if args.operations < 1:
        raise UsageError(f"--operations must be at least 1, not {args.operations}")
    kinds = [_SUBJECTS[name] for name in args.subjects or _SUBJECTS]
    seed = secrets.randbelow(1_000_000) if args.seed is None else args.seed
    parity = Run(seed, verbose=args.trace)
    print(f"seed {seed}", flush=True)
    try:
        run_until_terminated(parity.go(kinds, args.operations, args.kubernetes_bin))
    finally:
        if parity.operations:
            _report(parity, seed)
    return 1 if parity.differences else 0


def _report(parity: Run, seed: int) -> None:
    for tag in sorted({tag for tag, _ in parity.tally}, key=str.lower):
        cells = (f"{count} {what}" for (key, what), count in parity.tally.items() if key == tag)
        print(f"  {tag}: {', '.join(cells)}")
    print("Intended differences:")
    for row in INTENDED:
        print(f"  {row.since or 'upstream bug'}: {row.what}")
    counts = ", ".join(f"{count} {name}" for name, count in sorted(parity.operations.items()))
    print(
        f"{parity.operations.total()} operations ({counts}) in {parity.seconds:.0f} s "
        f"with seed {seed}: {parity.differences} unexplained differences"
    )


def main() -> None:
    run_under_absl("parity", add_arguments, run)
