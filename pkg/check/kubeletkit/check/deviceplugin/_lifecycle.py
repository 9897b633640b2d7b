"""How the plugin copes with restarts, rollouts and its own end."""

import asyncio
import time

from kubeletkit.check._common import differ_by_the_clock, quote_some, resolve_cdi, stop_once_started
from kubeletkit.check._program import Program
from kubeletkit.check.deviceplugin._allocation import cdi_devices, sample
from kubeletkit.check.deviceplugin._fixture import Fixture, Stopping, allocate
from kubeletkit.check.runner import Advice, Blocked, Failure, Skip, advice, requirement
from kubeletkit.internal.rpc import socket_id

_OPTIONAL_SECONDS = 1.5


@requirement(
    "kubelet-restart",
    "returns after a kubelet restart",
    then="removes the plugin's socket when it starts and does not call: the node has no devices",
    fix="when your socket is removed or kubelet.sock is replaced, listen and register again",
)
async def kubelet_restart(fixture: Fixture) -> str:
    await fixture.serving()
    await fixture.kubelet.stop()
    fixture.mark()
    await fixture.kubelet.start()
    began = time.monotonic()
    await fixture.await_registered("it to register with the restarted kubelet")
    fixture.reaction = time.monotonic() - began
    return f"after {fixture.reaction:.3f} s"


@advice(
    "retries",
    "tries again when Register fails",
    then="never asks, so one failed call leaves the node with no devices",
    fix="retry with back-off until Register succeeds",
)
async def retries(fixture: Fixture) -> None:
    if not any(plugin.request for plugin in await fixture.serving()):
        raise Skip("it does not call Register")
    await fixture.clear()
    await fixture.kubelet.start(refuse_first=True)
    mark, instance = fixture.mark(), await fixture.start()
    await fixture.host.until(lambda: fixture.kubelet.attempts[mark:], "a new instance to register")
    # Exiting is a fair way to retry, as the container is restarted. It is only slower.
    instance.program.exit_expected = True
    await fixture.host.until(
        lambda: instance.program.status is not None or fixture.is_registered(),
        "a second Register call",
        seconds=_optional_wait(fixture),
    )
    if instance.program.status is not None:
        raise Failure(f"the program {instance.program.ending} when Register failed")
    instance.program.exit_expected = False
    if not fixture.is_registered():
        raise Failure(f"it had not registered {_optional_wait(fixture):.1f} s after a failed call")
    await fixture.await_instance(instance)


@advice(
    "reconnects",
    "registers again when the kubelet ends its stream",
    then="before 1.37, ends the new instance's stream when the old one stops, and allocatable is 0",
    fix="when ListAndWatch is cancelled, listen on a new socket and register again",
)
async def reconnects(fixture: Fixture) -> None:
    plugins = await fixture.serving()
    fixture.mark()
    for plugin in plugins:
        await fixture.kubelet.disconnect(plugin)
    seconds = _optional_wait(fixture)
    if not await fixture.host.until(fixture.is_registered, "it to register again", seconds=seconds):
        raise Failure(f"it had not registered {seconds:.1f} s after its stream ended")


@requirement(
    "after-kill",
    "starts again after being killed",
    then="restarts the container with the old socket still in place, and it would fail every time",
    fix="use a new socket name, or remove the old socket before listening",
)
async def after_kill(fixture: Fixture) -> None:
    plugins = await fixture.serving()
    await fixture.program.kill()
    await fixture.host.until(lambda: all(p.ended for p in plugins), "its streams to end")
    fixture.mark()
    await fixture.await_instance(await fixture.start())


@requirement(
    "stable-ids",
    "offers the same IDs after a restart",
    then="remembers who holds the old IDs, and gives the same hardware out again under the new",
    fix="derive IDs from the hardware: a serial number, a bus address or a path",
)
async def stable_ids(fixture: Fixture) -> None:
    later = await fixture.second_instance()
    pairs = [(fixture.instances[0].plugins[name], now) for name, now in later.plugins.items()]
    if not any(before.ids for before, _ in pairs):
        raise Skip("no devices")
    # The first list may be a partial one.
    await fixture.host.until(
        lambda: all(a.ids == b.ids for a, b in pairs), "its devices", seconds=1
    )
    for before, now in pairs:
        if before.ids != now.ids:
            raise Failure(
                f"{now.resource} had {quote_some(before.ids - now.ids) or 'fewer'}, "
                f"and now has {quote_some(now.ids - before.ids) or 'fewer'}"
            )


@advice(
    "fresh-socket",
    "gives each instance a socket name of its own",
    then="refuses a path that is still connected, so two instances cannot overlap in a rollout",
    fix="put the pod's UID or a random suffix into the name",
)
async def fresh_socket(fixture: Fixture) -> None:
    if name := await _fixed_name(fixture):
        raise Failure(f"two instances both used {name}")
    for resource, plugin in (await fixture.second_instance()).plugins.items():
        one, other = fixture.instances[0].plugins[resource].path.name, plugin.path.name
        if differ_by_the_clock(one, other, fixture.host.began):
            raise Failure(
                f"{one} and {other} differ only by the clock, so within one second a name repeats"
            )


@requirement(
    "before-kubelet",
    "waits for a kubelet that is not there yet",
    then="has no socket while it restarts; a plugin that starts then would stay unregistered",
    fix="keep trying while kubelet.sock is missing or refuses connections",
)
async def before_kubelet(fixture: Fixture) -> None:
    await fixture.serving()
    await fixture.clear()
    instance = await fixture.start()
    # Nothing shows that it has looked for the kubelet, so allow what it needed the first time.
    head_start = min(fixture.start_up * 1.25 + 0.25, fixture.host.settings.timeout / 2)
    await fixture.host.pause("the kubelet's late start", head_start)
    await fixture.kubelet.start()
    await fixture.await_instance(instance, "it to register with a kubelet that started after it")


@requirement(
    "overlap",
    "keeps the resource when a second instance replaces the first",
    then="loses the resource in a rollout with maxSurge, and fails the pods admitted meanwhile",
    fix="use a socket name for each instance; on exit remove only your own, and send no last list",
)
async def overlap(fixture: Fixture) -> None:
    if name := await _fixed_name(fixture):
        raise Advice(f"not possible with the fixed socket name {name}; do not use maxSurge")
    old_plugins, old = await fixture.serving(), fixture.program
    await asyncio.sleep(fixture.instances[-1].next_second - time.monotonic())
    fixture.mark()
    await fixture.await_instance(
        await fixture.start(), "a second instance to register beside the first"
    )
    await old.stop("the first instance to stop")
    await fixture.host.until(lambda: all(p.ended for p in old_plugins), "its streams to end")

    def lost() -> str | None:
        for before in old_plugins:
            now = fixture.current().get(before.resource)
            if now is None or not socket_id(now.path):
                return (
                    f"{before.resource} lost its socket or stream when the first instance stopped"
                )
            if before.listed_at > now.listed_at and len(before.healthy) < len(now.healthy):
                return f"{before.resource}: the first instance's last list withdrew the devices"
        return None

    if not await fixture.host.until(
        lambda: not lost(), "the second instance", seconds=_optional_wait(fixture)
    ):
        raise Failure(lost())
    for plugin in fixture.current().values():
        if plugin.healthy:
            await allocate(plugin, plugin.healthy[:1])


@requirement(
    "stops",
    "stops cleanly on SIGTERM",
    then="waits out the grace period, 30 s by default, in every rollout, or reports an error",
    fix="handle SIGTERM: end the streams, stop the server and any children, and exit with 0",
)
async def stops(fixture: Fixture) -> str:
    end = (await _stop(fixture)).end
    assert end
    end.program.check_clean_exit()
    return f"after {end.seconds:.2f} s"


@advice(
    "removes-socket",
    "removes its socket when it stops",
    then="keeps dialling a dead socket in plugins_registry, and clears others only at its start",
    fix="remove the socket on SIGTERM, if it is still your own",
)
async def removes_socket(fixture: Fixture) -> None:
    if left := [p.path.name for p in (await _stop(fixture)).plugins if socket_id(p.path)]:
        raise Failure(f"it left {quote_some(left)}")


@advice(
    "keeps-cdi-files",
    "leaves its CDI files when it stops",
    then="replays the same CDI names when a container restarts, and the runtime then fails",
    fix="leave CDI files in place on exit: running pods and the next instance need them",
)
async def keeps_cdi_files(fixture: Fixture) -> None:
    if not (names := (await _stop(fixture)).cdi_names):
        raise Skip("it returns no CDI names that resolve")
    resolve_cdi(fixture.host, names)


def _optional_wait(fixture: Fixture) -> float:
    """How long to wait for something optional: a slow program gets longer."""
    return min(_OPTIONAL_SECONDS + 1.5 * fixture.reaction, fixture.host.settings.timeout / 2)


async def _fixed_name(fixture: Fixture) -> str | None:
    later = await fixture.second_instance()
    first = fixture.instances[0].plugins
    return next((p.path.name for r, p in later.plugins.items() if p.path == first[r].path), None)


async def _stop(fixture: Fixture) -> Stopping:
    """Stop the program with SIGTERM, once for all the checks that look at what it leaves."""

    async def start() -> Program:
        plugins = await fixture.serving()
        try:
            resolve_cdi(fixture.host, names := cdi_devices((await sample(fixture))[0]))
        except (Skip, Failure):
            names = []
        fixture.stopping = Stopping(plugins, names)
        return fixture.program

    end = fixture.stopping.end if fixture.stopping else await stop_once_started(fixture.host, start)
    if not (fixture.stopping and end):
        raise Blocked("the program did not stop")
    fixture.stopping.end = end
    return fixture.stopping
