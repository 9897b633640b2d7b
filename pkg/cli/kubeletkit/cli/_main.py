"""Picks the command, and turns its errors into a sentence and an exit status.

Each command is a module with `add_arguments(parser)` and `run(args) -> int`. Only the chosen
one is imported, which keeps `--help` and the small commands quick.
"""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from kubeletkit.cli._parser import CommandParser
from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.internal import VERSION
from kubeletkit.internal.text import printable

_COMMANDS = {
    "cluster": "start and stop a local cluster",
    "e2e": "run the acceptance suites on a node",
    "plugin": "offer host device files to pods, with no code",
    "resources": "show who holds which device, CPU or claim",
    "resize": "resize a running pod and follow the outcome",
    "check": "test a device plugin or DRA driver, in any language",
}


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Run the command line and exit: 0 for success, 1 for a failure, 2 for a wrong call."""
    sys.exit(_run(sys.argv[1:] if argv is None else argv))


def _run(argv: Sequence[str]) -> int:
    # `bazel run` starts us in the runfiles tree, but the user's relative paths are theirs.
    if directory := os.environ.get("BUILD_WORKING_DIRECTORY"):
        os.chdir(directory)
    # gRPC's core otherwise prints a line whenever a peer restarts.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    try:
        args = _parser(argv[0] if argv else None).parse_args(argv)
        status: int = args.run_command(args)
        sys.stdout.flush()
    except KubeletKitError as error:
        print("kubeletkit:", printable(error, keep="\n"), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        print(f"kubeletkit: {printable(error)}", file=sys.stderr)
        return 1
    return status


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    # Not absl's parser, which the Bazel programs use: loading it would be a third of `--help`.
    parser = argparse.ArgumentParser(
        prog="kubeletkit",
        description="Write, test and check what plugs into a Kubernetes node.",
    )
    parser.add_argument("--version", action="version", version=f"kubeletkit {VERSION}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True, parser_class=CommandParser)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == chosen:
            module = importlib.import_module(f"kubeletkit.cli._{name}")
            module.add_arguments(command)
            command.set_defaults(run_command=module.run)
    return parser
