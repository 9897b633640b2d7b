"""Publishes one pod's status, so that a slow API server never holds up its containers."""

import asyncio
import logging
from collections.abc import Callable

from kubeletkit.internal.kube import ApiError, Client, expected_shape, timestamp, url
from kubeletkit.internal.model import Json, name, namespace, uid
from kubeletkit.internal.tasks import Backoff, Signal
from kubeletkit.node._pods.status import status_patch

log = logging.getLogger(__name__)


class StatusManager:
    """Sends what `status()` returns whenever it is asked to and that has changed."""

    def __init__(self, client: Client, pod: Json, status: Callable[[], Json]) -> None:
        self._client = client
        self._path = url("pods", namespace(pod), name(pod))
        self._uid = uid(pod)
        self._status = status
        self._published: Json = pod.get("status") or {}
        self._sent: Json | None = None
        self._due = Signal()
        self._turn = asyncio.Lock()

    def soon(self) -> None:
        self._due.set()

    def observe(self, pod: Json) -> None:
        """Repair the status if another writer, such as the node controller, changed readiness."""
        if self._sent and _ready(pod.get("status") or {}) != _ready(self._sent):
            self._published, self._sent = {}, None
            self.soon()

    async def run(self) -> None:
        """Runs until cancelled."""
        while True:
            await self._due.wait()
            await self.flush()

    async def flush(self) -> None:
        """Return once the API server has the present status, or no longer has the pod."""
        backoff = Backoff(most=2.0)
        async with self._turn:
            while True:
                try:
                    with expected_shape():
                        return await self._send()
                except ApiError as error:
                    # A UID that does not match is a conflict or invalid, by server version.
                    if error.status in (404, 409) or "metadata.uid" in error.message:
                        return None
                    log.warning("cannot update %s: %s", self._path, error)
                    if error.status == 422:
                        return None
                    await backoff.sleep(at_least=error.retry_after or 0)

    async def _send(self) -> None:
        status = self._status()
        if status == self._sent:
            return
        # After a lost reply, the server may hold any earlier attempt.
        if not self._published:
            self._published = (await self._client.get(self._path))["status"]
        published, self._published, self._sent = self._published, {}, None
        if patch := status_patch(published, status, timestamp()):
            body = {"metadata": {"uid": self._uid}, "status": patch}
            pod = await self._client.patch(f"{self._path}/status", body, "strategic")
            published = pod["status"]
        self._published, self._sent = published, status


def _ready(status: Json) -> str | None:
    conditions = status.get("conditions") or ()
    return next((each["status"] for each in conditions if each["type"] == "Ready"), None)
