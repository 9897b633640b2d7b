"""Changing a claim's finalizers or reservations without touching another byte of it.

The API server compares a claim's opaque parameters as bytes, and any update in JSON respaces them.
So if they were not sent compactly, as Python's are not, every such update is refused as a change to
the immutable spec or allocation. Only a round trip in protobuf keeps them as they are.
"""

import functools
from typing import Any

import aiohttp

from kubeletkit.core._kube import ApiError, Credentials, Unreachable
from kubeletkit.core._model import Json

_MEDIA_TYPE = "application/vnd.kubernetes.protobuf"
_MAGIC = b"k8s\0"


async def apply(credentials: Credentials, path: str, patch: Json) -> None:
    """Do to the claim at `path` what the merge patch would. Raises `ApiError`.

    `patch` has `metadata.resourceVersion`, and `metadata.finalizers` or `status.reservedFor`.
    """
    headers = {"Accept": _MEDIA_TYPE, "Content-Type": _MEDIA_TYPE}
    if authorization := await credentials.authorization():
        headers["Authorization"] = authorization
    try:
        async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:
            send = functools.partial(
                session.request,
                url=credentials.server.rstrip("/") + path,
                ssl=credentials.tls,
                proxy=credentials.proxy,
                server_hostname=credentials.server_name,
            )
            async with send("GET") as answer:
                changed = patched(await answer.read(), patch)
            async with send("PUT", data=changed):
                pass
    except aiohttp.ClientResponseError as error:
        raise ApiError(error.status, f"cannot update the claim: {error.message}") from error
    except (aiohttp.ClientError, TimeoutError) as error:
        raise Unreachable(0, f"cannot update the claim: {error}") from error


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
