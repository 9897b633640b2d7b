"""What a driver's hooks on claims are given."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Generic

from kubeletkit.core import Quantity, UsageError
from kubeletkit.dra._attributes import Attribute
from kubeletkit.dra._status import DeviceStatus
from kubeletkit.internal.model import Json

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    ConfigT = TypeVar("ConfigT", default=Any)
else:
    from typing import TypeVar

    ConfigT = TypeVar("ConfigT")

MAX_STATE_BYTES = 2**20


@dataclass(frozen=True, eq=False)
class AllocatedDevice(Generic[ConfigT]):
    """A device that the scheduler chose for a claim.

    Attributes:
        name: the `Device.name`.
        request: the request that it satisfies; `main/sub` for one of several alternatives.
        config: the driver's `config`, filled in from the DeviceClass and the claim.
        data: the `Device.data`. It is None if the device is no longer listed, which `unprepare`
            and `detach` may meet, and on a node for a device of a network pool.
        admin_access: the claim is for monitoring or repair, and another may hold the device too.
        share_id: tells this claim's share of a `shared` device from the others.
        consumed_capacity: the size of that share.
        pool: the node's name, or that of a `NetworkPool`.
        attributes: the `Device.attributes`. On a node, those that a network pool has published.
        status: what the claim shows about the device, such as what `attach` returned.
    """

    name: str
    _: KW_ONLY
    request: str
    config: ConfigT
    data: Any = None
    admin_access: bool = False
    share_id: str | None = None
    consumed_capacity: Mapping[str, Quantity] = field(default_factory=dict)
    pool: str = ""
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    status: DeviceStatus | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Claim(Generic[ConfigT]):
    """A ResourceClaim, as far as it concerns one driver.

    Attributes:
        uid: unlike the name, it is never reused.
        devices: this driver's devices, in the order of the allocation.
        state: your notes, as JSON values, for a later `prepare` or `unprepare`, which may run in
            another process. An assignment is on disk when it returns, so note a thing before
            you make it. A change inside a stored list or dict is saved when the hook ends.
            `attach` and `detach` share notes of their own, kept in the API. There, an `async def`
            cannot wait in an assignment, so all its changes are saved when it ends.
        raw: the ResourceClaim as JSON, as it was when it was prepared or attached.
        node: this node's name. In `attach` and `detach`, the node that the allocation is limited
            to, if there is one.
    """

    namespace: str
    name: str
    uid: str
    devices: Sequence[AllocatedDevice[ConfigT]]
    state: MutableMapping[str, Any] = field(default_factory=dict)
    raw: Mapping[str, Any] = field(default_factory=dict, repr=False)
    node: str | None = None


class State(MutableMapping[str, Any]):
    """A dict that passes a copy of itself to `save` at each change."""

    def __init__(self, values: Json, save: Callable[[Json], None]) -> None:
        self._values = _copy(values)
        self._save = save

    def close(self) -> None:
        """Save for the last time. Past its hook, a write could revive an unprepared claim."""
        save, self._save = self._save, _refuse
        save(_copy(self._values))

    def __setitem__(self, key: str, value: Any) -> None:
        if not isinstance(key, str):
            raise UsageError(f"the keys of claim.state must be strings, not {key!r}")
        saved = _copy({**self._values, key: value})
        self._save(saved)
        # The hook reads back what a later process would, such as a list for a tuple.
        self._values.update(_copy({key: value}))

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def __delitem__(self, key: str) -> None:
        del self._values[key]
        self._save(_copy(self._values))

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


def _refuse(_: Json) -> None:
    raise UsageError(
        "claim.state can be changed only while prepare() or unprepare() runs, "
        "or attach() or detach()"
    )


def _copy(values: Json) -> Json:
    try:
        text = json.dumps(values, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"claim.state can hold only JSON values: {error}") from None
    if len(text) > MAX_STATE_BYTES:
        raise UsageError(f"claim.state is limited to {MAX_STATE_BYTES >> 20} MiB of JSON")
    copy: Json = json.loads(text)
    return copy
