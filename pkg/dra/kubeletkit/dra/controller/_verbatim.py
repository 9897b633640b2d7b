"""Removing a finalizer without touching another byte of the object.

The API server compares a claim's opaque parameters as bytes, and any update in JSON respaces them.
So if they were not sent compactly, as Python's are not, every such update is refused as a change to
the immutable spec. Only a round trip in protobuf keeps them as they are.
"""

import functools
from typing import Any

import aiohttp

from kubeletkit.core._kube import ApiError, Credentials, Unreachable

_MEDIA_TYPE = "application/vnd.kubernetes.protobuf"
_MAGIC = b"k8s\0"


async def remove_finalizer(
    credentials: Credentials, path: str, version: str, finalizer: str
) -> None:
    """Update the object at `path`, if it still has this resource version. Raises `ApiError`."""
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
                changed = without_finalizer(await answer.read(), version, finalizer)
            async with send("PUT", data=changed):
                pass
    except aiohttp.ClientResponseError as error:
        raise ApiError(error.status, f"cannot remove {finalizer}: {error.message}") from error
    except (aiohttp.ClientError, TimeoutError) as error:
        raise Unreachable(0, f"cannot remove {finalizer}: {error}") from error


def without_finalizer(encoded: bytes, version: str, finalizer: str) -> bytes:
    envelope = _envelope().FromString(encoded.removeprefix(_MAGIC))
    metadata = envelope.raw.metadata
    metadata.finalizers[:] = [each for each in metadata.finalizers if each != finalizer]
    metadata.resourceVersion = version
    return _MAGIC + bytes(envelope.SerializeToString())


@functools.cache
def _envelope() -> Any:
    """A message class with only the fields on the way to the finalizers. It keeps all others."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="envelope")
    file.message_type.add(name="Envelope").field.add(name="raw", number=2, type_name="Object")
    file.message_type.add(name="Object").field.add(name="metadata", number=1, type_name="Metadata")
    fields = file.message_type.add(name="Metadata").field
    fields.add(name="resourceVersion", number=6, type=field.TYPE_STRING)
    fields.add(name="finalizers", number=14, type=field.TYPE_STRING, label=field.LABEL_REPEATED)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Envelope"))
