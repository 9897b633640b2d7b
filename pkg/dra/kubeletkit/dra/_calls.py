"""What the hooks on claims have in common: their argument, and how they end."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Callable, Iterable
from typing import Any

from kubeletkit.dra import _status
from kubeletkit.dra._claim import AllocatedDevice, Claim, State
from kubeletkit.dra._config import parameters_for
from kubeletkit.dra._device import Device
from kubeletkit.internal.convert import InvalidValue
from kubeletkit.internal.hooks.call import HookCall
from kubeletkit.internal.model import Json, name, namespace, quantities, uid

_log = logging.getLogger(__name__)


def allocated(
    claim: Json,
    result: Json,
    device: Device | None,
    read_config: Callable[[Json], Any],
    status: Json | None = None,
    *,
    lenient: bool = False,
) -> AllocatedDevice:
    """`status` is what was said since `claim` was read.

    `lenient` is for undoing. Only a newer version of the driver can refuse the configuration by
    then, and that must not strand a pod.
    """
    entries = claim["status"]["allocation"]["devices"].get("config") or ()
    config = None
    with contextlib.suppress(InvalidValue) if lenient else contextlib.nullcontext():
        config = read_config(parameters_for(entries, result["driver"], result["request"]))
    shown = _status.merged(_status.stored(claim).get(_status.key_of(result), {}), status or {})
    return AllocatedDevice(
        result["device"],
        request=result["request"],
        config=config,
        data=device.data if device else None,
        admin_access=bool(result.get("adminAccess")),
        share_id=result.get("shareID"),
        consumed_capacity=quantities(result.get("consumedCapacity")),
        pool=result["pool"],
        attributes=device.attributes if device else {},
        status=_status.from_json(shown) if shown else None,
    )


def claim_of(
    raw: Json, devices: Iterable[AllocatedDevice], state: State, node: str | None
) -> Claim:
    return Claim(
        namespace=namespace(raw),
        name=name(raw),
        uid=uid(raw),
        devices=tuple(devices),
        state=state,
        raw=json.loads(json.dumps(raw)),  # Several times as fast as `deepcopy`.
        node=node,
    )


async def outcome(call: HookCall) -> Any:
    """The call's result. Even if cancelled, this ends only when the hook has."""
    try:
        return await call.result()
    except asyncio.CancelledError:
        _log.warning("stopping as soon as %s has ended", call.title)
        call.abandon()
        raise
    finally:
        while not call.ended:
            with contextlib.suppress(asyncio.CancelledError):
                await call.wait()
