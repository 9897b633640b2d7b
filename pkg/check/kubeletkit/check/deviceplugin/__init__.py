"""The checks of `kubeletkit check device-plugin`."""

from kubeletkit.check.deviceplugin import _allocation, _lifecycle, _lists, _registration
from kubeletkit.check.deviceplugin._bench import open_bench

CHECKS = (*_registration.CHECKS, *_lists.CHECKS, *_allocation.CHECKS, *_lifecycle.CHECKS)
"""The gentle ones come first, and share one instance of the program."""

__all__ = ["CHECKS", "open_bench"]
