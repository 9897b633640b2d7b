"""Brings the plugin into the state that a check needs, whichever checks ran before.

Each state builds on the one before: `attempts`, `accepted`, `listed`, `serving`. The first three
describe the first instance, and `serving` starts a new one if a check has ended the last. A state
that could not be reached is not tried again: later checks that need it are Blocked.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass, field

from kubeletkit.check._common import Stop, quote_some
from kubeletkit.check._program import Program
from kubeletkit.check.deviceplugin._kubelet import Attempt, Kubelet, Step
from kubeletkit.check.host import Host, Settings
from kubeletkit.check.runner import Blocked, Crash, Failure, Skip, answer, awaiting, time_left
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2, api_pb2_grpc

# Nothing says how many resources a program has, so it is given this long to name another.
_QUIET_SECONDS = 0.5


@dataclass
class Instance:
    """A started program, and the first connection of each resource that it came up with."""

    program: Program
    plugins: dict[str, Attempt] = field(default_factory=dict)

    @property
    def next_second(self) -> float:
        """When a socket named after the time in seconds, as many are, gets another name."""
        return max((plugin.made_at for plugin in self.plugins.values()), default=0) + 1


@dataclass
class Stopping:
    """What an instance had when it was sent SIGTERM, and its end, if it came."""

    plugins: list[Attempt]
    cdi_names: list[str]
    end: Stop | None = None


class Fixture:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.kubelet = Kubelet(host)
        self.instances: list[Instance] = []
        self.resources: set[str] = set()
        self.start_up = 0.0
        """How long the first instance took to register."""
        self.reaction = 0.0
        """How long the program took to notice a kubelet restart, if that has been tried."""
        self.stopping: Stopping | None = None
        self._first_mark: int | None = None
        self._mark = 0
        self._settled = False
        self._broken = ""

    def last_lines(self) -> list[str]:
        return self.host.last_lines()

    def check_alive(self) -> None:
        # Many plugins exit when refused. The check for that refusal is the one to fail.
        if len(self.instances) > 1 or not any(a.refusal for a in self.kubelet.attempts):
            self.host.check_alive()

    @property
    def program(self) -> Program:
        return self.instances[-1].program

    async def start_first(self) -> None:
        """Start the kubelet and the program, if no check has yet."""
        if not self.instances:
            await self.kubelet.start()
            await self.start()

    async def await_first_attempt(self) -> None:
        await self.start_first()
        if self.kubelet.attempts:
            return
        self._broken = "the program never tried to register"
        if not await self.host.until(
            lambda: self.kubelet.attempts, "it to register", seconds=time_left()
        ):
            found = self.kubelet.watcher_failure
            raise Failure(
                f"the plugin watcher could not use {found}"
                if found
                else f"nothing registered within {self.host.settings.timeout:g} s"
            )
        self._broken = ""
        self.start_up = time.monotonic() - self.program.started_at

    async def attempts(self) -> list[Attempt]:
        """The registrations of the first instance, each accepted or refused."""
        if self._broken:
            raise Blocked(self._broken)
        try:
            await self.await_first_attempt()
        except Failure as failure:
            raise Blocked(str(failure)) from None
        attempts = self.kubelet.attempts
        while not self._settled:
            known = {attempt.resource for attempt in attempts}
            firsts = {attempt.resource: attempt for attempt in reversed(attempts)}.values()
            with awaiting("its registration to complete"):
                while not all(a.refusal or a.step is Step.DONE for a in firsts):
                    await self.host.changed.wait()
            await asyncio.sleep(_QUIET_SECONDS)
            self._settled = known == {attempt.resource for attempt in attempts}
        return [a for a in attempts[: self._first_mark] if a.refusal or a.step is Step.DONE]

    async def accepted(self) -> list[Attempt]:
        """The first accepted registration of each resource."""
        done = [attempt for attempt in await self.attempts() if attempt.step is Step.DONE]
        if not done:
            raise Blocked(f"no registration succeeded: {self.kubelet.attempts[0].refusal}")
        return sorted({a.resource: a for a in reversed(done)}.values(), key=lambda a: a.resource)

    async def listed(self) -> list[Attempt]:
        """Of `accepted`, those that have sent a list. The first call waits for them."""
        accepted = await self.accepted()
        if not self.instances[0].plugins:
            self._broken = "no device list arrived"
            try:
                await self.host.until(
                    lambda: all(a.devices is not None or a.ended for a in accepted),
                    "the first device list",
                )
            finally:
                found = {a.resource: a for a in accepted if a.devices is not None}
                self.instances[0].plugins = found
                self.resources = {name for name, attempt in found.items() if attempt.connected}
                self._broken = "" if found else self._broken
        if self._broken:
            raise Blocked(self._broken)
        return list(self.instances[0].plugins.values())

    async def serving(self) -> list[Attempt]:
        """A live connection for each resource. The program is started afresh if need be."""
        listed = await self.listed()
        if not self.resources:
            raise Blocked(f"no stream stayed open: {listed[0].ended}")
        if not self.program.running or not self.is_registered():
            self._broken = "the program did not come up again"
            await self.clear()
            await self.kubelet.start()
            await self.await_instance(await self.start())
            self._broken = ""
        return list(self.current().values())

    async def with_healthy_devices(self) -> tuple[list[Attempt], str | None]:
        """Those of `serving` that have a healthy device, and a note that names the others."""
        plugins = await self.serving()
        empty = ", ".join(plugin.resource for plugin in plugins if not plugin.healthy)
        if not any(plugin.healthy for plugin in plugins):
            raise Skip(f"no healthy devices: {empty}")
        note = f"skipped, with no healthy devices: {empty}" if empty else None
        return [plugin for plugin in plugins if plugin.healthy], note

    def mark(self) -> int:
        """From now on, only later registrations count as the program's."""
        self._mark = len(self.kubelet.attempts)
        self._first_mark = self._first_mark or self._mark
        return self._mark

    def current(self) -> dict[str, Attempt]:
        """The newest connection of each resource that is serving a list, since `mark`."""
        later = self.kubelet.attempts[self._mark :]
        found = {a.resource: a for a in later if a.serving and a.resource in self.resources}
        return dict(sorted(found.items()))

    def is_registered(self) -> bool:
        """Whether every resource has been registered and listed since the last `mark`."""
        return self.current().keys() == self.resources

    async def clear(self) -> None:
        """Stop the kubelet and every instance, and remove their sockets."""
        await self.host.kill_all()
        await self.kubelet.stop()
        self.host.remove_sockets(self.host.paths.root)
        self.mark()

    async def start(self) -> Instance:
        self.instances.append(Instance(await self.host.start()))
        return self.instances[-1]

    async def await_instance(
        self, instance: Instance, what: str = "a new instance to register"
    ) -> None:
        await self.await_registered(what)
        instance.plugins = self.current()

    async def await_registered(self, what: str) -> None:
        """Wait for `is_registered`. A Failure includes the kubelet's side of the story."""
        began = time.monotonic()
        try:
            if await self.host.until(self.is_registered, what, seconds=time_left()):
                return
        except Crash as crash:
            raise self._with_refusal(crash) from None
        waited = time.monotonic() - began
        raise self._with_refusal(Failure(f"gave up after {waited:.0f} s of waiting for {what}"))

    def _with_refusal(self, failure: Failure) -> Failure:
        later = reversed(self.kubelet.attempts[self._mark :])
        failed = [a for a in later if a.resource not in self.current() and a.step is not Step.DONE]
        if not failed:
            return failure
        refusal = next((f"; the kubelet refused it: {a.refusal}" for a in failed if a.refusal), "")
        if lost := next(filter(self.kubelet.took_socket_of, failed), None):
            return type(failure)(
                f"it registered {lost.path.name}, which the kubelet had removed when it "
                f"started{refusal}; {failure}",
                fix="before each Register call, listen again if your socket is gone",
            )
        return type(failure)(f"{failure}{refusal}")

    async def second_instance(self) -> Instance:
        """A running instance that started at least a second after the first had registered."""
        await self.serving()
        tick = self.instances[0].next_second
        if self.program.started_at < tick or not self.instances[-1].plugins:
            await asyncio.sleep(tick - time.monotonic())
            await self.program.kill()
            await self.serving()
        return self.instances[-1]


async def allocate(plugin: Attempt, ids: Collection[str]) -> api_pb2.ContainerAllocateResponse:
    """What one container would get."""
    request = api_pb2.AllocateRequest()
    request.container_requests.add(devices_ids=ids)
    what = f"Allocate({quote_some(ids)}) for {plugin.resource}"
    replies = (await answer(what, stub(plugin).Allocate(request))).container_responses
    if len(replies) != 1:
        raise Failure(f"{what} gave {len(replies)} container responses to one request")
    return replies[0]


def stub(plugin: Attempt) -> "api_pb2_grpc.DevicePluginAsyncStub":
    if plugin.ended:
        raise Failure(f"{plugin.resource} was disconnected: {plugin.ended}")
    return plugin.stub


@contextlib.asynccontextmanager
async def open_fixture(settings: Settings) -> AsyncIterator[Fixture]:
    async with Host(settings) as host:
        fixture = Fixture(host)
        try:
            yield fixture
        finally:
            await fixture.kubelet.stop()
