"""Decoding replies, and making sure that each has the shape that was asked for.

A proxy or a load balancer can answer 200 with anything. Such a reply is a 502 here, which callers
retry, and not a `KeyError` somewhere later.
"""

import contextlib
import json
import re
import reprlib
from collections.abc import Iterator
from typing import Any

from kubeletkit.internal.kube.errors import ApiError
from kubeletkit.internal.model import Json

_RESOURCE_PATH = re.compile(
    r"/(?:api|apis/[^/]+)/[^/]+(?:/namespaces/[^/]+(?!/(?:status|finalize)$))?"
    r"/(?P<resource>[^/]+)(?:/(?P<name>[^/]+)(?:/(?P<subresource>.+))?)?"
)
_CHANGES = ("ADDED", "MODIFIED", "DELETED")


def decode(data: bytes | bytearray) -> Json:
    try:
        decoded = json.loads(data)
    except (ValueError, RecursionError):
        decoded = None
    if not isinstance(decoded, dict):
        raise ApiError(502, f"expected a JSON object from the API server, got {bytes(data[:80])!r}")
    return decoded


def failure(status: int, data: bytes, retry_after: float | None) -> ApiError:
    """The error for a reply that is no success."""
    try:
        body = decode(data)
        message = body.get("message")
    except ApiError:
        body, message = None, data[:1000].decode(errors="replace").strip()
    return ApiError(status, str(message or f"HTTP {status}"), body, retry_after)


def checked(method: str, path: str, reply: Json) -> Json:
    """`reply`, if it is what such a request is answered with."""
    if path == "/version":
        _expect(isinstance(reply.get("gitVersion", reply.get("minor")), str), "a version", reply)
    if method == "DELETE" or not (parts := _RESOURCE_PATH.fullmatch(path)):
        return reply
    if method == "GET" and not parts["name"]:
        whole = all(_has(item, "uid", "resourceVersion") for item in items(reply))
        _expect(whole and _has(reply, "resourceVersion"), "a list of objects", reply)
    elif parts["subresource"] in (None, "status", "resize"):
        # A review is a question, and has no name. Nobody reads back an event.
        unnamed = method != "GET" and parts["resource"].endswith(("reviews", "events"))
        _expect(unnamed or _is_object(reply), "an object", reply)
    return reply


def items(reply: Json) -> list[Json]:
    listed = [] if reply.get("items", ()) is None else reply.get("items")
    _expect(isinstance(listed, list) and all(map(_is_object, listed)), "a list of objects", reply)
    return list(listed or ())


def change(line: bytes | bytearray) -> tuple[str, Json]:
    """One event of a watch. An `ERROR` is raised."""
    event = decode(line)
    kind, obj = str(event.get("type")), event.get("object", {})
    if kind == "ERROR" and isinstance(obj, dict):
        code = obj["code"] if isinstance(obj.get("code"), int) else 0
        raise ApiError(code or 500, str(obj.get("message", "the watch failed")), obj)
    whole = kind == "BOOKMARK" or (kind in _CHANGES and _has(obj, "uid"))
    _expect(whole and _has(obj, "resourceVersion"), "a watch event", event)
    return kind, obj


@contextlib.contextmanager
def expected_shape() -> Iterator[None]:
    """Around code that reads replies: a missing or mistyped field is an `ApiError` to retry."""
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        raise ApiError(502, f"the API server's reply has the wrong shape: {error!r}") from error


def _is_object(value: object) -> bool:
    return _has(value, "name") or _has(value, "uid")


def _has(value: Any, *keys: str) -> bool:
    """Whether `value` is built like an object, and its metadata has text at these keys."""
    return (
        isinstance(value, dict)
        and all(isinstance(value.get(part, {}), dict) for part in ("metadata", "spec"))
        # Only a `Status` has text here, and it is never what was asked for.
        and isinstance(value.get("status", {}), dict)
        and all(isinstance(value.get("metadata", {}).get(key), str) for key in keys)
    )


def _expect(holds: bool, what: str, reply: Json) -> None:
    if not holds:
        raise ApiError(502, f"expected {what} from the API server, got {reprlib.repr(reply)}")
