"""What both halves of a machine file are read with."""

import contextlib
from collections.abc import Iterator

from kubeletkit.internal.convert import InvalidValue
from kubeletkit.internal.documents import Fields


def count(fields: Fields, key: str, most: int, *default: int) -> int:
    number = fields.get(key, int, *default)
    if not 1 <= number <= most:
        raise fields.error(key, f"must be from 1 to {most}, not {number}")
    return number


@contextlib.contextmanager
def blaming(fields: Fields, key: str) -> Iterator[None]:
    """Puts the key in front of a `ValueError` that names none."""
    try:
        yield
    except InvalidValue:
        raise
    except ValueError as error:
        raise fields.error(key, error) from None
