"""The record of each claim that `attach` has been called for: a ConfigMap beside the Lease.

It is in the API because the next publisher may run on another node, and apart from the claim
because it has to outlive that. Every write names the version that it replaces, so a publisher that
has lost the Lease cannot overwrite its successor's work.
"""

import json
from dataclasses import dataclass, field, replace

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.convert import convert
from kubeletkit.internal.kube import ApiError, Client, url
from kubeletkit.internal.model import Json, name, uid
from kubeletkit.internal.tasks import Backoff

_LABEL = "kubeletkit.dev/attachment-of"
_VERSION = "1"


@dataclass(frozen=True)
class Attachment:
    """`attached` is false while `attach` has not succeeded, and once `detach` has begun."""

    claim: Json
    attached: bool = False
    state: Json = field(default_factory=dict)
    statuses: Json = field(default_factory=dict)
    """By a device's position among the pool's devices in the claim."""
    revision: str | None = None
    """The ConfigMap's resource version."""


class Attachments:
    """The records of one pool. `prefix` is its own, and fits in a label."""

    def __init__(self, client: Client, namespace: str, prefix: str) -> None:
        self._client = client
        self._namespace = namespace
        self._prefix = prefix

    async def uids(self) -> list[str]:
        path = url("configmaps", self._namespace)
        found = await self._client.list(path, labelSelector=f"{_LABEL}={self._prefix}")
        return [name(each).removeprefix(f"{self._prefix}-") for each in found]

    async def load(self, claim_uid: str) -> Attachment | None:
        if (found := await self._client.find(self._path(claim_uid))) is None:
            return None
        try:
            if (version := found["data"]["version"]) != _VERSION:
                raise ValueError(f"it has version {version}, and this release reads {_VERSION}")
            record = convert(Attachment, json.loads(found["data"]["attachment"]))
            uid(record.claim)
        except (KeyError, TypeError, ValueError, KubeletKitError) as error:
            raise KubeletKitError(
                f"the ConfigMap {self._namespace}/{name(found)} cannot be read: {error}. "
                "Detach by hand what was attached for this claim, then delete it"
            ) from None
        return replace(record, revision=found["metadata"]["resourceVersion"])

    async def save(self, record: Attachment) -> Attachment:
        """Outlasts an outage, since giving up would undo an `attach` that has succeeded."""
        claim_uid, content = uid(record.claim), vars(record).copy()
        metadata = {
            "name": f"{self._prefix}-{claim_uid}",
            "labels": {_LABEL: self._prefix},
            "resourceVersion": content.pop("revision"),
        }
        data = {"version": _VERSION, "attachment": json.dumps(content)}
        body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}
        backoff, unsure = Backoff(0.1, 5.0), False
        while True:
            try:
                if unsure:  # The last try may have been stored.
                    found = await self.load(claim_uid)
                    if found and replace(found, revision=record.revision) == record:
                        return found
                if record.revision:
                    stored = await self._client.replace(self._path(claim_uid), body)
                else:
                    stored = await self._client.create(url("configmaps", self._namespace), body)
                return replace(record, revision=stored["metadata"]["resourceVersion"])
            except ApiError as error:
                if not error.transient:
                    raise
                unsure = True
                await backoff.sleep(at_least=error.retry_after or 0)

    async def remove(self, record: Attachment) -> None:
        options = {"preconditions": {"resourceVersion": record.revision}}
        await self._client.delete(self._path(uid(record.claim)), options)

    def _path(self, claim_uid: str) -> str:
        return url("configmaps", self._namespace, f"{self._prefix}-{claim_uid}")
