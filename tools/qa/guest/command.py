"""The `//e2e:cgroup_v2` program."""

import argparse
import asyncio
import math
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kubeletkit.cluster import ClusterOptions
from kubeletkit.cluster.programs import cache_directory, find_programs
from kubeletkit.core import UsageError
from kubeletkit.e2e.runner import catalog
from kubeletkit.e2e.runner.command import run_under_absl
from kubeletkit.internal.tasks.program import exit_on_stop_signal
from kubeletkit.internal.text import printable
from tools.qa.guest import machine
from tools.qa.guest.image import SCRATCH, Image, fetch_parts
from tools.qa.guest.verdict import shortfalls

_SUITES = ("device_plugin_multiple", "pod_resize")
_CASES = "DP-1,RS-G03,RS-G19,RS-M2,RS-B18,RS-U1"
_OWN_SCENARIOS = Path(__file__).with_name("scenarios.py")
_ROOT_SCENARIOS = Path(__file__).with_name("hugepages.py")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"suites or files (default: {_CASES})")
    add("--only", metavar="IDS", help="run just these cases, as in DP-1,RS-G05 or 'RS-E*'")
    add("--node", choices=("builtin", "kubelet"), default="builtin", help="what runs the pods")
    add("--as", dest="who", choices=("root", "user"), help="who starts it (default: each in turn)")
    add(
        "--patience",
        type=float,
        default=5.0,
        metavar="FACTOR",
        help="wait this many times as long before giving up (default: %(default)g)",
    )
    add("--no-kvm", action="store_true", help="emulate, and do not try KVM first")


def run(args: argparse.Namespace) -> int:
    if not 1 <= args.patience < math.inf:
        raise UsageError(f"--patience must be a number from 1 up, not {args.patience:g}")
    if args.node == "kubelet" and args.who == "user":
        raise UsageError("--node kubelet cannot go with --as user: the real kubelet needs root")
    callers = [args.who] if args.who else ["root"] + ["user"] * (args.node == "builtin")
    only = args.only if args.suites or args.only is not None else _CASES
    flags = [
        *(str(file.absolute()) for file in catalog.locate(args.suites or _SUITES)),
        str(_OWN_SCENARIOS.absolute()),
        *([] if only is None else [f"--only={only},V2-*"]),
        f"--node={args.node}",
        f"--patience={args.patience}",
    ]
    qemu = machine.find_qemu()
    plan = machine.attempts(kvm=not args.no_kvm, patience=args.patience)
    asyncio.run(find_programs(ClusterOptions(node=args.node)))  # The guest cannot download.
    with tempfile.TemporaryDirectory(prefix="kubeletkit-guest-") as folder:
        image = Image.build(fetch_parts(cache_directory()), Path(folder))

        async def run_all() -> dict[str, list[str]]:
            async with machine.boot(qemu, image, Path(folder, "console"), plan) as guest:
                return {caller: await _run_as(caller, guest, flags) for caller in callers}

        verdicts = asyncio.run(run_all())
    print()
    for caller, faults in verdicts.items():
        print(printable(f"cgroup v2, as {caller}: {'; '.join(faults) or 'passed'}"))
    return int(any(verdicts.values()))


async def _run_as(caller: str, guest: machine.Guest, flags: Sequence[str]) -> list[str]:
    """Runs the cases with this Python environment, and returns their shortfalls."""
    print(f"\n=== As {caller}, in a guest run by {guest.accelerator}", flush=True)
    junit = f"{SCRATCH}/{caller}.xml"
    uid = 0 if caller == "root" else os.getuid() or 1000
    # containerd, as it is configured by default, sets no container's limit on huge pages.
    if caller == "root" and "--node=builtin" in flags:
        flags = [str(_ROOT_SCENARIOS.absolute()), *flags]
    environment = {
        "PATH": os.environ.get("PATH", os.defpath),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONUNBUFFERED": "1",
        "KUBELETKIT_CACHE": cache_directory(),
    }
    command = [
        *("/usr/bin/env", *(f"{name}={value}" for name, value in environment.items())),
        *(sys.executable, "-m", "tools.qa.guest.inside", str(uid)),
        *(sys.executable, "-m", "kubeletkit.e2e", *flags, f"--junit={junit}"),
    ]
    status = await guest.run(command, lambda line: print(printable(line, keep="\n\t"), flush=True))
    return shortfalls(status, await guest.read(junit))


def main() -> None:
    with exit_on_stop_signal():
        run_under_absl("cgroup_v2", add_arguments, run)
