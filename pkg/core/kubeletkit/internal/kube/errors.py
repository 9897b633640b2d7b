"""The ways in which a request fails."""

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.model import Json


class ApiError(KubeletKitError):
    """The API server refused a request. `body` is its `Status` object, if it sent one.

    `retry_after` is how many seconds the server asked us to wait, or None.
    """

    def __init__(
        self, status: int, message: str, body: Json | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.body = body or {}
        self.reason = str(self.body.get("reason", ""))
        details = self.body.get("details")
        if retry_after is None and isinstance(details, dict):
            retry_after = seconds(details.get("retryAfterSeconds"))
        self.retry_after: float | None = retry_after

    @property
    def transient(self) -> bool:
        """Whether the same request may succeed later."""
        return self.status in (0, 429) or self.status >= 500


class Unreachable(ApiError):
    """No answer came, so the request may or may not have taken effect. `status` is 0."""


def seconds(value: object) -> float | None:
    """A delay that the server asks for. As in client-go, only a whole number counts."""
    return float(str(value)) if str(value).isdecimal() else None
