"""The API server's rules for the names in a ResourceSlice, applied where a name is written."""

import re

from kubeletkit.core import UsageError

_LABEL = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_SUBDOMAIN = rf"{_LABEL}(\.{_LABEL})*"
_IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_]*"
_LABEL_NAME = r"[A-Za-z0-9]([A-Za-z0-9_.-]*[A-Za-z0-9])?"


def check_label(what: str, name: object) -> None:
    if not _matches(_LABEL, name, 63):
        raise UsageError(
            f"{what} {name!r} must be a DNS label: at most 63 lower-case letters, digits and '-', "
            "with a letter or digit at each end"
        )


def check_subdomain(what: str, name: object, limit: int = 253) -> None:
    if not _matches(_SUBDOMAIN, name, limit):
        raise UsageError(
            f"{what} {name!r} must be a DNS subdomain of at most {limit} characters: "
            "lower-case letters, digits and '-', in parts joined by '.'"
        )


def check_qualified(what: str, name: object) -> None:
    """For the name of an attribute or a capacity."""
    domain, slash, identifier = name.rpartition("/") if isinstance(name, str) else ("", "", "")
    if not _matches(_IDENTIFIER, identifier, 32) or (
        slash and not _matches(_SUBDOMAIN, domain, 63)
    ):
        raise UsageError(
            f"{what} {name!r} must be a C identifier of at most 32 characters, such as "
            "'memoryType', with an optional domain and '/' before it"
        )


def check_label_key(what: str, name: object) -> None:
    domain, slash, rest = name.rpartition("/") if isinstance(name, str) else ("", "", "")
    if not _matches(_LABEL_NAME, rest, 63) or (slash and not _matches(_SUBDOMAIN, domain, 253)):
        raise UsageError(
            f"{what} {name!r} must be like the name of a label, such as 'example.com/too-hot': "
            "at most 63 letters, digits and '-_.', with an optional domain and '/' before them"
        )


def check_label_value(what: str, value: object) -> None:
    if value != "" and not _matches(_LABEL_NAME, value, 63):
        raise UsageError(
            f"{what} {value!r} must be at most 63 letters, digits and '-_.', "
            "with a letter or digit at each end"
        )


def _matches(pattern: str, name: object, limit: int) -> bool:
    return isinstance(name, str) and len(name) <= limit and bool(re.fullmatch(pattern, name))
