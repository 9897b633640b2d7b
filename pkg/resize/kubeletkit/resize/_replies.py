"""Checks what a resize reads from a reply. A wrong shape is a transient `ApiError`."""

from kubeletkit.internal.kube import ApiError, expected_shape
from kubeletkit.internal.model import Json
from kubeletkit.resize._sizes import generation_of
from kubeletkit.resize._verdict import verdict
from kubeletkit.resize._views import views


def checked_pod(reply: Json) -> Json:
    """Returns the reply, having read its identity, its sizes and its conditions."""
    with expected_shape():
        for key in ("name", "uid"):
            metadata_text(reply, key)
        try:
            views(reply, pod_level=True)
            verdict(reply, generation_of(reply))
        except ValueError as error:  # It would otherwise pass for the caller's mistake.
            raise ApiError(502, f"the API server's reply is not a valid pod: {error}") from error
    return reply


def metadata_text(reply: Json, key: str) -> str:
    with expected_shape():
        text = reply["metadata"][key]
        if not isinstance(text, str) or not text:
            raise KeyError(key)
    return text
