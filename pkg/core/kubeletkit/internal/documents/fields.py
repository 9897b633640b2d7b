"""Typed values out of a loaded document, with errors that name the key."""

import difflib
import re
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

from kubeletkit.core import UsageError

T = TypeVar("T")
D = TypeVar("D")

_REQUIRED: Any = object()


class Fields:
    """One mapping of a document. A key is required unless a default is given; null is absent."""

    def __init__(self, value: object, source: str, path: str = "") -> None:
        self._source = source
        self._path = path
        if value is not None and not isinstance(value, Mapping):
            where = f"{source}: {path}" if path else source
            raise UsageError(f"{where}: expected keys and values, got {reprlib.repr(value)}")
        self.raw: dict[str, Any] = {str(key): item for key, item in (value or {}).items()}

    def __contains__(self, key: str) -> bool:
        return self.raw.get(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self.raw)

    def error(self, key: str, problem: object) -> UsageError:
        """The error to raise for the value at `key`."""
        return UsageError(f"{self._source}: {self._name(key)}: {problem}")

    def only(self, known: Collection[str]) -> None:
        """Refuse any other key, and suggest the one that was probably meant."""
        for key in self.raw:
            if key not in known:
                close = difflib.get_close_matches(key, list(known), n=1)
                hint = f"; did you mean {close[0]}?" if close else ""
                raise self.error(key if key.isprintable() else repr(key), f"unknown key{hint}")

    def parsed(self, key: str, parse: Callable[[str], T], default: D = _REQUIRED) -> T | D:
        """The text at `key`, through `parse`, which raises `ValueError` to refuse it."""
        return self._read(key, lambda value: parse(_text(value)), default)

    def text(self, key: str, default: D = _REQUIRED) -> str | D:
        """Text. A number counts, as it was spelled."""
        return self._read(key, _text, default)

    def choice(self, key: str, choices: Collection[str], default: D = _REQUIRED) -> str | D:
        if key in self and self.text(key) not in choices:
            raise self.error(key, f"expected one of {', '.join(choices)}, got {self.raw[key]!r}")
        return self.text(key, default)

    def integer(self, key: str, default: D = _REQUIRED) -> int | D:
        """A whole decimal number, quoted or not."""
        return self._read(key, _integer, default)

    def boolean(self, key: str, default: D = _REQUIRED) -> bool | D:
        return self._read(key, _boolean, default)

    def texts(self, key: str) -> list[str]:
        """A list of text, empty if absent. A lone value is a list of one."""
        return self._read(key, lambda value: [_text(item) for item in _listed(value)], [])

    def section(self, key: str) -> "Fields":
        """The mapping at `key`, empty if absent."""
        return Fields(self.raw.get(key), self._source, self._name(key))

    def sections(self, key: str) -> list["Fields"]:
        """A list of mappings, empty if absent. A lone mapping is a list of one."""
        items = _listed(self.raw[key]) if key in self else []
        return [
            Fields(item, self._source, f"{self._name(key)}[{index}]")
            for index, item in enumerate(items)
        ]

    def _name(self, key: str) -> str:
        return f"{self._path}.{key}" if self._path else key

    def _read(self, key: str, convert: Callable[[Any], T], default: D) -> T | D:
        if key not in self:
            if default is _REQUIRED:
                raise self.error(key, "is required")
            return default
        try:
            return convert(self.raw[key])
        except ValueError as error:
            raise self.error(key, error) from error


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _text(value: object) -> str:
    if isinstance(value, bool):
        raise ValueError("expected text, but YAML reads this as true or false; put it in quotes")
    if not isinstance(value, str | int | float):
        raise ValueError(f"expected text, got {reprlib.repr(value)}")
    return str(getattr(value, "spelling", value))


def _integer(value: object) -> int:
    text = str(getattr(value, "spelling", value)).strip()
    if not re.fullmatch(r"[+-]?[0-9]{1,19}(\.0*)?", text):
        raise ValueError(f"expected a whole number, got {reprlib.repr(text)}")
    return int(text.partition(".")[0])


def _boolean(value: object) -> bool:
    text = str(value).lower()
    if text not in ("true", "false"):
        raise ValueError(f"expected true or false, got {reprlib.repr(value)}")
    return text == "true"
