"""`kubeletkit e2e`. The Bazel targets take the same flags, so they live beside the suites."""

from kubeletkit.e2e.runner.command import add_arguments, run

__all__ = ["add_arguments", "run"]
