"""The class that authors extend for devices that belong to no node."""

from collections.abc import Mapping
from typing import Generic

from kubeletkit.dra._claim import AllocatedDevice, Claim, ConfigT
from kubeletkit.dra._provider import Provider, Result
from kubeletkit.dra._status import DeviceStatus


class NetworkPool(Provider, Generic[ConfigT]):
    """Devices that many nodes can reach. Set `driver` and `name`, and write `devices`.

    Run any number of copies, anywhere in the cluster. One at a time holds the pool's Lease, and
    only there do `devices`, `attach` and `detach` run. On each node, a `Driver` that has the pool
    in its `network_pools` prepares the devices.

    Each hook may be an `async def`, or a plain `def`, which runs in a thread and may block.
    """

    driver: str
    """The `name` of that `Driver`."""

    name: str
    """A DNS subdomain, which no node and no other pool of the driver has as its name."""

    nodes: Mapping[str, str] | None = None
    """The labels of the nodes that can reach the devices, or None for all nodes."""

    binds_to_node: bool = False
    """Whether an allocation is for one node alone, which `attach` finds in `claim.node`."""

    config: type | None = dict
    """As for a `Driver`, whose configuration `attach` gets too. By default it is plain JSON."""

    serialize: bool = True
    """Whether `attach` and `detach` run for one claim at a time. If false, for up to 32."""

    lease_seconds: int = 15
    """For how long the other copies wait when the Lease's holder has died."""

    def attach(
        self, claim: Claim[ConfigT]
    ) -> Result[Mapping[AllocatedDevice[ConfigT], DeviceStatus] | None]:
        """Optional: connect `claim.devices`, and return a status for any that needs one.

        Called once for an allocation, however many pods and nodes use it. The scheduler binds no
        pod until it returns, and gives up after 10 minutes. No other claim has the devices
        attached, unless they are shared or the access is administrative. Each node's `prepare`
        finds the status in `AllocatedDevice.status`.

        Raising shows the text in the pod's events, and the scheduler allocates anew. If it raises
        or the process dies in it, `detach` is called, and then `attach` again, with back-off, for
        as long as the allocation stands.
        """
        return None

    def detach(self, claim: Claim[ConfigT]) -> Result[None]:
        """Optional: undo `attach`.

        Called when the claim is deallocated or deleted, also if no publisher ran at that time, and
        perhaps in another process than `attach`. It is also called after an `attach` or a `detach`
        that got only halfway, so expect things to be missing.

        Raising keeps the devices from the next claim, and it is called again, with back-off.
        """
        return None
