"""A handwritten document read key by key, where which keys count depends on the others."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal, TypeVar

from kubeletkit.internal.convert import HANDWRITTEN, InvalidValue, convert, unknown_key

T = TypeVar("T")
D = TypeVar("D")

_REQUIRED: Any = object()


class Fields:
    """One mapping of a document. A key is required unless a default is given; null is absent."""

    def __init__(self, value: object, source: str, *path: str | int) -> None:
        self._source, self._path = source, path
        self.raw: dict[str, Any] = self._convert(dict, value)

    def __contains__(self, key: str) -> bool:
        return self.raw.get(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self.raw)

    def error(self, key: str, problem: object) -> InvalidValue:
        """The error to raise for the value at `key`."""
        return InvalidValue(problem, *self._path, key, source=self._source)

    def only(self, known: Collection[str]) -> None:
        for key in self.raw:
            if key not in known:
                raise self.error(key, unknown_key(known, key))

    def get(self, key: str, kind: type[T], default: D = _REQUIRED) -> T | D:
        if key in self:
            return self._convert(kind, self.raw[key], key)
        if default is _REQUIRED:
            raise self.error(key, "is required")
        return default

    def text(self, key: str, default: D = _REQUIRED) -> str | D:
        return self.get(key, str, default)

    def choice(self, key: str, choices: Collection[str], default: D = _REQUIRED) -> str | D:
        kind: Any = Literal[tuple(choices)]
        return self.get(key, kind, default)

    def parsed(self, key: str, parse: Callable[[str], T], default: D = _REQUIRED) -> T | D:
        """The text at `key`, through `parse`, which raises `ValueError` to refuse it."""
        text = self.text(key, default)
        try:
            return parse(str(text)) if key in self else default
        except ValueError as error:
            raise self.error(key, error) from error

    def section(self, key: str) -> "Fields":
        """The mapping at `key`, empty if absent."""
        return Fields(self.raw.get(key), self._source, *self._path, key)

    def sections(self, key: str) -> list["Fields"]:
        items = enumerate(self.get(key, list, ()))
        return [Fields(item, self._source, *self._path, key, index) for index, item in items]

    def _convert(self, kind: type[T], value: object, *key: str) -> T:
        return convert(kind, value, HANDWRITTEN, self._source, (*self._path, *key))
