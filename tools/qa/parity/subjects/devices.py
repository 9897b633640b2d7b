"""Device plugins come and go, health flips, and pods that want devices start, end and go."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from random import Random

from kubeletkit.core import KubeletKitError
from kubeletkit.e2e.harness import container, is_ready, pod, pods, sidecar
from kubeletkit.e2e.programs.bare_plugin import BarePlugin
from kubeletkit.internal.model import Json, all_containers, is_finished, name
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2
from tools.qa.parity.subject import Observation, Operation, Subject, has_ended, until_signalled

_MOST_PODS = 4
_REPORT = 'echo "${SERVED_BY:-nobody}" $DEVICES $(ls /dev | grep "^parity" || true)'
_SCRIPT = until_signalled(_REPORT)
_HEALTH = "allocatedResourcesStatus"


class Devices(Subject):
    """Which device a container gets is arbitrary, so devices are told apart only by their role."""

    lanes = 4

    async def set_up(self) -> None:
        self.resource = f"parity.example.com/lane-{self.lane}"
        self._health: dict[str, bool] = {}
        self._plugin: BarePlugin | None = None
        self._serving = await self.case.enter(contextlib.AsyncExitStack())
        self._lost_in_a_restart: set[str] = set()
        self._received: dict[tuple[str, str], Sequence[str]] = {}

    def draw(self, random: Random) -> Operation:
        present = self.case.pods.objects
        plugged = self._plugin is not None
        weights: dict[Callable[[Random], Operation], float] = {
            self._draw_start: 0 if plugged else 12,
            self._draw_rollout: plugged * 1,
            self._draw_stop: plugged * 1,
            self._draw_flip: plugged * 4,
            self._draw_growth: plugged * (len(self._health) < 8) * 1,
            self._draw_refusal: plugged * 0.5,
            self._draw_pod: (len(present) < _MOST_PODS) * 10,
            self.draw_finish: len(self.running) * 1.5,
            self.draw_delete: len(present) * 1.5,
        }
        return random.choices(list(weights), list(weights.values()))[0](random)

    # Plugins

    def _draw_start(self, random: Random) -> Operation:
        health = self._health or {f"d{n}": True for n in range(random.randint(2, 6))}

        async def start() -> None:
            self._health = health
            await self._start_plugin()

        return Operation(f"a plugin starts with {len(health)} devices", start)

    def _draw_stop(self, _: Random) -> Operation:
        async def stop() -> None:
            self._plugin = None
            await self._serving.aclose()
            await self.case.node.offers(self.resource, len(self._health), 0)

        return Operation("the plugins stop", stop)

    def _draw_rollout(self, _: Random) -> Operation:
        return Operation("another plugin starts beside it", self._start_plugin)

    def _draw_flip(self, random: Random) -> Operation:
        by_role = sorted(self._health, key=self._role)
        id = random.choice(by_role)
        healthy, holders = self._role(id)
        text = f"a device of {list(holders) or 'nobody'} {'fails' if healthy else 'recovers'}"
        return Operation(text, partial(self._offer, self._health | {id: not healthy}))

    def _draw_growth(self, _: Random) -> Operation:
        health = self._health | {f"d{len(self._health)}": True}
        return Operation("a device is plugged in", partial(self._offer, health))

    def _draw_refusal(self, _: Random) -> Operation:
        async def register() -> str:
            faulty = BarePlugin(self.resource, {"x": True}, partial(_give, ""), options_error="no")
            answer = "accepted"
            async with faulty.serving(self.case.node.paths.device_plugins) as socket:
                try:
                    await faulty.register(socket)
                except KubeletKitError as error:
                    answer = str(error)
            await self._start_plugin()
            return answer

        return Operation("a faulty plugin tries to register, and then a good one", register)

    async def _start_plugin(self) -> None:
        give = partial(_give, f"plugin-{next(self.numbers)}")
        plugin = self._plugin = BarePlugin(self.resource, self._health, give)
        directory = self.case.node.paths.device_plugins
        await plugin.register(await self._serving.enter_async_context(plugin.serving(directory)))
        await plugin.listing.wait()
        await self._listed()

    async def _offer(self, health: dict[str, bool]) -> None:
        assert self._plugin
        self._health = health
        self._plugin.offer(health)
        await self._listed()

    async def _listed(self) -> None:
        await self.case.node.offers(self.resource, len(self._health), sum(self._health.values()))

    async def restarting(self) -> None:
        await self.case.delete(*self._lost_in_a_restart & self.case.pods.objects.keys())

    async def restarted(self) -> None:
        self._plugin = None
        await self._serving.aclose()
        await self.case.node.offers(self.resource, 0)

    # Pods

    def _draw_pod(self, random: Random) -> Operation:
        # With two ordinary init containers, which devices are reused would be arbitrary too.
        early = random.sample(["init", "sidecar"], random.choice([0, 0, 1, 1, 2]))
        apps = ["a", "b"][: random.choice([1, 1, 2])]
        counts = {each: random.choice([0, 1, 1, 1, 2, 3]) for each in [*early, *apps]}
        init_fails = "init" in early and random.random() < 0.15
        refused = self._plugin is not None and random.random() < 0.05

        def build(member: str) -> Json:
            resources = {self.resource: counts[member]} if counts[member] else {}
            script = f"{_REPORT}; exit {int(init_fails)}" if member == "init" else _SCRIPT
            kind = sidecar if member == "sidecar" else container
            return kind(member, script, stay=False, resources=resources)

        # Bound at once, so that the node and not the scheduler has to refuse what does not fit.
        manifest = pod(
            f"p{next(self.numbers)}",
            *map(build, apps),
            init=[build(member) for member in early],
            restart="Never",
            nodeName=self.case.node.name,
        )

        async def create() -> None:
            if self._plugin:
                self._plugin.allocate_error = "out of order" if refused else ""
            await self.case.create(manifest)
            settled = await self.case.until(manifest, _is_settled, "Ready or at its end")
            await self._read_reports(settled)
            if is_ready(settled) and (counts.get("init") or not self._health):
                self._lost_in_a_restart.add(name(settled))

        remarks = [" (init fails)"] * init_fails + [" (Allocate fails)"] * refused
        return Operation(f"{name(manifest)} is created, wanting {counts}{''.join(remarks)}", create)

    async def _read_reports(self, settled: Json) -> None:
        for status in pods.container_statuses(settled):
            if status.get("containerID"):
                report = await self.case.logged(settled, "\n", status["name"])
                self._received[name(settled), status["name"]] = report.split()

    # Observations

    def _role(self, id: str) -> tuple[bool, tuple[str, ...]]:
        """A device's health, and the containers of unfinished pods that were given it."""
        present = self.case.pods.objects
        return self._health[id], tuple(
            f"{owner}/{member}"
            for (owner, member), words in sorted(self._received.items())
            if id in words and owner in present and not is_finished(present[owner])
        )

    async def observe(self) -> Observation:
        seen = await super().observe()
        for kind in ("capacity", "allocatable"):
            seen[f"node/{kind}"] = self.case.node.object["status"][kind].get(self.resource)
        seen["devices"] = Counter(map(self._role, self._health))
        for owner, present in self.case.pods.objects.items():
            for member in all_containers(present):
                key = f"pod/{owner}/{member['name']}"
                words = self._received.get((owner, member["name"]), ())
                seen[f"{key}/received"] = ["ID" if w in self._health else w for w in words]
                health = pods.container_status(present, member["name"]).get(_HEALTH)
                seen[f"{key}/{_HEALTH}"] = bool(health)
        return seen


def _give(plugin: str, ids: Sequence[str]) -> api_pb2.ContainerAllocateResponse:
    node = api_pb2.DeviceSpec(container_path="/dev/parity", host_path="/dev/null", permissions="rw")
    envs = {"SERVED_BY": plugin, "DEVICES": " ".join(ids)}
    return api_pb2.ContainerAllocateResponse(envs=envs, devices=[node])


def _is_settled(pod: Json) -> bool:
    return is_ready(pod) or has_ended(pod)
