"""A claim's opaque configuration, merged by precedence and read into the author's dataclass."""

import dataclasses
import enum
import re
import reprlib
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from kubeletkit.core import UsageError
from kubeletkit.internal.model import Json, Quantity

MAX_DEPTH = 32
_ENVELOPE = ("apiVersion", "kind")
_SCALARS: dict[object, tuple[tuple[type, ...], str]] = {
    str: ((str,), "a string"),
    bool: ((bool,), "true or false"),
    int: ((int,), "a whole number"),
    float: ((int, float), "a number"),
    Quantity: ((str, int, float), "a quantity"),
}

Reader = Callable[[Any, str], Any]
"""Turns the JSON value at a dotted path into the author's type."""


class ConfigError(UsageError):
    """Whoever wrote the claim or its DeviceClass made a mistake."""

    def __init__(self, path: str, problem: object) -> None:
        super().__init__(f"invalid configuration: {path}{': ' if path else ''}{problem}")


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
            parameters = _expect(opaque.get("parameters"), "", (dict,), "an object")
            _check_depth(parameters, MAX_DEPTH)
            merged = _merge(merged, parameters)
    return merged


def config_reader(kind: type | None) -> Callable[[Json], Any]:
    """A function from merged parameters to a `kind`, which raises only `ConfigError`.

    Raises:
        UsageError: `kind` has a field of a type that JSON cannot fill.
    """
    if kind is not None and kind is not dict and not dataclasses.is_dataclass(kind):
        raise UsageError(f"a driver's config must be a dataclass, dict or None, not {kind!r}")
    read = _nothing if kind is None else _reader(kind, ())
    declared = getattr(kind, "__dataclass_fields__", {})
    ignored = [] if kind is dict else [key for key in _ENVELOPE if _snake(key) not in declared]
    return lambda parameters: read({k: v for k, v in parameters.items() if k not in ignored}, "")


def _nothing(value: Json, path: str) -> None:
    if value:
        raise ConfigError(path, f"this driver takes none, but got {reprlib.repr(value)}")


def _check_depth(value: object, allowed: int) -> None:
    if isinstance(value, dict | list):
        if not allowed:
            raise ConfigError("", f"nested deeper than the limit of {MAX_DEPTH}")
        for child in value.values() if isinstance(value, dict) else value:
            _check_depth(child, allowed - 1)


def _merge(earlier: Any, later: Any) -> Any:
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    # Overriding keys go last, so that they also win over another spelling of the same field.
    kept = {key: value for key, value in earlier.items() if key not in later}
    return kept | {key: _merge(earlier.get(key), value) for key, value in later.items()}


def _reader(kind: Any, within: tuple[type, ...]) -> Reader:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind in (Any, object):
        return lambda value, _: value
    if kind in _SCALARS:
        return lambda value, path: _built(path, kind, _expect(value, path, *_SCALARS[kind]))
    if origin is Literal:
        return _choice({argument: argument for argument in arguments})
    if isinstance(kind, enum.EnumType):
        return _choice({member.value: member for member in typing.cast(Any, kind)})
    if origin in (typing.Union, types.UnionType) and arguments[1:] == (type(None),):
        present = _reader(arguments[0], within)
        return lambda value, path: None if value is None else present(value, path)
    if origin in (list, Sequence) or (origin is tuple and arguments[1:] == (...,)):
        item = _reader(arguments[0] if arguments else Any, within)
        return lambda value, path: (tuple if origin is tuple else list)(
            item(entry, f"{path}[{position}]")
            for position, entry in enumerate(_expect(value, path, (list,), "a list"))
        )
    if origin in (dict, Mapping) and arguments[:1] in ((), (str,)):
        item = _reader(arguments[1] if arguments else Any, within)
        return lambda value, path: {
            key: item(entry, _below(path, key))
            for key, entry in _expect(value, path, (dict,), "an object").items()
        }
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and kind not in within:
        return _record(kind, within)
    raise UsageError(
        f"configuration cannot hold {kind!r}: use str, int, float, bool, Quantity, Literal, an "
        "Enum, list[X], dict[str, X], X | None, or a dataclass that does not contain itself"
    )


def _record(kind: type, within: tuple[type, ...]) -> Reader:
    hints = typing.get_type_hints(kind)
    fields = [field for field in dataclasses.fields(kind) if field.init]
    readers = {field.name: _reader(hints[field.name], (*within, kind)) for field in fields}
    required = [f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING]

    def read(value: Any, path: str) -> Any:
        given = {}
        for key, entry in _expect(value, path, (dict,), "an object").items():
            name = key if key in readers else _snake(key)
            if name not in readers:
                known = ", ".join(map(_camel, readers)) or "none"
                raise ConfigError(_below(path, key), f"unknown key; known keys: {known}")
            given[name] = readers[name](entry, _below(path, key))
        for name in required:
            if name not in given:
                raise ConfigError(_below(path, _camel(name)), "is required")
        return _built(path, kind, **given)

    return read


def _choice(options: Mapping[Any, Any]) -> Reader:
    def read(value: Any, path: str) -> Any:
        for spelling, option in options.items():
            if type(spelling) is type(value) and spelling == value:
                return option
        listed = ", ".join(map(repr, options))
        raise ConfigError(path, f"expected one of {listed}, got {reprlib.repr(value)}")

    return read


def _built(path: str, kind: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return kind(*args, **kwargs)
    except (ValueError, OverflowError) as error:
        raise ConfigError(path, error) from error


def _expect(value: Any, path: str, kinds: tuple[type, ...], description: str) -> Any:
    if type(value) not in kinds:
        raise ConfigError(path, f"expected {description}, got {reprlib.repr(value)}")
    return value


def _below(path: str, key: str) -> str:
    shown = key if key.isprintable() and 0 < len(key) <= 64 else reprlib.repr(key)
    return f"{path}.{shown}" if path else shown


def _snake(key: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", key).lower()


def _camel(name: str) -> str:
    return re.sub(r"(?<=.)_([a-z])", lambda match: match[1].upper(), name)
