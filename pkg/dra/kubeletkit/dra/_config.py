"""A claim's opaque configuration, merged by precedence and read into the author's dataclass."""

import dataclasses
import reprlib
from collections.abc import Callable, Iterable
from typing import Any

from kubeletkit.core import UsageError
from kubeletkit.internal.convert import InvalidValue, convert, reader, snake
from kubeletkit.internal.model import Json

MAX_DEPTH = 32
_ENVELOPE = ("apiVersion", "kind")
_SOURCE = "invalid configuration"


def parameters_for(entries: Iterable[Json], driver: str, request: str) -> Json:
    """Merge the `config` entries of an allocation that apply to a request of `driver`.

    The claim's override the class's, and later ones override earlier ones, key by key.
    `request` may be `main/sub`, which an entry for `main` also covers.
    """
    names = {request, request.partition("/")[0]}
    merged: Json = {}
    for entry in sorted(entries, key=lambda entry: entry.get("source") != "FromClass"):
        opaque = entry.get("opaque") or {}
        if opaque.get("driver") == driver and names.intersection(entry.get("requests") or names):
            parameters = convert(dict, opaque.get("parameters"), source=_SOURCE)
            _check_depth(parameters, MAX_DEPTH)
            merged = _merge(merged, parameters)
    return merged


def config_reader(kind: type | None) -> Callable[[Json], Any]:
    """A function from merged parameters to a `kind`, which raises only `InvalidValue`.

    Raises:
        UsageError: `kind` has a field of a type that JSON cannot fill.
    """
    if kind is not None and kind is not dict and not dataclasses.is_dataclass(kind):
        raise UsageError(f"a driver's config must be a dataclass, dict or None, not {kind!r}")
    reader(kind or dict)  # So that a bad field fails at the start, and not at the first claim.
    declared = getattr(kind, "__dataclass_fields__", {})
    ignored = [] if kind is dict else [key for key in _ENVELOPE if snake(key) not in declared]

    def read(parameters: Json) -> Any:
        given = {key: value for key, value in parameters.items() if key not in ignored}
        if given and not kind:
            problem = f"this driver takes none, but got {reprlib.repr(given)}"
            raise InvalidValue(problem, source=_SOURCE)
        return kind and convert(kind, given, source=_SOURCE)

    return read


def _check_depth(value: object, allowed: int) -> None:
    if isinstance(value, dict | list):
        if not allowed:
            raise InvalidValue(f"nested deeper than the limit of {MAX_DEPTH}", source=_SOURCE)
        for child in value.values() if isinstance(value, dict) else value:
            _check_depth(child, allowed - 1)


def _merge(earlier: Any, later: Any) -> Any:
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    # Overriding keys go last, so that they also win over another spelling of the same field.
    kept = {key: value for key, value in earlier.items() if key not in later}
    return kept | {key: _merge(earlier.get(key), value) for key, value in later.items()}
