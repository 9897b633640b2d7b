"""What a test asks of a driver, and what it gets back."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from kubeletkit.core import Quantity, UsageError
from kubeletkit.dra import ContainerEdits, DeviceNode, DeviceStatus, Mount
from kubeletkit.dra.embedded import statuses
from kubeletkit.dra.names import check_label
from kubeletkit.internal.cdi.files import resolve
from kubeletkit.internal.model import Json, name, uid

NODE = "test-node"


@dataclass(frozen=True)
class Request:
    """One request of a claim, such as `Request("train", ["gpu-0", "gpu-1"])`.

    Attributes:
        name: what a container names to get just these devices; `main/sub` for an alternative.
        devices: their names, as keys of `Kubelet.devices`.
        config: opaque parameters for this request alone, over those of the claim.
        capacity: the amounts that it asks of each device, such as `{"memory": "8Gi"}`.
        admin_access: it takes nothing from other claims, and may have a device that one holds.
        tolerate: whether it tolerates every taint, and so may have an unhealthy device.
    """

    name: str
    devices: Sequence[str]
    _: KW_ONLY
    config: Mapping[str, Any] | None = None
    capacity: Mapping[str, Quantity | str | int] = field(default_factory=dict)
    admin_access: bool = False
    tolerate: bool = False

    def __post_init__(self) -> None:
        for part in str(self.name).split("/", 1):
            check_label("the request name", part)
        devices = [self.devices] if isinstance(self.devices, str) else self.devices
        if not (isinstance(devices, Sequence) and devices):
            raise UsageError(f"request {self.name}: needs a list of one or more device names")
        if wrong := [device for device in devices if not isinstance(device, str)]:
            raise UsageError(f"give each device by its name, not as {wrong[0]!r:.80}")
        object.__setattr__(self, "devices", tuple(devices))


class AllocatedClaim:
    """A claim that `prepare` or `attach` has made. What it shows is current, not a copy.

    Attributes:
        name: as the hooks see it in `claim.name`.
        uid: as in `claim.uid`.
        driver: the driver's name.
    """

    def __init__(self, raw: Json, driver: str, cdi: Path) -> None:
        self.name = name(raw)
        self.uid = uid(raw)
        self.driver = driver
        self.raw = raw
        """The ResourceClaim as JSON."""
        self._cdi = cdi
        self._prepared: list[tuple[Json, list[str]]] | None = None

    def __repr__(self) -> str:
        return f"<claim {self.name} of {self.driver}>"

    def container(self, request: str | None = None) -> ContainerEdits:
        """What a container would get if it started now, having named `request` or the claim."""
        if self._prepared is None:
            raise UsageError(f"the claim {self.name} is not prepared")
        by_request: dict[str, list[str]] = {}
        for result, cdi_names in self._prepared:
            by_request.setdefault(result["request"].partition("/")[0], []).extend(cdi_names)
        if request not in (None, *by_request):
            raise UsageError(
                f"{self.name} has no request {request!r}, only {', '.join(by_request)}"
            )
        names = (n for key, names in by_request.items() if request in (None, key) for n in names)
        return resolve(names, [self._cdi])

    @property
    def env(self) -> Mapping[str, str]:
        """The variables of `container()`."""
        return dict(self.container().env)

    @property
    def mounts(self) -> Sequence[Mount]:
        """The mounts of `container()`."""
        return list(self.container().mounts)

    @property
    def device_nodes(self) -> Sequence[DeviceNode]:
        """The device nodes of `container()`."""
        return list(self.container().device_nodes)

    @property
    def status(self) -> Mapping[str, DeviceStatus]:
        """What the claim's status shows, for each device that has any."""
        return {key_of(pool, device): status for pool, device, status in statuses(self.raw)}


def key_of(pool: str, device: str) -> str:
    """What a test calls a device."""
    return device if pool == NODE else f"{pool}/{device}"
