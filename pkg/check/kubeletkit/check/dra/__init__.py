"""The checks of `kubeletkit check dra-driver`."""

from kubeletkit.check.dra import _claims, _health, _lifecycle, _registration, _slices
from kubeletkit.check.dra._bench import open_bench
from kubeletkit.check.dra._inputs import Inputs

CHECKS = (
    *_registration.CHECKS,
    *_slices.CHECKS,
    *_claims.CHECKS,
    *_health.CHECKS,
    *_lifecycle.CHECKS,
)
"""The gentle ones come first, and share one instance of the program."""

__all__ = ["CHECKS", "Inputs", "open_bench"]
