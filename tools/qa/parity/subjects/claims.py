"""Pods take claims of their own and shared ones, end and go, and their driver is replaced.

Beside the real kubelet runs upstream's claim controller, so this judges ours as well.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from random import Random

from kubeletkit.dra import rules
from kubeletkit.e2e.harness import container, is_ready
from kubeletkit.e2e.programs.sample_driver import Sample
from kubeletkit.e2e.suites.drivers import API, SampleDriver, pod_with
from kubeletkit.internal.kube import url
from kubeletkit.internal.model import Json, is_finished, name
from kubeletkit.podresources import AsyncClient
from tools.qa.parity.subject import Observation, Operation, Subject, until_signalled

_DEVICES = 3
_MOST_PODS = 5
_REPORT = 'echo "$user_a $user_b $PREPARED_BY $PREPARE_CALLS" $(ls /dev | grep -c "^dev-")'
_SCRIPT = until_signalled(_REPORT)
_TEMPLATE = "template"
_MISCONFIGURED = "misconfigured"


class Claims(Subject):
    """Which device a claim gets depends on the scheduler's timing, so devices are only counted."""

    lanes = 2

    async def set_up(self) -> None:
        driver = await SampleDriver.declare(self.case, _DEVICES, {"a": "class", "b": "class"})
        await self.case.apply(driver.template(_TEMPLATE, driver.opaque({"b": "template"})))
        await self.case.apply(driver.claim(_MISCONFIGURED, driver.opaque({"c": 1})))
        for shared in ("left", "right"):
            await self.case.apply(driver.claim(shared, driver.opaque({"b": shared})))
        self._driver = driver
        self._resources = await self.case.enter(AsyncClient(self.case.node.paths))
        self._serving = await self.case.enter(contextlib.AsyncExitStack())
        await self._start_driver()

    def draw(self, random: Random) -> Operation:
        pods = self.case.pods.objects
        taken = {_claim_of(pod) for pod in pods.values() if not is_finished(pod)}
        sources = [
            source
            for source in (_TEMPLATE, _TEMPLATE, "left", "left", "right", _MISCONFIGURED)
            if source in taken or len(taken) < _DEVICES
        ]
        weights: dict[Callable[[Random], Operation], float] = {
            partial(self._draw_pod, sources): (len(pods) < _MOST_PODS and bool(sources)) * 8,
            self.draw_finish: len(self.running),
            self.draw_delete: len(pods) * 1.5,
            self._draw_replacement: 1,
        }
        return random.choices(list(weights), list(weights.values()))[0](random)

    def _draw_pod(self, sources: list[str], random: Random) -> Operation:
        source, member = random.choice(sources), f"p{next(self.numbers)}"
        origin = {"template" if source == _TEMPLATE else "claim": source}
        manifest = pod_with(member, restart="Never", **origin)
        manifest["spec"]["containers"][0]["command"] = container(script=_SCRIPT)["command"]

        async def create() -> object:
            await self.case.create(manifest)
            if source == _MISCONFIGURED:
                return (await self.case.event(member, "FailedPrepareDynamicResources"))["message"]
            await self.case.ready(member)
            return await self.case.logged(member, "\n")

        return Operation(f"{member} is created, using {source}", create)

    def _draw_replacement(self, _: Random) -> Operation:
        async def replace() -> None:
            await self._serving.aclose()
            await self._start_driver()

        return Operation("the driver is replaced", replace)

    async def restarting(self) -> None:
        await self._serving.aclose()

    async def restarted(self) -> None:
        await self._start_driver()

    async def _start_driver(self) -> None:
        driver, node = self._driver, self.case.node
        # A driver publishes only once it is registered, so new slices show that it is.
        old = dict(driver.slices.objects)
        selector = f"spec.driver={driver.name}"
        await self.case.client.delete(url("resourceslices", api=API), fieldSelector=selector)
        instance = Sample(driver.name, _DEVICES, f"driver-{next(self.numbers)}")
        await self._serving.enter_async_context(
            instance.serve(paths=node.paths, node_name=node.name, kubeconfig=node.target.kubeconfig)
        )
        await driver.published(unlike=old)

    async def observe(self) -> Observation:
        seen = await super().observe()
        journal = self.case.node.paths.plugins / self._driver.name / "claims"
        labels = {name(claim): _label(claim) for claim in self._driver.claims.objects.values()}
        for claim in self._driver.claims.objects.values():
            key, metadata = f"claim/{_label(claim)}", claim["metadata"]
            seen[f"{key}/devices"] = len(rules.allocated_devices(claim))
            seen[f"{key}/reservedFor"] = sorted(c["name"] for c in rules.reservations(claim))
            seen[f"{key}/prepared"] = (journal / f"{metadata['uid']}.json").exists()
            for field in ("finalizers", "annotations", "generateName"):
                seen[f"{key}/{field}"] = metadata.get(field)
        seen["prepared claims"] = len(list(journal.glob("*.json")))
        for member, pod in list(self.case.pods.objects.items()):
            if is_ready(pod):
                (listed,) = (await self._resources.get(member, self.case.namespace)).containers
                seen[f"pod/{member}/claims"] = [
                    (labels.get(claim.name), [len(d.cdi_devices) for d in claim.devices])
                    for claim in listed.claims
                ]
        return seen


def _claim_of(pod: Json) -> str:
    (entry,) = rules.entries(pod)
    return str(entry.get("resourceClaimName") or f"of-{name(pod)}")


def _label(claim: Json) -> str:
    """A generated claim goes by its owner, since its name is random."""
    owner = rules.controller_of(claim)
    return f"of-{owner['name']}" if owner else name(claim)
