"""The checks of `kubeletkit check dra-driver`."""

from kubeletkit.check.dra import _claims, _health, _lifecycle, _registration, _slices
from kubeletkit.check.dra._fixture import fixture_on, open_fixture
from kubeletkit.check.dra._inputs import Inputs
from kubeletkit.check.runner import collect

CHECKS = collect(_registration, _slices, _claims, _health, _lifecycle)
"""Those that restart nothing come first, and share one instance of the program."""

__all__ = ["CHECKS", "Inputs", "fixture_on", "open_fixture"]
