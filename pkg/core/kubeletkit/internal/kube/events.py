"""Events: what `kubectl describe` shows under an object."""

import asyncio
import logging
import time
from collections import OrderedDict

from kubeletkit.internal.kube.client import Client, url
from kubeletkit.internal.kube.errors import ApiError
from kubeletkit.internal.kube.json import timestamp
from kubeletkit.internal.model import Json, name, namespace, uid
from kubeletkit.internal.tasks import Backoff

log = logging.getLogger(__name__)

_QUEUED = 4096
_REMEMBERED = 1024


class Events:
    """Sends events in the background while `run` runs. A repeat raises the first one's count.

    Events are best effort: in a long outage, those beyond the first 4096 are only logged.
    """

    def __init__(self, client: Client, component: str, host: str = "") -> None:
        self._client = client
        self._source = {"component": component, "host": host}
        self._queue: asyncio.Queue[Json] = asyncio.Queue(_QUEUED)
        self._sent: OrderedDict[tuple[str, ...], tuple[str, int]] = OrderedDict()

    def emit(
        self,
        obj: Json,
        event_type: str,
        reason: str,
        message: str,
        *,
        kind: str = "Pod",
        api: str = "v1",
        field_path: str = "",
    ) -> None:
        """Queue an event about `obj`. Objects from a list do not name their kind, so we do."""
        level = logging.WARNING if event_type == "Warning" else logging.INFO
        log.log(level, "%s %s/%s: %s: %s", kind, namespace(obj), name(obj), reason, message)
        if self._queue.full():
            return
        now = timestamp()
        self._queue.put_nowait(
            {
                "metadata": {
                    "name": f"{name(obj)[:230].rstrip('.-')}.{time.time_ns():x}",
                    "namespace": namespace(obj),
                },
                "involvedObject": {
                    "apiVersion": api,
                    "kind": kind,
                    "namespace": obj["metadata"].get("namespace"),
                    "name": name(obj),
                    "uid": uid(obj),
                    "fieldPath": field_path,
                },
                "type": event_type,
                "reason": reason,
                "message": message,
                "source": self._source,
                "firstTimestamp": now,
                "lastTimestamp": now,
                "count": 1,
            }
        )

    async def run(self) -> None:
        while True:
            await self._deliver(await self._queue.get())

    async def _deliver(self, event: Json) -> None:
        backoff = Backoff(most=10.0)
        while True:
            try:
                return await self._send(event)
            except ApiError as error:
                log.debug("event not recorded: %s", error)
                if not error.transient:
                    return None
                await backoff.sleep(at_least=error.retry_after or 0)

    async def _send(self, event: Json) -> None:
        about = event["involvedObject"]
        key = (about["uid"], about["fieldPath"], event["reason"], event["message"])
        event_name, count = self._sent.get(key, (name(event), 0))
        try:
            if count:
                repeat = {"count": count + 1, "lastTimestamp": event["lastTimestamp"]}
                await self._client.patch(url("events", namespace(event), event_name), repeat)
            else:
                await self._client.create(url("events", namespace(event)), event)
        except ApiError as error:
            if error.status != 404 or not count:
                raise
            del self._sent[key]  # The first one has expired.
            await self._send(event)
            return
        self._sent[key] = (event_name, count + 1)
        self._sent.move_to_end(key)
        if len(self._sent) > _REMEMBERED:
            self._sent.popitem(last=False)
