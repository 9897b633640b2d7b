"""The class that authors extend for the devices of a node."""

from collections.abc import Collection, Mapping
from typing import Generic, TypeAlias

from kubeletkit.core import UsageError
from kubeletkit.dra._claim import AllocatedDevice, Claim, ConfigT
from kubeletkit.dra._config import config_reader
from kubeletkit.dra._provider import Provider, Result, overrides
from kubeletkit.dra._status import DeviceStatus
from kubeletkit.dra.names import check_subdomain
from kubeletkit.internal.cdi import ContainerEdits

_Prepared: TypeAlias = ContainerEdits | DeviceStatus | tuple[ContainerEdits, DeviceStatus] | str


class Driver(Provider, Generic[ConfigT]):
    """A DRA driver. Set `name`, and write `devices`, `prepare` and perhaps `unprepare`.

    Each hook may be an `async def`, or a plain `def`, which runs in a thread and may block.
    """

    name: str
    """What DeviceClasses select, such as "widgets.example.com"."""

    config: type | None = None
    """A dataclass for the opaque configuration, `dict` for plain JSON, or None to refuse any."""

    serialize: bool = True
    """Whether `prepare` and `unprepare` run for one claim at a time, across all instances.

    If false, only the calls for one and the same claim wait for each other.
    """

    network_pools: Collection[str] = ()
    """The names of the `NetworkPool`s whose devices `prepare` gets too, or patterns like "rack-*".

    A driver that has some needs no `devices` of its own.
    """

    metadata_files: bool = False
    """Whether a container gets a file with its devices' attributes and network data."""

    def prepare(
        self, claim: Claim[ConfigT]
    ) -> Result[
        Mapping[AllocatedDevice[ConfigT], _Prepared]
        | Mapping[AllocatedDevice[ConfigT] | Claim[ConfigT], _Prepared]
        | ContainerEdits
        | None
    ]:
        """Make `claim.devices` ready, and return what each of them adds to a container.

        Edits for the claim as a whole go under the key `claim`, or are returned alone. A container
        gets them once, whichever of the devices it uses. To show a device's status on the claim,
        give `(edits, DeviceStatus(...))` for it, or the status alone. For a device that a CDI file
        of your own defines, give its CDI name, such as "example.com/gpu=0".

        Called before the first pod that uses the claim starts on this node. By then the claim's
        UID is checked, its configuration is valid, and `devices` lists all its devices. No other
        claim holds them, or the counters that they need, unless they are shared or the access is
        administrative. It is not repeated for more pods or after a restart. It is repeated after a
        reboot, with `claim.state` as you left it.

        Raising fails this claim alone. The text goes to the pod's events, and the kubelet tries
        again later, as it does after 45 seconds without an answer. If a first call raises or the
        process dies in it, `unprepare` is called before the next.
        """
        return None

    def unprepare(self, claim: Claim[ConfigT]) -> Result[None]:
        """Optional: undo `prepare`.

        Called after the claim's last pod on this node has stopped, perhaps in another process
        than `prepare`, and perhaps when the claim is gone from the API. It is also called after a
        `prepare` or an `unprepare` that got only halfway, so expect things to be missing. And it
        is called for a claim that the kubelet has forgotten: see `orphan_delay` of `serve`.

        Raising keeps the pod from being deleted, and the kubelet tries again later.
        """
        return None


def check_driver(driver: Driver) -> None:
    kind = type(driver).__name__
    if not hasattr(driver, "name"):
        raise UsageError(f'{kind} needs a name: set name = "widgets.example.com"')
    check_subdomain("the driver name", driver.name, 63)
    pools = driver.network_pools
    if isinstance(pools, str) or not (
        isinstance(pools, Collection) and all(isinstance(pool, str) for pool in pools)
    ):
        raise UsageError(f'{kind}: network_pools must be a list of names, such as ["fabric"]')
    if not (pools or overrides(driver, Driver, "devices")):
        raise UsageError(f"{kind} needs a devices() method that yields its list of devices")
    config_reader(driver.config)
