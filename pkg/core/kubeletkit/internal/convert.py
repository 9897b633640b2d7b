"""Input validation: plain JSON or YAML data to annotated types, with errors that name the key.

A type is compiled once into a function that checks a value and builds the result. A dataclass is
read from an object, field by field, and a `ValueError` from its constructor counts as bad input.
An error starts at the value at fault, and each container around it adds its key on the way out.
"""

import dataclasses
import enum
import functools
import re
import reprlib
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from kubeletkit.core import Quantity, UsageError

T = TypeVar("T")
_Reader = Callable[[Any], Any]
_Path = tuple[str | int, ...]


class InvalidValue(UsageError):
    """`path` has the keys and list positions that lead to the value, in the input `source`."""

    def __init__(self, problem: object, *path: str | int, source: str = "") -> None:
        super().__init__(problem)
        self.path, self.source = path, source

    def __str__(self) -> str:
        place = "".join(map(_step, self.path)).removeprefix(".")
        return ": ".join(filter(None, (self.source, place, super().__str__())))


class Style(NamedTuple):
    """How a kind of input is written."""

    exact_keys: bool = False
    """Only `timeSlice` is the key of `time_slice`, and not also `time_slice` or `TimeSlice`."""
    skip_unknown: bool = False
    skip_null: bool = False
    """A key whose value is null counts as absent, as it does in Go."""
    lenient: bool = False
    """Quotes around a scalar make no difference, and a lone value is a list of one."""


STRICT = Style()
HANDWRITTEN = Style(exact_keys=True, skip_null=True, lenient=True)


class Via(NamedTuple):
    """In `Annotated[T, Via(str, parse)]`, text is read, and `parse` makes a `T` or a ValueError."""

    kind: Any
    parse: Callable[[Any], Any]


def convert(
    kind: type[T], value: object, style: Style = STRICT, source: str = "", path: _Path = ()
) -> T:
    """`value`, found at `path` in `source`, as a `kind`. Raises `InvalidValue`."""
    read: Callable[[Any], T] = reader(typing.cast(Any, kind), style)
    return _at(path, read, value, source)


def member(holder: object, key: str, kind: type[T]) -> T:
    """One field of an object that Go wrote, where absent or null stands for an empty `kind`."""
    value = _expect(holder, (dict,), f"an object with {key}").get(key)
    return kind() if value is None else convert(kind, value, path=(key,))


@functools.lru_cache(maxsize=256)
def reader(kind: Any, style: Style = STRICT) -> _Reader:
    """The compiled form of `kind`. Raises `UsageError` if JSON cannot fill it."""
    return _compile(kind, style, ())


def unknown_key(known: Collection[str], key: str) -> str:
    """The complaint about `key`, with what was probably meant."""
    import difflib

    if close := difflib.get_close_matches(key, known, n=1):
        return f"unknown key; did you mean {close[0]}?"
    hint = f"; known keys: {', '.join(known) or 'none'}" if len(known) <= 32 else ""
    return f"unknown key{hint}"


def camel(name: str) -> str:
    return re.sub(r"(?<=.)_([a-z])", lambda match: match[1].upper(), name)


def snake(key: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", key).lower()


def _compile(kind: Any, style: Style, within: tuple[type, ...]) -> _Reader:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    inner = functools.partial(_compile, style=style, within=within)
    if kind in (Any, object):
        return lambda value: value
    if origin is Annotated:
        via = next((note for note in arguments if isinstance(note, Via)), None)
        first = inner(via.kind if via else arguments[0])
        return (lambda value: via.parse(first(value))) if via else first
    if style.lenient and origin in _LENIENT:
        return _LENIENT[kind]
    if origin in _SCALARS:
        build, *expected = _SCALARS[kind]
        return lambda value: build(_expect(value, *expected))
    if origin is Literal:
        return _choice({argument: argument for argument in arguments}, style)
    if isinstance(kind, enum.EnumType):
        return _choice({member.value: member for member in typing.cast(Any, kind)}, style)
    if origin in (typing.Union, types.UnionType) and arguments[1:] == (type(None),):
        present = inner(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin in (list, frozenset, Sequence) or (origin is tuple and arguments[1:] == (...,)):
        item = inner(arguments[0] if arguments else Any)
        whole = list if origin is Sequence else origin
        return lambda value: whole(_at(path, item, entry) for path, entry in _list(value, style))
    if origin in (dict, Mapping) and arguments[:1] in ((), (str,)):
        item = inner(arguments[1] if arguments else Any)
        return lambda value: {k: _at((k,), item, v) for k, v in _object(value, style).items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and kind not in within:
        return _record(kind, style, within)
    raise UsageError(
        f"configuration cannot hold {kind!r}: use str, int, float, bool, Quantity, Literal, an "
        "Enum, list[X], dict[str, X], X | None, or a dataclass that does not contain itself"
    )


def _record(kind: type, style: Style, within: tuple[type, ...]) -> _Reader:
    hints = typing.get_type_hints(kind, include_extras=True)
    fields = [field for field in dataclasses.fields(kind) if field.init]
    readers = {f.name: _compile(hints[f.name], style, (*within, kind)) for f in fields}
    names = {camel(name): name for name in readers}
    required = [f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING]

    def read(value: Any) -> Any:
        given = {}
        for key, entry in _object(value, style).items():
            name = names.get(key) if style.exact_keys else key if key in readers else snake(key)
            if name not in readers:
                if not style.skip_unknown:
                    raise InvalidValue(unknown_key(names, key), key)
            elif entry is not None or not style.skip_null:
                given[name] = _at((key,), readers[name], entry)
        if missing := [name for name in required if name not in given]:
            raise InvalidValue("is required", camel(missing[0]))
        return kind(**given)

    return read


def _choice(options: Mapping[Any, Any], style: Style) -> _Reader:
    def read(value: Any) -> Any:
        value = _text(value) if style.lenient else value
        for spelling, option in options.items():
            if type(spelling) is type(value) and spelling == value:
                return option
        listed = ", ".join(map(str if style.lenient else repr, options))
        raise _unexpected(f"one of {listed}", value)

    return read


def _at(path: _Path, read: Callable[[Any], T], value: object, source: str = "") -> T:
    try:
        return read(value)
    except InvalidValue as error:
        error.path, error.source = (*path, *error.path), source
        raise
    except (ValueError, OverflowError) as error:
        raise InvalidValue(error, *path, source=source) from error


def _list(value: object, style: Style) -> Iterable[tuple[_Path, object]]:
    if style.lenient and not isinstance(value, list):
        # A lone entry with keys is numbered, as `Fields.sections` does.
        return [((0,) if isinstance(value, Mapping) else (), value)]
    return (((n,), entry) for n, entry in enumerate(_expect(value, (list,), "a list")))


def _object(value: Any, style: Style) -> dict[str, Any]:
    if value is not None or not style.lenient:
        _expect(value, (Mapping,), "keys and values" if style.lenient else "an object")
    return {str(key): item for key, item in (value or {}).items()}


def _expect(value: Any, kinds: tuple[type, ...], description: str) -> Any:
    # To Python, a bool is an int.
    if not isinstance(value, kinds) or (isinstance(value, bool) and bool not in kinds):
        raise _unexpected(description, value)
    return value


def _unexpected(description: str, value: object) -> InvalidValue:
    return InvalidValue(f"expected {description}, got {reprlib.repr(value)}")


def _text(value: object) -> str:
    """A number counts, as it was spelled in the file."""
    if isinstance(value, bool):
        raise ValueError("expected text, but YAML reads this as true or false; put it in quotes")
    return str(getattr(_expect(value, (str, int, float), "text"), "spelling", value))


def _integer(value: object) -> int:
    text = str(getattr(value, "spelling", value)).strip()
    if not re.fullmatch(r"[+-]?[0-9]{1,19}(\.0*)?", text):
        raise _unexpected("a whole number", text)
    return int(text.partition(".")[0])


def _boolean(value: object) -> bool:
    if (text := str(value).lower()) not in ("true", "false"):
        raise _unexpected("true or false", value)
    return text == "true"


def _step(step: str | int) -> str:
    if isinstance(step, int):
        return f"[{step}]"
    return "." + (step if step.isprintable() and 0 < len(step) <= 64 else reprlib.repr(step))


_LENIENT: dict[object, _Reader] = {str: _text, int: _integer, bool: _boolean}
_SCALARS: dict[object, tuple[Any, ...]] = {
    str: (str, (str,), "a string"),
    bool: (bool, (bool,), "true or false"),
    int: (int, (int,), "a whole number"),
    float: (float, (int, float), "a number"),
    Quantity: (Quantity, (str, int, float), "a quantity"),
    datetime: (datetime.fromisoformat, (str,), "a time"),
}
