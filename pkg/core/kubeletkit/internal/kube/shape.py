"""Replies that are JSON, but not what the API server would send, as from a proxy in between."""

import contextlib
from collections.abc import Iterator

from kubeletkit.internal.kube.errors import ApiError


@contextlib.contextmanager
def expected_shape() -> Iterator[None]:
    """Around code that reads replies: a missing or mistyped field is an `ApiError` to retry."""
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        raise ApiError(502, f"the API server's reply has the wrong shape: {error!r}") from error
