"""Loads YAML or JSON, within limits of size, and refuses what a parser would silently misread."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from kubeletkit.core import StrPath, UsageError

MAX_BYTES = 2**20
MAX_DEPTH = 64
MAX_VALUES = 100_000  # for each MiB allowed, counted with aliases expanded

_TAG = "tag:yaml.org,2002:"


class SpelledInt(int):
    """A number that remembers its text, since `vendor: 0403` means "0403" and not 259."""

    spelling: str


class SpelledFloat(float):
    """Likewise for `version: 1.10`."""

    spelling: str


def load_document(path: StrPath) -> Any:
    """The one document in a file, or None if it is empty. Raises `UsageError`."""
    documents = load_documents(path)
    if len(documents) > 1:
        raise UsageError(f"{path}: expected one YAML document, found {len(documents)}")
    return documents[0] if documents else None


def load_documents(path: StrPath, *, max_bytes: int = MAX_BYTES) -> list[Any]:
    """All documents in a file but the empty ones. Raises `UsageError`."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    return parse_documents(data, source=str(path), max_bytes=max_bytes)


def parse_documents(data: bytes, source: str, *, max_bytes: int = MAX_BYTES) -> list[Any]:
    """Like `load_documents`, for content that `source` names in errors."""
    if len(data) > max_bytes:
        raise UsageError(f"{source}: larger than the limit of {max_bytes >> 20} MiB")
    try:
        documents = _parse(data)
        _check_extent(documents, MAX_VALUES * max_bytes // MAX_BYTES)
    except yaml.reader.ReaderError as error:
        raise UsageError(f"{source}: not UTF-8 text ({error.reason}); save it as UTF-8") from error
    except RecursionError as error:
        raise UsageError(f"{source}: nested deeper than the limit of {MAX_DEPTH}") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{source}{line}: not valid YAML: {error.problem}") from error
    # PyYAML lets these escape for a value that does not fit its tag, or an impossible `\U` escape.
    except (yaml.YAMLError, ValueError, LookupError, TypeError, OverflowError) as error:
        raise UsageError(f"{source}: {error}") from error
    return [document for document in documents if document is not None]


def _parse(data: bytes) -> list[Any]:
    try:
        # JSON first: YAML would refuse its tabs.
        return [json.loads(data, object_pairs_hook=_json_object)]
    except (json.JSONDecodeError, UnicodeError):
        return list(yaml.load_all(data, _Loader))


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _refuse_repeats(key for key, _ in pairs)
    return dict(pairs)


def _refuse_repeats(keys: Iterable[str]) -> None:
    for key, count in Counter(keys).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is given more than once")


def _check_extent(documents: list[Any], max_values: int) -> None:
    pending = [(document, 1) for document in documents]
    for _ in range(max_values):
        if not pending:
            return
        value, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(value, dict | list):
            children = value.values() if isinstance(value, dict) else value
            pending.extend((child, depth + 1) for child in children)
    raise ValueError(f"holds more than the limit of {max_values} values")


class _Loader(yaml.SafeLoader):
    _merged = 0

    def check_printable(self, data: str) -> None:
        super().check_printable(data)
        # Pasted from a web page, it looks like a space, and YAML makes it part of a key or value.
        if pasted := re.search(r"^\ufeff?[ -]*\xa0|^[^#\n\"']*:\xa0", data, re.MULTILINE):
            line = data.count("\n", 0, pasted.end()) + 1
            raise ValueError(f"line {line} has a no-break space; use an ordinary one")

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # Each `<<` copies keys, so a few lines can ask for billions before any value exists.
        before = len(node.value)
        super().flatten_mapping(node)
        self._merged += len(node.value) - before
        if self._merged > MAX_VALUES:
            raise ValueError(f"merges more than the limit of {MAX_VALUES} values")

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        _refuse_repeats(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return node

    def spelled_int(self, node: yaml.ScalarNode) -> SpelledInt:
        number = SpelledInt(self.construct_yaml_int(node))
        number.spelling = node.value
        return number

    def spelled_date(self, node: yaml.ScalarNode) -> str:
        """Kubernetes has no date type, so a date is text."""
        return str(self.construct_scalar(node))

    def spelled_float(self, node: yaml.ScalarNode) -> SpelledFloat:
        number = SpelledFloat(self.construct_yaml_float(node))
        number.spelling = node.value
        return number


_Loader.add_constructor(_TAG + "int", _Loader.spelled_int)
_Loader.add_constructor(_TAG + "float", _Loader.spelled_float)
_Loader.add_constructor(_TAG + "timestamp", _Loader.spelled_date)
