"""The functions and operators that Kubernetes gives a device selector.

Only what is listed here is evaluated. Anything else becomes an error value that is not a
`Failure`, and so ends as "cannot tell", unless `&&` or `||` makes it irrelevant.
"""

import contextlib
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from celpy import celtypes
from celpy.evaluation import CELEvalError, base_functions

from kubeletkit.core import Quantity

_NUMBER = "0|[1-9][0-9]*"
_LABEL = f"(?:{_NUMBER}|[0-9]*[A-Za-z-][0-9A-Za-z-]*)"
_SEMVER = re.compile(
    rf"({_NUMBER})\.({_NUMBER})\.({_NUMBER})(?:-({_LABEL}(?:\.{_LABEL})*))?(?:\+[0-9A-Za-z.-]+)?"
)


class Failure(CELEvalError):
    """An error that the scheduler's CEL raises too."""


@dataclass(frozen=True, order=True)
class Semver:
    release: tuple[int, ...]
    final: bool
    labels: tuple[tuple[bool, int | str], ...]
    text: str = field(compare=False)

    @classmethod
    def parse(cls, text: str) -> "Semver":
        if not (match := _SEMVER.fullmatch(text)):
            raise ValueError(f"{text} is not a semantic version")
        *release, pre = match.groups()
        labels = [(False, int(p)) if p.isdigit() else (True, p) for p in (pre or "").split(".")]
        return cls(tuple(map(int, release)), not pre, tuple(labels), text)


@dataclass(frozen=True)
class Maybe:
    """CEL's optional: a tuple of one value, or of none."""

    values: tuple[Any, ...] = ()


def lift(value: Any) -> Any:
    """A Python value as the library's type for it."""
    if type(value) is list:
        return celtypes.ListType(map(lift, value))
    kinds = {bool: celtypes.BoolType, int: celtypes.IntType, float: celtypes.DoubleType}
    return (kinds | {str: celtypes.StringType}).get(type(value), lambda same: same)(value)


def _plain(value: Any) -> Any:
    """The reverse, for scalars. The library's own types refuse to compare with one another."""
    if isinstance(value, celtypes.BoolType):
        return bool(value)
    return next((kind(value) for kind in (int, float, str) if isinstance(value, kind)), value)


def _kind(value: Any) -> type:
    kind = type(_plain(value))
    return {int: float}.get(kind, kind)


def _equal(left: Any, right: Any) -> bool:
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(_equal, left, right))
    if isinstance(left, dict) and isinstance(right, dict):
        return len(left) == len(right) and all(
            k in right and _equal(left[k], right[k]) for k in left
        )
    if isinstance(left, Maybe) and isinstance(right, Maybe):
        return _equal(list(left.values), list(right.values))
    return _kind(left) is _kind(right) and bool(_plain(left) == _plain(right))


def _equals(left: Any, right: Any) -> Any:
    if isinstance(left, Semver | Quantity) and type(right) is not type(left):
        return Failure("no such overload")
    return _equal(left, right)


def _ordering(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
    def ordered(left: Any, right: Any) -> Any:
        if _kind(left) is _kind(right) and _kind(left) in (bool, float, str):
            return compare(_plain(left), _plain(right))
        return Failure("no such overload")

    return ordered


def _within(item: Any, whole: Any) -> bool:
    if isinstance(whole, dict):
        return item in whole
    if not isinstance(whole, list):
        raise TypeError
    return any(_equal(item, each) for each in whole)


def select(whole: Any, key: Any, *, optional: bool = False) -> Any:
    """`whole[key]` or `whole.key`. After one optional step, all the later ones are optional."""
    if isinstance(whole, Maybe):
        return select(whole.values[0], key, optional=True) if whole.values else whole
    if not isinstance(whole, dict) and not (isinstance(whole, list) and key >= 0):
        raise TypeError
    try:
        return Maybe((whole[key],)) if optional else whole[key]
    except LookupError:
        return Maybe() if optional else Failure(f"no such key: {key}")


def _logical(decisive: bool) -> Callable[[Any, Any], Any]:
    def combine(*sides: Any) -> Any:
        others = [side for side in sides if not isinstance(side, celtypes.BoolType)]
        if any(_plain(side) is decisive for side in sides) or not others:
            return lift(any(_plain(side) is decisive for side in sides) == decisive)
        errors = [e if isinstance(e, CELEvalError) else Failure("no such overload") for e in others]
        return min(errors, key=lambda error: isinstance(error, Failure))

    return combine


def strict(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function pass on an error among its arguments, and return the library's types."""

    def call(*arguments: Any) -> Any:
        errors = (each for each in arguments if isinstance(each, CELEvalError))
        return next(errors, None) or lift(function(*arguments))

    return call


def _parses(parse: Callable[[str], object]) -> Callable[[str], bool]:
    def parses(text: str) -> bool:
        with contextlib.suppress(ValueError):
            parse(text)
            return True
        return False

    return parses


def _ascii(change: Callable[[str], str]) -> Callable[[str], str]:
    return lambda text: "".join(change(c) if c.isascii() else c for c in text)


def _substring(text: str, start: int, end: int | None = None) -> Any:
    end = len(text) if end is None else end
    return text[start:end] if 0 <= start <= end <= len(text) else Failure("index out of range")


def _positions(items: list[Any], item: Any) -> list[int]:
    return [index for index, each in enumerate(items) if _equal(each, item)] or [-1]


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: strict(base_functions[name]) for name in ("!_", "-_", "_+_", "_-_", "_/_", "_%_")},
    "_*_": strict(operator.mul),
    "_==_": strict(_equals),
    "_!=_": strict(lambda left, right: not _equal(left, right)),
    "_<_": strict(_ordering(operator.lt)),
    "_<=_": strict(_ordering(operator.le)),
    "_>_": strict(_ordering(operator.gt)),
    "_>=_": strict(_ordering(operator.ge)),
    "_in_": strict(_within),
    "_[_]": strict(select),
    "_&&_": _logical(False),
    "_||_": _logical(True),
    "_?_:_": strict(base_functions["_?_:_"]),
}

# A name, the types of the receiver and arguments, and the function.
_OVERLOADS: list[tuple[str, tuple[type, ...], Callable[..., Any]]] = [
    *(("size", (kind,), len) for kind in (str, list, dict)),
    ("string", (bool,), lambda value: str(value).lower()),
    ("string", (int,), str),
    ("string", (str,), str),
    ("int", (str,), lambda text: int(text if re.fullmatch("[+-]?[0-9]+", text) else "")),
    ("int", (bool,), lambda _: Failure("no such overload")),
    ("int", (int,), int),
    ("double", (int,), float),
    ("contains", (str, str), operator.contains),
    ("startsWith", (str, str), str.startswith),
    ("endsWith", (str, str), str.endswith),
    ("matches", (str, str), base_functions["matches"]),
    ("lowerAscii", (str,), _ascii(str.lower)),
    ("upperAscii", (str,), _ascii(str.upper)),
    ("trim", (str,), str.strip),
    ("replace", (str, str, str), str.replace),
    ("split", (str, str), lambda text, gap: text.split(gap) if gap else list(text)),
    ("substring", (str, int), _substring),
    ("substring", (str, int, int), _substring),
    ("charAt", (str, int), lambda text, at: _substring(text, at, min(at + 1, len(text)))),
    ("indexOf", (str, str), str.find),
    ("lastIndexOf", (str, str), str.rfind),
    ("indexOf", (list, object), lambda items, item: _positions(items, item)[0]),
    ("lastIndexOf", (list, object), lambda items, item: _positions(items, item)[-1]),
    ("join", (list,), "".join),
    ("join", (list, str), lambda items, gap: gap.join(items)),
    ("max", (list,), max),
    ("sum", (list,), lambda items: sum(map(_plain, items))),
    ("includes", (list, object), lambda items, item: _within(item, items)),
    ("includes", (object, object), _equal),
    ("sets.contains", (list, list), lambda whole, part: all(_within(p, whole) for p in part)),
    ("sets.intersects", (list, list), lambda one, other: any(_within(p, one) for p in other)),
    ("optional.of", (object,), lambda value: Maybe((lift(value),))),
    ("optional.none", (), Maybe),
    ("hasValue", (Maybe,), lambda maybe: bool(maybe.values)),
    ("value", (Maybe,), lambda maybe: (*maybe.values, Failure("optional.none() dereference"))[0]),
    ("quantity", (str,), Quantity),
    ("isQuantity", (str,), _parses(Quantity)),
    ("sign", (Quantity,), lambda amount: (amount > Quantity(0)) - (amount < Quantity(0))),
    # Whether Go holds a quantity as an integer depends on how it was written, so `asInteger`
    # and `isInteger` are left out.
    ("asApproximateFloat", (Quantity,), lambda amount: amount.milli / 1000),
    *(("add", (Quantity, kind), lambda a, b: a + Quantity(b)) for kind in (Quantity, int)),
    *(("sub", (Quantity, kind), lambda a, b: a - Quantity(b)) for kind in (Quantity, int)),
    ("semver", (str,), Semver.parse),
    ("isSemver", (str,), _parses(Semver.parse)),
    ("major", (Semver,), lambda version: version.release[0]),
    ("minor", (Semver,), lambda version: version.release[1]),
    ("patch", (Semver,), lambda version: version.release[2]),
    *(("isGreaterThan", (kind, kind), operator.gt) for kind in (Quantity, Semver)),
    *(("isLessThan", (kind, kind), operator.lt) for kind in (Quantity, Semver)),
    *(("compareTo", (kind, kind), lambda a, b: (a > b) - (a < b)) for kind in (Quantity, Semver)),
]
# These have no overload but the ones above, so other arguments fail in the scheduler too.
_COMPLETE = {"isGreaterThan", "isLessThan", "compareTo", "major", "minor", "patch"}
_COMPLETE |= {"contains", "startsWith", "endsWith", "matches", "lowerAscii", "upperAscii"}


@strict
def call(name: str, *arguments: Any) -> Any:
    plain = [_plain(argument) for argument in arguments]
    for known, kinds, function in _OVERLOADS:
        if known == name and len(kinds) == len(plain) and all(map(isinstance, plain, kinds)):
            return function(*plain)
    return Failure("no such overload") if name in _COMPLETE else CELEvalError(f"{name}()")
