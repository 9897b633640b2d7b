"""The values of a device's attributes, and their form in the API."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from kubeletkit.core import UsageError
from kubeletkit.internal.model import Json

_MAX_TEXT = 64

_NUMBER = r"(0|[1-9][0-9]*)"
_PRERELEASE = rf"({_NUMBER}|[0-9]*[A-Za-z-][0-9A-Za-z-]*)"
_SEMVER = re.compile(
    rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}(-{_PRERELEASE}(\.{_PRERELEASE})*)?"
    r"(\+[0-9A-Za-z-]+(\.[0-9A-Za-z-]+)*)?"
)


@dataclass(frozen=True)
class Version:
    """An attribute that selectors compare as a semantic version, such as `Version("1.2.0")`."""

    text: str

    def __post_init__(self) -> None:
        text = self.text
        if not (isinstance(text, str) and len(text) <= _MAX_TEXT and _SEMVER.fullmatch(text)):
            raise UsageError(
                f"{text!r} is not a semantic version like 1.2.0, of at most {_MAX_TEXT} characters"
            )


Attribute: TypeAlias = bool | int | str | Version | Sequence[bool | int | str | Version]

_KINDS = {bool: "bool", int: "int", str: "string", Version: "version"}


def checked(what: str, value: Attribute) -> Attribute:
    """`value`, with a list made a tuple."""
    if not isinstance(value, list | tuple):
        _check_scalar(what, value)
        return value
    for item in value:
        _check_scalar(f"{what}: each item", item)
    if len({_kind(item) for item in value}) != 1:
        raise UsageError(f"{what} must list at least one value, and all of one type")
    return tuple(value)


def to_json(attributes: Mapping[str, Attribute]) -> Json:
    return {
        key: {f"{_kind(value[0])}s": [_plain(item) for item in value]}
        if isinstance(value, list | tuple)
        else {_kind(value): _plain(value)}
        for key, value in attributes.items()
    }


def from_json(attributes: Json) -> dict[str, Attribute]:
    found: dict[str, Attribute] = {}
    for key, typed in attributes.items():
        for kind, name in _KINDS.items():
            if name in typed:
                found[key] = kind(typed[name])
            elif f"{name}s" in typed:
                found[key] = tuple(map(kind, typed[f"{name}s"]))
    return found


def _kind(value: object) -> str:
    return next(name for kind, name in _KINDS.items() if isinstance(value, kind))


def _plain(value: object) -> object:
    return value.text if isinstance(value, Version) else value


def _check_scalar(what: str, value: object) -> None:
    if not isinstance(value, int | str | Version):
        raise UsageError(f"{what} must be a bool, int, str or Version, not {type(value).__name__}")
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise UsageError(f"{what} does not fit in 64 bits")
    if isinstance(value, str) and len(value.encode(errors="replace")) > _MAX_TEXT:
        raise UsageError(f"{what} is longer than the limit of {_MAX_TEXT} bytes")
