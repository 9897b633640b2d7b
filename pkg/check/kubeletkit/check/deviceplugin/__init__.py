"""The checks of `kubeletkit check device-plugin`."""

from kubeletkit.check.deviceplugin import _allocation, _lifecycle, _lists, _registration
from kubeletkit.check.deviceplugin._fixture import open_fixture
from kubeletkit.check.runner import collect

CHECKS = collect(_registration, _lists, _allocation, _lifecycle)
"""Those that restart nothing come first, and share one instance of the program."""

__all__ = ["CHECKS", "open_fixture"]
