"""The checks of `kubeletkit check dra-driver`."""

from kubeletkit.check.dra import (
    _claims,
    _fields,
    _health,
    _holds,
    _lifecycle,
    _recovery,
    _registration,
    _slices,
    _status,
)
from kubeletkit.check.dra._fixture import fixture_on, open_fixture
from kubeletkit.check.dra._inputs import Inputs
from kubeletkit.check.runner import collect

CHECKS = collect(
    _registration, _slices, _fields, _claims, _status, _recovery, _health, _holds, _lifecycle
)
"""Those that leave the program running come first, and share one instance of it.

Health comes after `_recovery`, so that its stream is watched during the long waits there.
"""

__all__ = ["CHECKS", "Inputs", "fixture_on", "open_fixture"]
