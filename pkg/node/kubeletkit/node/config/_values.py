"""The small languages inside a KubeletConfiguration. Each parser raises ValueError to refuse."""

import re
from fractions import Fraction

from kubeletkit.core import Quantity
from kubeletkit.internal.convert import InvalidValue
from kubeletkit.internal.documents import Fields


def amount(text: str) -> Quantity:
    quantity = Quantity(text)
    if quantity < Quantity(0):
        raise ValueError(f"cannot be negative, got {text}")
    return quantity


def threshold(text: str) -> Quantity | Fraction:
    """An eviction threshold: an amount, or a share of the capacity."""
    if not text.endswith("%"):
        return amount(text)
    if not re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,9})?%", text) or Fraction(text[:-1]) > 100:
        raise ValueError(f"expected a percentage from 0% to 100%, got {text[:70]!r}")
    # Like 0%, 100% turns the threshold off.
    return Fraction(text[:-1]) % 100 / 100


class Unimplemented(InvalidValue):
    """A value that is right for a kubelet, and that this node cannot honour."""


def not_implemented(fields: Fields, key: str, what: str) -> Unimplemented:
    problem = f"the built-in node does not implement {what}; remove it, or use --node kubelet"
    place = fields.error(key, problem)
    return Unimplemented(problem, *place.path, source=place.source)
