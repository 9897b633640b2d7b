"""Kubernetes' notation for amounts, such as `500m` and `1.5Gi`."""

from __future__ import annotations

import enum
import functools
import re

from kubeletkit.core._errors import UsageError

MAX_LENGTH = 256
MAX_EXPONENT = 1000

_ONE = 10**9  # Amounts are held as whole billionths, the finest step that Kubernetes keeps.
_BINARY_CAP = (2**63 - 1) * _ONE
_DECIMAL_SUFFIXES = ("n", "u", "m", "", "k", "M", "G", "T", "P", "E")
_BINARY_SUFFIXES = ("", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei")
_SYNTAX = re.compile(
    r"([+-]?)([0-9]*)(?:\.([0-9]*))?(?:([KMGTPE]i)|[eE]([+-]?[0-9]+)|([numkMGTPE]?))"
)


class _Format(enum.Enum):
    DECIMAL = enum.auto()
    BINARY = enum.auto()
    EXPONENT = enum.auto()


@functools.total_ordering
class Quantity:
    """An exact amount of a resource: immutable, ordered and hashable.

    It reads what the API server reads, up to 256 characters and an exponent of 1000 either way;
    anything else raises `UsageError`, a `ValueError`. Quantities compare by value, so `1Ki`
    equals `1024`. `str()` gives the canonical text.
    """

    __slots__ = ("_format", "_nanos")
    _format: _Format
    _nanos: int

    def __init__(self, amount: str | int | float | Quantity = 0) -> None:
        if isinstance(amount, str):
            self._nanos, self._format = _parse(amount)
        elif isinstance(amount, Quantity):
            self._nanos, self._format = amount._nanos, amount._format
        elif isinstance(amount, float):  # What YAML makes of `cpu: 0.5`.
            self._nanos, self._format = _parse(repr(amount))
        elif isinstance(amount, int) and not isinstance(amount, bool):
            if amount.bit_length() > 3 * MAX_LENGTH:
                raise UsageError("this number is too large for a quantity")
            self._nanos, self._format = amount * _ONE, _Format.DECIMAL
        else:
            kind = type(amount).__name__
            raise UsageError(f"a quantity is text such as '500m' or a number, not a {kind}")

    @classmethod
    def from_milli(cls, milli: int) -> Quantity:
        """Returns that many thousandths."""
        return cls._of(milli * 10**6, _Format.DECIMAL)

    @classmethod
    def from_bytes(cls, size: int) -> Quantity:
        """Returns that many units, printed with a binary suffix where one fits."""
        return cls._of(size * _ONE, _Format.BINARY)

    @classmethod
    def _of(cls, nanos: int, format: _Format) -> Quantity:
        quantity = cls.__new__(cls)
        quantity._nanos, quantity._format = nanos, format
        return quantity

    @property
    def value(self) -> int:
        """The amount in whole units, rounded away from zero."""
        return _divide_away(self._nanos, _ONE)

    @property
    def milli(self) -> int:
        """The amount in thousandths, rounded away from zero."""
        return _divide_away(self._nanos, 10**6)

    def __add__(self, other: Quantity) -> Quantity:
        if not isinstance(other, Quantity):
            return NotImplemented
        return self._of(self._nanos + other._nanos, (self or other)._format)

    def __sub__(self, other: Quantity) -> Quantity:
        if not isinstance(other, Quantity):
            return NotImplemented
        return self._of(self._nanos - other._nanos, (self or other)._format)

    def __neg__(self) -> Quantity:
        return self._of(-self._nanos, self._format)

    def __eq__(self, other: object) -> bool:
        return self._nanos == other._nanos if isinstance(other, Quantity) else NotImplemented

    def __lt__(self, other: Quantity) -> bool:
        return self._nanos < other._nanos if isinstance(other, Quantity) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._nanos)

    def __bool__(self) -> bool:
        return self._nanos != 0

    def __repr__(self) -> str:
        return f"Quantity({str(self)!r})"

    def __str__(self) -> str:
        if not self._nanos:
            return "0"
        whole, fraction = divmod(self._nanos, _ONE)
        if self._format is _Format.BINARY and not fraction and abs(whole) >= 1024:
            number, steps = _reduce(whole, 1024, len(_BINARY_SUFFIXES) - 1)
            return f"{number}{_BINARY_SUFFIXES[steps]}"
        if self._format is _Format.EXPONENT:
            number, steps = _reduce(self._nanos, 1000, MAX_EXPONENT // 3 + 3)
            return str(number) if steps == 3 else f"{number}e{3 * steps - 9}"
        number, steps = _reduce(self._nanos, 1000, len(_DECIMAL_SUFFIXES) - 1)
        return f"{number}{_DECIMAL_SUFFIXES[steps]}"


def _divide_away(dividend: int, divisor: int) -> int:
    return dividend // divisor if dividend < 0 else -(-dividend // divisor)


def _reduce(number: int, base: int, most: int) -> tuple[int, int]:
    """Divides by `base` while that is exact, up to `most` times, and says how often it did."""
    steps = 0
    while steps < most and number % base == 0:
        number, steps = number // base, steps + 1
    return number, steps


# A node reads the same few spellings on every pod update.
@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> tuple[int, _Format]:
    if len(text) > MAX_LENGTH:
        raise UsageError(f"{text[:20]!r}... is not a quantity: it is over {MAX_LENGTH} characters")
    match = _SYNTAX.fullmatch(text.strip(" "))
    if not match or not match[0]:
        raise _refusal(text)
    sign, whole, fraction, binary, exponent, decimal = match.groups("")
    if binary:
        format, twos, tens = _Format.BINARY, 10 * _BINARY_SUFFIXES.index(binary), 0
    elif exponent:
        format, twos, tens = _Format.EXPONENT, 0, int(exponent)
    else:
        format, twos, tens = _Format.DECIMAL, 0, 3 * _DECIMAL_SUFFIXES.index(decimal) - 9
    if abs(tens) > MAX_EXPONENT:
        raise UsageError(f"{text!r} is not a quantity: its exponent is beyond {MAX_EXPONENT}")
    # The API server reads a missing number as zero, except at the far ends of the scale.
    if not whole + fraction and (twos > 40 or tens < -9):
        raise _refusal(text)

    digits = int(whole + fraction or "0") << twos
    shift = 9 + tens - len(fraction)
    nanos = digits * 10**shift if shift >= 0 else _divide_away(digits, 10**-shift)
    if format is _Format.BINARY:
        nanos = min(nanos, _BINARY_CAP)
        if 0 < nanos < _ONE:
            format = _Format.DECIMAL
    return -nanos if sign == "-" else nanos, format


def _refusal(text: str) -> UsageError:
    if meant := _probably_meant(text):
        return UsageError(f"{text!r} is not a quantity: did you mean {' or '.join(meant)}?")
    return UsageError(
        f"{text!r} is not a quantity: write a number and at most one suffix, as in 2, 500m or 1.5Gi"
    )


def _probably_meant(text: str) -> list[str]:
    squeezed = re.sub(r"[\s_'\"]|,(?=[0-9]{3}(?![0-9]))", "", text).replace(",", ".")
    match = re.fullmatch(r"([+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))([A-Za-z]*)", squeezed)
    if not match:
        return []
    number, unit = match.groups()
    if unit in _DECIMAL_SUFFIXES:
        return [number + unit]
    if re.fullmatch(r"b|bytes?|v?cpus?|cores?", unit.lower()):
        return [number]
    if re.fullmatch(r"mcpus?|millis?|milli(cpu|core)s?", unit.lower()):
        return [f"{number}m"]
    if prefix := re.fullmatch(r"([KMGTPE])(I?)B?", unit.upper()):
        binary, decimal = f"{number}{prefix[1]}i", number + prefix[1].replace("K", "k")
        return [binary] if prefix[2] else [binary, decimal]
    return []
