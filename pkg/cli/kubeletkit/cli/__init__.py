"""The `kubeletkit` command."""

from kubeletkit.cli._main import main

__all__ = ["main"]
