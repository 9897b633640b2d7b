"""Runs the chosen command, and turns its errors into a sentence and an exit status."""

import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from kubeletkit.cli.parser import make_parser
from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.internal.text import printable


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
        args = make_parser(argv[0] if argv else None).parse_args(argv)
        status: int = args.run_command(args)
        sys.stdout.flush()
    except KubeletKitError as error:
        print("kubeletkit:", printable(error, keep="\n"), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except ModuleNotFoundError as error:
        if (module := (error.name or "kubeletkit").partition(".")[0]) == "kubeletkit":
            raise
        print(
            f"kubeletkit: this command needs the Python module {module}, which is not installed. "
            "The production image leaves it out: use the full image, or install kubeletkit with "
            "all its dependencies",
            file=sys.stderr,
        )
        return 1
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
