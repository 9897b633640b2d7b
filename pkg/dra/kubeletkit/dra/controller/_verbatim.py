"""Changing a claim's finalizers or reservations without touching another byte of it.

The API server compares a claim's opaque parameters as bytes, and any update in JSON respaces them.
So if they were not sent compactly, as Python's are not, every such update is refused as a change to
the immutable spec or allocation. Only a round trip in protobuf keeps them as they are.
"""

import functools
from typing import Any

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
    envelope = _envelope().FromString(encoded.removeprefix(_MAGIC))
    claim = envelope.raw
    claim.metadata.resourceVersion = patch["metadata"]["resourceVersion"]
    if "status" in patch:
        del claim.status.reservedFor[:]
        for consumer in patch["status"]["reservedFor"]:
            claim.status.reservedFor.add(**consumer)
    else:
        claim.metadata.finalizers[:] = patch["metadata"]["finalizers"]
    return _MAGIC + bytes(envelope.SerializeToString())


@functools.cache
def _envelope() -> Any:
    """A message class with only the fields that lead to those two. It keeps all others."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="envelope")
    file.message_type.add(name="Envelope").field.add(name="raw", number=2, type_name="Object")
    fields = file.message_type.add(name="Object").field
    fields.add(name="metadata", number=1, type_name="Metadata")
    fields.add(name="status", number=3, type_name="Status")
    fields = file.message_type.add(name="Status").field
    fields.add(name="reservedFor", number=2, type_name="Consumer", label=field.LABEL_REPEATED)
    fields = file.message_type.add(name="Consumer").field
    for name, number in {"apiGroup": 1, "resource": 3, "name": 4, "uid": 5}.items():
        fields.add(name=name, number=number, type=field.TYPE_STRING)
    fields = file.message_type.add(name="Metadata").field
    fields.add(name="resourceVersion", number=6, type=field.TYPE_STRING)
    fields.add(name="finalizers", number=14, type=field.TYPE_STRING, label=field.LABEL_REPEATED)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Envelope"))
