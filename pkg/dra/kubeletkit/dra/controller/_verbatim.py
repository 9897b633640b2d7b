"""Changing a claim's finalizers or reservations without touching another byte of it.

The API server compares a claim's opaque parameters as bytes, and any update in JSON respaces them.
So if they were not sent compactly, as Python's are not, every such update is refused as a change to
the immutable spec or allocation. Only a round trip in protobuf keeps them as they are.
"""

from kubeletkit.internal.kube import Client
from kubeletkit.internal.model import Json

_MEDIA_TYPE = "application/vnd.kubernetes.protobuf"
_MAGIC = b"k8s\0"


async def apply(client: Client, path: str, patch: Json) -> None:
    """Do to the claim at `path` what the merge patch would. Raises `ApiError`.

    `patch` has `metadata.resourceVersion`, and `metadata.finalizers` or `status.reservedFor`.
    """
    async with client.stream("GET", path, accept=_MEDIA_TYPE) as answer:
        changed = patched(await answer.read(), patch)
    async with client.stream("PUT", path, changed, _MEDIA_TYPE, accept=_MEDIA_TYPE):
        pass


def patched(encoded: bytes, patch: Json) -> bytes:
    # Few claims need this, so the controller starts without protobuf.
    from kubeletkit.proto.resourceclaim.v1.api_pb2 import Envelope

    envelope = Envelope.FromString(encoded.removeprefix(_MAGIC))
    claim = envelope.raw
    claim.metadata.resourceVersion = patch["metadata"]["resourceVersion"]
    if "status" in patch:
        del claim.status.reservedFor[:]
        for consumer in patch["status"]["reservedFor"]:
            claim.status.reservedFor.add(**consumer)
    else:
        claim.metadata.finalizers[:] = patch["metadata"]["finalizers"]
    return _MAGIC + envelope.SerializeToString()
