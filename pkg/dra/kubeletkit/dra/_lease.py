"""One writer at a time, chosen by a Lease, under the rules of Kubernetes' own leader election.

No clock is compared with another's. A candidate takes over once it has seen the Lease unchanged for
its duration, and the holder gives up when it has not renewed it for two thirds of that. Candidates
watch the Lease, so only the holder sends requests.
"""

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any

from kubeletkit.internal.kube import ApiError, Client, Informer, expected_shape, timestamp, url
from kubeletkit.internal.model import Json
from kubeletkit.internal.tasks import Backoff, Signal, Tasks

_log = logging.getLogger(__name__)

_API = "coordination.k8s.io/v1"
_RELEASE_SECONDS = 2.0


class Lease:
    def __init__(self, client: Client, namespace: str, name: str, seconds: int) -> None:
        self._client = client
        self._name = name
        self._title = f"the Lease {namespace}/{name}"
        self._collection = url("leases", namespace, api=_API)
        self._path = url("leases", namespace, name, api=_API)
        self._seconds = seconds
        self._identity = f"{socket.gethostname()}_{os.urandom(6).hex()}"
        self._informer = Informer(
            client, self._collection, self._observe, fieldSelector=f"metadata.name={name}"
        )
        self._changed = Signal()
        self._theirs_until = 0.0
        self._ours_until = 0.0
        self._error: ApiError | None = None

    @property
    def held(self) -> bool:
        return time.monotonic() < self._ours_until

    @property
    def problem(self) -> str | None:
        for error in (self._error, self._informer.error):
            if error and not error.transient and error.status != 409:
                return f"the API server refuses {self._title}: {error}"
        return None

    async def run(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `work` whenever the Lease is ours, and cancel it when it is not."""
        async with Tasks() as tasks:
            tasks.spawn(self._informer.run())
            await self._informer.synced.wait()
            while True:
                lease = await self._acquire()
                _log.info("holding %s", self._title)
                try:
                    # The work ends first, so the Lease is renewed while a hook holds that up.
                    async with Tasks() as renewal, Tasks() as term:
                        term.spawn(work())
                        await asyncio.wait([renewal.spawn(self._keep(lease))])
                finally:
                    self._ours_until = 0.0
                    await self._release()

    def _observe(self, old: Json | None, new: Json | None) -> None:
        # The holder of a deleted Lease goes on until its next renewal.
        spec = (new or old or {}).get("spec") or {}
        taken = spec.get("holderIdentity") not in (None, "", self._identity)
        seconds = spec.get("leaseDurationSeconds") or self._seconds
        self._theirs_until = time.monotonic() + seconds if taken else 0.0
        self._changed.set()

    async def _acquire(self) -> Json:
        backoff = Backoff(0.1, self._seconds)
        while True:
            if (wait := self._theirs_until - time.monotonic()) > 0:
                await self._changed.wait(wait)
                continue
            try:
                return await self._write(next(iter(self._informer.objects.values()), None))
            except ApiError as error:
                self._error = error
                if error.status != 409:
                    _log.warning("cannot take %s: %s", self._title, error)
                await backoff.sleep(at_least=error.retry_after or 0)

    async def _keep(self, lease: Json | None) -> None:
        """Returns when the Lease is lost."""
        cause: object = "the API server does not answer"
        with contextlib.suppress(TimeoutError):
            while True:
                async with asyncio.timeout(self._ours_until - time.monotonic()):
                    await asyncio.sleep(self._seconds / (5 if lease else 15))
                    try:
                        # After a failure, the last write may have been stored all the same.
                        if not self._is_ours(lease := lease or await self._client.find(self._path)):
                            cause = "it was taken or deleted"
                            break
                        lease = await self._write(lease)
                    except ApiError as error:
                        lease, cause = None, error
        self._ours_until = 0.0
        _log.warning("lost %s: %s", self._title, cause)

    async def _write(self, lease: Json | None) -> Json:
        began, now = time.monotonic(), timestamp(micro=True)
        with expected_shape():
            spec = (lease or {}).get("spec") or {}
            if not self._is_ours(lease):
                transitions = spec.get("leaseTransitions", -1) + 1
                spec = {"acquireTime": now, "leaseTransitions": transitions}
            ours = {"holderIdentity": self._identity, "leaseDurationSeconds": self._seconds}
            body = {"apiVersion": _API, "kind": "Lease", "spec": spec | ours | {"renewTime": now}}
        if lease:
            stored = await self._client.replace(self._path, lease | body)
        else:
            metadata = {"metadata": {"name": self._name}}
            stored = await self._client.create(self._collection, body | metadata)
        self._ours_until, self._error = began + self._seconds * 2 / 3, None
        return stored

    async def _release(self) -> None:
        """Spares the next holder the wait."""
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_RELEASE_SECONDS):
                if (lease := await self._client.find(self._path)) and self._is_ours(lease):
                    lease["spec"]["holderIdentity"] = ""
                    await self._client.replace(self._path, lease)

    def _is_ours(self, lease: Json | None) -> bool:
        return ((lease or {}).get("spec") or {}).get("holderIdentity") == self._identity
