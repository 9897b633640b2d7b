"""The gRPC services that a kubelet calls on a driver."""

import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any

import grpc

from kubeletkit.dra._attempts import Attempts
from kubeletkit.dra._device import Device
from kubeletkit.dra._inventory import Inventory
from kubeletkit.dra._ownership import StillHeld
from kubeletkit.dra._preparer import Preparer
from kubeletkit.dra.protocol import DRA_SERVICES, HEALTH_SERVICES
from kubeletkit.internal.hooks import clip
from kubeletkit.internal.model import Json
from kubeletkit.internal.rpc import MAX_MESSAGE, Context
from kubeletkit.proto.dra.v1 import api_pb2
from kubeletkit.proto.dra_health.v1 import api_pb2 as health_pb2

# A kubelet forgets a device's health unless it hears of it again in time.
_HEALTH_TIMEOUT = 30
_HEALTH_PERIOD = 5.0
# Short enough for an event, and for a pod's status.
_MAX_TEXT = 1024
_MIN_TEXT = 32
# What protobuf adds to an entry at most: the tags and lengths of the entry and of its text.
_FRAMING = 16
_TOO_LARGE = f"the reply would pass gRPC's limit of {MAX_MESSAGE >> 20} MiB: use fewer claims"


class Services:
    """Answers for every version at once. `on_held` gets the claims that are in another's way."""

    def __init__(
        self,
        preparer: Preparer,
        attempts: Attempts,
        inventory: Inventory,
        pool: str,
        on_held: Callable[[set[str]], None],
    ) -> None:
        self._preparer = preparer
        self._attempts = attempts
        self._inventory = inventory
        self._pool = pool
        self._on_held = on_held

    def add_to(self, server: grpc.aio.Server) -> None:
        claims: dict[str, Any] = {
            "NodePrepareResources": grpc.unary_unary_rpc_method_handler(
                self._prepare,
                api_pb2.NodePrepareResourcesRequest.FromString,
                api_pb2.NodePrepareResourcesResponse.SerializeToString,
            ),
            "NodeUnprepareResources": grpc.unary_unary_rpc_method_handler(
                self._unprepare,
                api_pb2.NodeUnprepareResourcesRequest.FromString,
                api_pb2.NodeUnprepareResourcesResponse.SerializeToString,
            ),
        }
        health: dict[str, Any] = {
            "NodeWatchResources": grpc.unary_stream_rpc_method_handler(
                self._watch,
                health_pb2.NodeWatchResourcesRequest.FromString,
                health_pb2.NodeWatchResourcesResponse.SerializeToString,
            )
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(name, claims) for name in DRA_SERVICES.values()]
            + [grpc.method_handlers_generic_handler(name, health) for name in HEALTH_SERVICES]
        )

    async def _prepare(
        self, request: api_pb2.NodePrepareResourcesRequest, context: Context
    ) -> api_pb2.NodePrepareResourcesResponse:
        async def prepare(claim: api_pb2.Claim) -> list[tuple[Json, list[str]]]:
            try:
                return await self._preparer.prepare(claim.namespace, claim.name, claim.uid)
            except StillHeld as refusal:
                self._on_held(refusal.holders)
                raise

        reply = api_pb2.NodePrepareResourcesResponse()
        outcomes = await self._attempts.run("prepare", request.claims, prepare)
        for uid, (prepared, error) in outcomes.items():
            reply.claims[uid].error = error
            reply.claims[uid].devices.extend(_device(*each) for each in prepared or ())
        await _fit(reply, context)
        return reply

    async def _unprepare(
        self, request: api_pb2.NodeUnprepareResourcesRequest, context: Context
    ) -> api_pb2.NodeUnprepareResourcesResponse:
        reply = api_pb2.NodeUnprepareResourcesResponse()
        outcomes = await self._attempts.run(
            "unprepare", request.claims, lambda claim: self._preparer.unprepare(claim.uid)
        )
        for uid, (_, error) in outcomes.items():
            reply.claims[uid].error = error
        await _fit(reply, context)
        return reply

    async def _watch(
        self, request: health_pb2.NodeWatchResourcesRequest, context: Context
    ) -> AsyncIterator[health_pb2.NodeWatchResourcesResponse]:
        async for devices in self._inventory.follow(_HEALTH_PERIOD):
            for report in health_reports(self._pool, devices):
                yield report


def health_reports(
    pool: str, devices: Sequence[Device]
) -> Iterator[health_pb2.NodeWatchResourcesResponse]:
    """One message, with texts cut to fit, unless the devices are too many even so.

    A kubelet keeps the health of a device that a message leaves out, until it expires.
    """
    entries = [
        health_pb2.DeviceHealth(
            device=health_pb2.DeviceIdentifier(pool_name=pool, device_name=device.name),
            health=health_pb2.HEALTHY if device.healthy else health_pb2.UNHEALTHY,
            last_updated_time=int(time.time()),
            health_check_timeout_seconds=_HEALTH_TIMEOUT,
        )
        for device in devices
    ]
    bare = sum(entry.ByteSize() + _FRAMING for entry in entries)
    share = _share(MAX_MESSAGE - bare, sum(bool(device.message) for device in devices))
    report, size = health_pb2.NodeWatchResourcesResponse(), 0
    for entry, device in zip(entries, devices, strict=True):
        needs = entry.ByteSize() + _FRAMING
        entry.message = clip(device.message, share)
        needs += len(entry.message.encode())
        if size + needs > MAX_MESSAGE:
            yield report
            report, size = health_pb2.NodeWatchResourcesResponse(), 0
        report.devices.append(entry)
        size += needs
    yield report


async def _fit(
    reply: api_pb2.NodePrepareResourcesResponse | api_pb2.NodeUnprepareResourcesResponse,
    context: Context,
) -> None:
    """Cut the errors in `reply` so that it can be sent, or else fail the call with the reason."""
    errors = {uid: result.error for uid, result in reply.claims.items() if result.error}
    for uid in errors:
        reply.claims[uid].error = ""
    share = _share(MAX_MESSAGE - reply.ByteSize() - _FRAMING * len(errors), len(errors))
    for uid, error in errors.items():
        reply.claims[uid].error = clip(error, share)
    if reply.ByteSize() > MAX_MESSAGE:
        await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, _TOO_LARGE)


def _share(room: int, texts: int) -> int:
    """The bytes that each of several texts may have."""
    return max(_MIN_TEXT, min(_MAX_TEXT, room // max(texts, 1)))


def _device(result: Json, cdi_names: list[str]) -> api_pb2.Device:
    return api_pb2.Device(
        # A container can name only a main request, never one of its alternatives.
        request_names=[result["request"].partition("/")[0]],
        pool_name=result["pool"],
        device_name=result["device"],
        cdi_device_ids=cdi_names,
        share_id=result.get("shareID"),
    )
