"""Conversions to and from the API's JSON."""

import functools
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from kubeletkit.core import UsageError
from kubeletkit.internal.model import Json


def as_json(obj: object) -> Json:
    """An API object as JSON, whether it already is, or is a model of the official client."""
    if isinstance(obj, Mapping):
        return obj if isinstance(obj, dict) else dict(obj)
    if not hasattr(obj, "to_dict"):
        raise UsageError(f"expected a Kubernetes object or its JSON, got {type(obj).__name__}")
    return dict(_serializer().sanitize_for_serialization(obj))


@functools.cache
def _serializer() -> Any:
    from kubernetes.client.api_client import ApiClient

    return ApiClient()


def timestamp(moment: datetime | None = None, *, micro: bool = False) -> str:
    """`moment`, or now, as the API writes it."""
    moment = (moment or datetime.now(UTC)).astimezone(UTC)
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ" if micro else "%Y-%m-%dT%H:%M:%SZ")
