"""What the pod resources API says while devices and their pods come and go."""

from collections import Counter
from collections.abc import Iterable

from kubeletkit.podresources import AsyncClient, Device, Pod, PodNotFound
from tools.qa.parity.subject import Observation
from tools.qa.parity.subjects import devices


class PodResources(devices.Devices):
    """A device stands for its role: its health, and which containers were really given it."""

    lanes = 2

    async def set_up(self) -> None:
        await super().set_up()
        self._api = await self.case.enter(AsyncClient(self.case.node.paths, timeout=60))
        self._ever_seen: set[str] = set()

    async def observe(self) -> Observation:
        # The devices subject compares the rest. These are what the next operation is drawn from.
        seen = {
            key: value
            for key, value in (await super().observe()).items()
            if key.rpartition("/")[2] in ("phase", "ready", "devices")
        }
        for api in ("v1", "v1alpha1"):
            for pod in await self._api.list(api=api):
                if pod.namespace == self.case.namespace:
                    seen[f"podresources/{api}/{pod.name}"] = self._describe(pod)

        present = set(self.case.pods.objects)
        for name in present | self._ever_seen:
            seen[f"podresources/get/{name}"] = await self._get(name)
        self._ever_seen |= present

        allocatable, free = await self._api.allocatable(), await self._api.free()
        seen["podresources/allocatable"] = self._roles(allocatable.devices), allocatable.cpus
        seen["podresources/free"] = self._roles(free.devices)
        return seen

    async def _get(self, name: str) -> object:
        try:
            return self._describe(await self._api.get(name, self.case.namespace))
        except PodNotFound as error:
            return str(error).replace(self.case.namespace, "NAMESPACE")

    def _describe(self, pod: Pod) -> object:
        return [(c.name, self._roles(c.devices), c.cpus, c.claims) for c in pod.containers]

    def _roles(self, listed: Iterable[Device]) -> Counter[object]:
        return Counter(
            (self._role(device.id), device.numa_nodes)
            for device in listed
            if device.resource == self.resource
        )
