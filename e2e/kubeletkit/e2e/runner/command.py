"""The flags of `kubeletkit e2e`. Light to import, so that `--help` is quick."""

import argparse
import math
import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path

from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.e2e.runner import catalog
from kubeletkit.e2e.settings import Foreign, Running, Settings, Temporary
from kubeletkit.internal.releases import resolve_version
from kubeletkit.internal.text import duration_flag

# Each field has a flag of its name.
_TEMPORARY_ONLY = ("node", "machine", "kubernetes", "kubernetes_bin")
_FOREIGN_ONLY = tuple(field.name for field in fields(Foreign) if field.name != "kubeconfig")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(catalog.suites())} (default: all)")
    add("--only", metavar="IDS", help="run just these cases, as in DP-1,RS-G05 or 'RS-E*'")
    add(
        "--hold",
        type=duration_flag,
        metavar="T",
        help="how long a state must last to count as held (default: three node status periods)",
    )
    add(
        "--parallel",
        type=int,
        default=Settings.parallel,
        metavar="N",
        help="independent cases to run at once (default: %(default)s)",
    )
    add(
        "--patience",
        type=float,
        default=Settings.patience,
        metavar="FACTOR",
        help="on a slow machine, wait this many times longer before giving up",
    )
    add("--junit", type=Path, metavar="FILE", help="also write the results as JUnit XML")

    add = parser.add_argument_group("on a local cluster").add_argument
    add("--node", choices=("builtin", "kubelet"), help="what runs the pods (default: builtin)")
    add("--machine", help="hardware to simulate, as for `cluster up`")
    add("--kubernetes", metavar="VERSION", help="such as 1.37 or 1.37.3 (default: 1.34.3)")
    add("--kubernetes-bin", type=Path, metavar="DIR", help="run the programs in this folder")
    add("--dir", type=Path, metavar="D", help="use this running cluster, and start none")

    add = parser.add_argument_group("on a node of your own").add_argument
    add("--kubeconfig", type=Path, metavar="F", help="its cluster; never taken from $KUBECONFIG")
    add("--context", help="the context in that file")
    add("--node-name", metavar="N")
    add("--image", metavar="I", help="an image with sh and kubeletkit: see deploy/Containerfile")
    add("--kubelet-root", type=Path, metavar="R", help="where the kubelet's sockets are, from here")
    add("--disruptive", action="store_true", help="allow cases that fill or restart the node")
    add("--restart-command", metavar="CMD", help="as in 'systemctl restart kubelet'; no shell")
    add("--kubelet-config", type=Path, metavar="FILE", help="the file to edit, then restore")


def run(args: argparse.Namespace) -> int:
    chosen = settings(args)
    files = catalog.locate(args.suites)
    only = [word.strip() for word in (args.only or "").split(",") if word.strip()]
    if args.only is not None and not only:
        raise UsageError("--only needs at least one id, such as DP-1")
    junit = args.junit or os.environ.get("XML_OUTPUT_FILE")  # set by `bazel test`

    from kubeletkit.e2e.runner.launch import launch

    return launch(files, chosen, only, _writable(Path(junit)) if junit else None)


def settings(args: argparse.Namespace) -> Settings:
    if args.hold is not None and not 0 < args.hold < math.inf:
        raise UsageError(f"--hold must be a positive number of seconds, not {args.hold:g}")
    if args.parallel < 1:
        raise UsageError(f"--parallel must be at least 1, not {args.parallel}")
    if not 0 < args.patience < math.inf:
        raise UsageError(f"--patience must be a positive factor, not {args.patience:g}")
    return Settings(_where(args), args.hold, args.parallel, args.patience)


def _where(args: argparse.Namespace) -> Temporary | Running | Foreign:
    if args.kubeconfig:
        _refuse(args, (*_TEMPORARY_ONLY, "dir"), "cannot go with --kubeconfig")
        return _foreign(args)
    _refuse(args, _FOREIGN_ONLY, "needs --kubeconfig")
    if args.dir:
        _refuse(args, _TEMPORARY_ONLY, "cannot go with --dir: that cluster is running")
        return Running(args.dir)
    where = Temporary(args.node or "builtin", args.kubernetes_bin, machine=args.machine)
    if args.kubernetes is None:
        return where
    _refuse(args, ("kubernetes_bin",), "cannot go with --kubernetes")
    return replace(where, kubernetes=resolve_version(args.kubernetes))


def _foreign(args: argparse.Namespace) -> Foreign:
    if not (args.node_name and args.image):
        raise UsageError("--kubeconfig needs --node-name and --image")
    if not args.disruptive:
        _refuse(args, ("restart_command", "kubelet_config"), "needs --disruptive")
    if args.kubelet_config and not args.kubelet_root:
        raise UsageError(
            "--kubelet-config needs --kubelet-root: reconfiguring deletes the CPU checkpoint "
            "there, and the default may be another kubelet's"
        )
    if args.kubelet_config and not args.kubelet_config.is_file():
        raise UsageError(f"--kubelet-config: there is no file {args.kubelet_config}")
    try:
        restart_command = shlex.split(args.restart_command or "")
    except ValueError as error:
        raise UsageError(f"--restart-command cannot be split into words: {error}") from None
    given = {flag: getattr(args, flag) for flag in _FOREIGN_ONLY}
    given["restart_command"] = restart_command
    return Foreign(args.kubeconfig, **given)


def _refuse(args: argparse.Namespace, flags: tuple[str, ...], why: str) -> None:
    for flag in flags:
        if getattr(args, flag):
            raise UsageError(f"--{flag.replace('_', '-')} {why}")


def _writable(path: Path) -> Path:
    """Find out now, and not after an hour of cases."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("a").close()
    except OSError as error:
        raise UsageError(f"--junit: cannot write {path}: {error.strerror}") from None
    return path.absolute()


def main() -> None:
    run_under_absl("kubeletkit e2e", add_arguments, run)


def run_under_absl(
    program: str,
    declare: Callable[[argparse.ArgumentParser], None],
    act: Callable[[argparse.Namespace], int],
) -> None:
    """Run a command as a program of its own, and exit."""
    from absl import app, flags, logging
    from absl.flags import argparse_flags

    def parse(argv: list[str]) -> argparse.Namespace:
        parser = argparse_flags.ArgumentParser(prog=program)  # type: ignore[no-untyped-call]
        declare(parser)
        return parser.parse_args(argv[1:])

    def start(args: argparse.Namespace) -> int:
        # Plugins in this process log the faults that we cause on purpose. `-v 0` shows them.
        if not flags.FLAGS["verbosity"].present:
            logging.set_verbosity(logging.FATAL)
        try:
            return act(args)
        except KubeletKitError as error:
            print(f"{program}: {error}", file=sys.stderr)
            return 2 if isinstance(error, UsageError) else 1
        except KeyboardInterrupt:
            return 130

    app.run(start, flags_parser=parse)
