"""The gRPC services that a kubelet calls on a driver."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, TypeVar

import grpc

from kubeletkit.core._errors import KubeletKitError
from kubeletkit.core._hooks import stray_cancellation_fails
from kubeletkit.core._rpc import Context
from kubeletkit.core._tasks import Tasks
from kubeletkit.dra._inventory import Inventory
from kubeletkit.dra._preparer import Prepared, Preparer
from kubeletkit.dra._protocol import DRA_SERVICES, HEALTH_SERVICES
from kubeletkit.proto.dra.v1 import api_pb2
from kubeletkit.proto.dra_health.v1 import api_pb2 as health_pb2

T = TypeVar("T")

_log = logging.getLogger(__name__)

# A kubelet forgets a device's health unless it hears of it again in time.
_HEALTH_TIMEOUT = 30
_HEALTH_PERIOD = 5.0
_MAX_TEXT = 1024


class Services:
    """Answers for every version at once. `calls` counts claims by operation and outcome."""

    def __init__(self, preparer: Preparer, inventory: Inventory, pool: str, tasks: Tasks) -> None:
        self.calls: Counter[tuple[str, str]] = Counter()
        self._preparer = preparer
        self._inventory = inventory
        self._pool = pool
        self._tasks = tasks
        self._in_flight: set[asyncio.Task[Any]] = set()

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

    async def drain(self, seconds: float) -> None:
        """Wait for the hooks that are running, for `seconds` at most."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._in_flight:
                    await asyncio.wait(self._in_flight)

    async def _prepare(
        self, request: api_pb2.NodePrepareResourcesRequest, context: Context
    ) -> api_pb2.NodePrepareResourcesResponse:
        outcomes = await self._each(
            "prepare", request.claims, lambda c: self._preparer.prepare(c.namespace, c.name, c.uid)
        )
        return api_pb2.NodePrepareResourcesResponse(
            claims={
                uid: api_pb2.NodePrepareResourceResponse(
                    devices=map(_device, prepared or ()), error=error
                )
                for uid, (prepared, error) in outcomes.items()
            }
        )

    async def _unprepare(
        self, request: api_pb2.NodeUnprepareResourcesRequest, context: Context
    ) -> api_pb2.NodeUnprepareResourcesResponse:
        outcomes = await self._each(
            "unprepare", request.claims, lambda claim: self._preparer.unprepare(claim.uid)
        )
        return api_pb2.NodeUnprepareResourcesResponse(
            claims={
                uid: api_pb2.NodeUnprepareResourceResponse(error=error)
                for uid, (_, error) in outcomes.items()
            }
        )

    async def _each(
        self,
        operation: str,
        claims: Iterable[api_pb2.Claim],
        work: Callable[[api_pb2.Claim], Awaitable[T]],
    ) -> dict[str, tuple[T | None, str]]:
        """Each claim's result or error, by UID."""

        async def attempt(claim: api_pb2.Claim) -> tuple[T | None, str]:
            try:
                with stray_cancellation_fails():
                    result = await work(claim)
            except Exception as error:
                expected = isinstance(error, KubeletKitError)
                text = _text(str(error) if expected else f"{type(error).__name__}: {error}")
                where = f"{claim.namespace}/{claim.name}"
                _log.error("cannot %s %r: %s", operation, where, text, exc_info=not expected)
                self.calls[operation, "error"] += 1
                return None, text or "no reason given"
            self.calls[operation, "ok"] += 1
            return result, ""

        # In tasks of their own: a kubelet that hangs up must not interrupt a hook halfway.
        attempts = {claim.uid: self._tasks.spawn(attempt(claim)) for claim in claims}
        for task in attempts.values():
            self._in_flight.add(task)
            task.add_done_callback(self._in_flight.discard)
        return {uid: await asyncio.shield(task) for uid, task in attempts.items()}

    async def _watch(
        self, request: health_pb2.NodeWatchResourcesRequest, context: Context
    ) -> AsyncIterator[health_pb2.NodeWatchResourcesResponse]:
        async for devices in self._inventory.follow(_HEALTH_PERIOD):
            yield health_pb2.NodeWatchResourcesResponse(
                devices=(
                    health_pb2.DeviceHealth(
                        device=health_pb2.DeviceIdentifier(
                            pool_name=self._pool, device_name=device.name
                        ),
                        health=health_pb2.HEALTHY if device.healthy else health_pb2.UNHEALTHY,
                        last_updated_time=int(time.time()),
                        health_check_timeout_seconds=_HEALTH_TIMEOUT,
                        message=_text(device.message),
                    )
                    for device in devices
                )
            )


def _device(prepared: Prepared) -> api_pb2.Device:
    result = prepared.result
    return api_pb2.Device(
        # A container can name only a main request, never one of its alternatives.
        request_names=[result["request"].partition("/")[0]],
        pool_name=result["pool"],
        device_name=result["device"],
        cdi_device_ids=prepared.cdi_names,
        share_id=result.get("shareID"),
    )


def _text(text: str) -> str:
    """Short enough for an event, and free of what protobuf refuses to encode."""
    return text[:_MAX_TEXT].encode(errors="backslashreplace").decode()
