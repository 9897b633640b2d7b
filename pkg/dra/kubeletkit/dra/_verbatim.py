"""Changing a claim's finalizers or status without touching another byte of it.

The API server compares a claim's opaque parameters as bytes, and any update in JSON respaces them.
So if they were not sent compactly, as Python's are not, every such update is refused as a change to
the immutable spec or allocation. Only a round trip in protobuf keeps them as they are.
"""

import json
from datetime import datetime
from typing import Any

from kubeletkit.internal.kube import ApiError, Client
from kubeletkit.internal.model import Json

_MEDIA_TYPE = "application/vnd.kubernetes.protobuf"
_MAGIC = b"k8s\0"


async def patch(client: Client, path: str, changes: Json) -> Json | None:
    """A merge patch of a claim. Returns the claim, unless protobuf was needed. Raises `ApiError`.

    `changes` has `metadata.resourceVersion`, and one of `metadata.finalizers`,
    `status.reservedFor` and `status.devices`.
    """
    try:
        return await client.patch(path, changes)
    except ApiError as error:
        if error.status != 422:
            raise
    whole = path.removesuffix("/status") if "status" in changes else path
    async with client.stream("GET", whole, accept=_MEDIA_TYPE) as answer:
        changed = patched(await answer.read(), changes)
    async with client.stream("PUT", path, changed, _MEDIA_TYPE, accept=_MEDIA_TYPE):
        return None


def patched(encoded: bytes, changes: Json) -> bytes:
    # Few claims need this, so the controller starts without protobuf.
    from kubeletkit.proto.resourceclaim.v1.api_pb2 import Envelope

    envelope = Envelope.FromString(encoded.removeprefix(_MAGIC))
    claim = envelope.raw
    claim.metadata.resourceVersion = changes["metadata"]["resourceVersion"]
    match changes:
        case {"status": {"devices": entries}}:
            # Respacing another driver's data would take the permission to speak for that driver.
            data = [device.data.raw for device in claim.status.devices if device.data.raw]
            del claim.status.devices[:]
            for entry in entries:
                claim.status.devices.add(**_device_status(entry, data))
        case {"status": {"reservedFor": consumers}}:
            del claim.status.reservedFor[:]
            for consumer in consumers:
                claim.status.reservedFor.add(**consumer)
        case _:
            claim.metadata.finalizers[:] = changes["metadata"]["finalizers"]
    return _MAGIC + envelope.SerializeToString()


def _device_status(entry: Json, stored_data: list[bytes]) -> dict[str, Any]:
    fields = dict(entry)
    fields["conditions"] = [
        each | {"lastTransitionTime": {"seconds": _seconds(each["lastTransitionTime"])}}
        for each in entry.get("conditions") or ()
    ]
    if (data := entry.get("data")) is not None:
        compact = json.dumps(data, ensure_ascii=False, separators=(",", ":")).encode()
        fields["data"] = {"raw": next((r for r in stored_data if json.loads(r) == data), compact)}
    return fields


def _seconds(time: str) -> int:
    return int(datetime.fromisoformat(time).timestamp())
