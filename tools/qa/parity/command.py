"""`//e2e:parity`, or `python -m tools.qa.parity`."""

import argparse
import secrets
import sys
import time
from pathlib import Path

from kubeletkit.core import UsageError
from kubeletkit.e2e.runner.command import run_under_absl
from kubeletkit.e2e.settings import Temporary
from kubeletkit.internal.tasks.program import run_until_terminated
from kubeletkit.internal.text import printable
from tools.qa.parity.differences import INTENDED
from tools.qa.parity.rounds import Run, known_subjects

_PROGRESS_EVERY = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("subjects", nargs="*", metavar="SUBJECT", help="files of subjects to run (default: all)")
    add("--seed", type=int, help="repeat an earlier run (default: a new one)")
    add("--operations", type=int, default=500, help="at least this many (default: %(default)s)")
    add("--kubernetes-bin", type=Path, metavar="DIR", help="another release's binaries")
    add("--trace", action="store_true", help="print each operation, and logs on a difference")


def run(args: argparse.Namespace) -> int:
    known = known_subjects()
    if unknown := [name for name in args.subjects if name not in known]:
        raise UsageError(f"there is no subject {unknown[0]!r}; the subjects are {', '.join(known)}")
    if args.operations < 1:
        raise UsageError(f"--operations must be at least 1, not {args.operations}")
    kinds = [kind for name in args.subjects or known for kind in known[name]]
    seed = secrets.randbelow(1_000_000) if args.seed is None else args.seed
    places = [Temporary("builtin", args.kubernetes_bin), Temporary("kubelet", args.kubernetes_bin)]
    parity = Run(
        seed, lambda text: print(printable(text, keep="\n\t"), flush=True), verbose=args.trace
    )
    started, reported = time.monotonic(), 0

    def progress(done: int) -> None:
        nonlocal reported
        if done - reported >= _PROGRESS_EVERY:
            reported = done
            print(f"{done} operations in {time.monotonic() - started:.0f} s", file=sys.stderr)

    print(f"seed {seed}", flush=True)
    run_until_terminated(parity.go(places, kinds, args.operations, progress))
    print("Intended differences:")
    for row in INTENDED:
        print(f"  {row.since or 'upstream bug'}: {row.what}")
    counts = ", ".join(f"{count} {name}" for name, count in sorted(parity.operations.items()))
    print(
        f"{parity.operations.total()} operations ({counts}) in {time.monotonic() - started:.0f} s "
        f"with seed {seed}: {parity.differences} unexplained differences"
    )
    return 1 if parity.differences else 0


def main() -> None:
    run_under_absl("parity", add_arguments, run)
