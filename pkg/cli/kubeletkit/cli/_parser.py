"""The argument parser of one command."""

import argparse
import re
from collections.abc import Iterable
from typing import Any, NoReturn


class CommandParser(argparse.ArgumentParser):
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
