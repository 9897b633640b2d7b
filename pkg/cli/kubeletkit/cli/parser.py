"""The command line's parser.

Each command is a module with `add_arguments(parser)` and `run(args) -> int`. Only the chosen
one is imported, which keeps `--help` and the small commands quick.
"""

import argparse
import importlib
import re
from collections.abc import Iterable
from typing import Any, NoReturn

from kubeletkit.internal import VERSION

_COMMANDS = {
    "cluster": "start and stop a local cluster",
    "e2e": "run the acceptance suites on a node",
    "plugin": "offer host device files to pods, with no code",
    "resources": "show who holds which device, CPU or claim",
    "resize": "resize a running pod and follow the outcome",
    "explain": "say why a pod or claim is not running",
    "check": "test a device plugin or DRA driver, in any language",
}


def make_parser(chosen: str | None) -> argparse.ArgumentParser:
    # Not absl's parser, which the Bazel programs use: loading it would be a third of `--help`.
    parser = argparse.ArgumentParser(
        prog="kubeletkit",
        description="Write, test and check what plugs into a Kubernetes node.",
    )
    parser.add_argument("--version", action="version", version=f"kubeletkit {VERSION}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True, parser_class=_CommandParser)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == chosen:
            module = importlib.import_module(f"kubeletkit.cli._{name}")
            module.add_arguments(command)
            command.set_defaults(run_command=module.run)
    return parser


class _CommandParser(argparse.ArgumentParser):
    """Lets a command report a wrong call in its own output format, as well as in argparse's.

    For that, the command sets the default `on_wrong_call`, a function of the arguments as they
    were given and the message.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._given: list[str] = []
        # Otherwise `--cpu -100m` is taken for two options, and the command cannot explain it.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        self._given = list(args or ())
        parsed, rest = super().parse_known_args(self._given, namespace)
        if rest and self.get_default("on_wrong_call"):  # Left alone, the parent would refuse them.
            self.error(f"unrecognized arguments: {' '.join(rest)}")
        return parsed, rest

    def error(self, message: str) -> NoReturn:
        if report := self.get_default("on_wrong_call"):
            report(self._given, message)
        super().error(message)
