"""How the plugin copes with restarts, rollouts and its own end."""

import asyncio
import time

from kubeletkit.check.deviceplugin._allocation import cdi_devices, check_resolvable, sample
from kubeletkit.check.deviceplugin._bench import Bench, Stop, allocate, some
from kubeletkit.check.runner import (
    Advice,
    Blocked,
    Failure,
    Skip,
    advice,
    awaiting,
    requirement,
)
from kubeletkit.internal.rpc import socket_id


@requirement(
    "kubelet-restart",
    "returns after a kubelet restart",
    then="removes the plugin's socket when it starts and does not call: the node has no devices",
    fix="when your socket is removed or kubelet.sock is replaced, listen and register again",
)
async def kubelet_restart(bench: Bench) -> str:
    await bench.serving()
    await bench.kubelet.stop()
    bench.mark()
    await bench.kubelet.start()
    began = time.monotonic()
    await bench.returns("it to register with the restarted kubelet")
    bench.reaction = time.monotonic() - began
    return f"after {bench.reaction:.3f} s"


@advice(
    "retries",
    "tries again when Register fails",
    then="never asks, so one failed call leaves the node with no devices",
    fix="retry with back-off until Register succeeds",
)
async def retries(bench: Bench) -> None:
    if not any(plugin.request for plugin in await bench.serving()):
        raise Skip("it does not call Register")
    await bench.clear()
    await bench.kubelet.start(refuse_first=True)
    mark, instance = bench.mark(), await bench.start()
    await bench.host.until(lambda: bench.kubelet.attempts[mark:], "a new instance to register")
    # Exiting is a fair way to retry, as the container is restarted. It is only slower.
    instance.program.asked_to_stop = True
    await bench.host.until(
        lambda: instance.program.status is not None or bench.is_back(),
        "a second Register call",
        seconds=_patience(bench),
    )
    if instance.program.status is not None:
        raise Failure(f"the program {instance.program.ending} when Register failed")
    instance.program.asked_to_stop = False
    if not bench.is_back():
        raise Failure(f"it had not registered {_patience(bench):.1f} s after a failed call")
    await bench.come_up(instance)


@advice(
    "reconnects",
    "registers again when the kubelet ends its stream",
    then="before 1.37, ends the new instance's stream when the old one stops, and allocatable is 0",
    fix="when ListAndWatch is cancelled, listen on a new socket and register again",
)
async def reconnects(bench: Bench) -> None:
    plugins = await bench.serving()
    bench.mark()
    for plugin in plugins:
        await bench.kubelet.disconnect(plugin)
    if not await bench.returns("it to register again", seconds=_patience(bench)):
        raise Failure(f"it had not registered {_patience(bench):.1f} s after its stream ended")


@requirement(
    "after-kill",
    "starts again after being killed",
    then="restarts the container with the old socket still in place, and it would fail every time",
    fix="use a new socket name, or remove the old socket before listening",
)
async def after_kill(bench: Bench) -> None:
    plugins = await bench.serving()
    await bench.program.kill()
    await bench.host.until(lambda: all(p.ended for p in plugins), "its streams to end")
    bench.mark()
    await bench.come_up(await bench.start())


@requirement(
    "stable-ids",
    "offers the same IDs after a restart",
    then="remembers who holds the old IDs, and gives the same hardware out again under the new",
    fix="derive IDs from the hardware: a serial number, a bus address or a path",
)
async def stable_ids(bench: Bench) -> None:
    later = await bench.second_instance()
    pairs = [(bench.instances[0].plugins[name], now) for name, now in later.plugins.items()]
    if not any(before.ids for before, _ in pairs):
        raise Skip("no devices")
    # The first list may be a partial one.
    await bench.host.until(lambda: all(a.ids == b.ids for a, b in pairs), "its devices", seconds=1)
    for before, now in pairs:
        if before.ids != now.ids:
            raise Failure(
                f"{now.resource} had {some(sorted(before.ids - now.ids)) or 'fewer'}, "
                f"and now has {some(sorted(now.ids - before.ids)) or 'fewer'}"
            )


@advice(
    "fresh-socket",
    "gives each instance a socket name of its own",
    then="refuses a path that is still connected, so two instances cannot overlap in a rollout",
    fix="put the pod's UID or a random suffix into the name",
)
async def fresh_socket(bench: Bench) -> None:
    if name := await _fixed_name(bench):
        raise Failure(f"two instances both used {name}")


@requirement(
    "before-kubelet",
    "waits for a kubelet that is not there yet",
    then="has no socket while it restarts; a plugin that starts then would stay unregistered",
    fix="keep trying while kubelet.sock is missing or refuses connections",
)
async def before_kubelet(bench: Bench) -> None:
    await bench.serving()
    await bench.clear()
    instance = await bench.start()
    # Nothing shows that it has looked for the kubelet, so allow what it needed the first time.
    head_start = min(bench.start_up * 1.25 + 0.25, bench.host.settings.timeout / 2)
    await bench.host.until(lambda: False, "the kubelet's late start", seconds=head_start)
    await bench.kubelet.start()
    await bench.come_up(instance, "it to register with a kubelet that started after it")


@requirement(
    "overlap",
    "keeps the resource when a second instance replaces the first",
    then="loses the resource in a rollout with maxSurge, and fails the pods admitted meanwhile",
    fix="use a socket name for each instance; on exit remove only your own, and send no last list",
)
async def overlap(bench: Bench) -> None:
    if name := await _fixed_name(bench):
        raise Advice(f"not possible with the fixed socket name {name}; do not use maxSurge")
    old_plugins, old = await bench.serving(), bench.program
    await asyncio.sleep(bench.instances[-1].next_second - time.monotonic())
    bench.mark()
    await bench.come_up(await bench.start(), "a second instance to register beside the first")
    with awaiting("the first instance to stop on SIGTERM"):
        await old.stop()
    await bench.host.until(lambda: all(p.ended for p in old_plugins), "its streams to end")

    def lost() -> str | None:
        for before in old_plugins:
            now = bench.current().get(before.resource)
            if now is None or not socket_id(now.path):
                return (
                    f"{before.resource} lost its socket or stream when the first instance stopped"
                )
            if before.listed_at > now.listed_at and len(before.healthy) < len(now.healthy):
                return f"{before.resource}: the first instance's last list withdrew the devices"
        return None

    if not await bench.host.until(lambda: not lost(), "the survivor", seconds=_patience(bench)):
        raise Failure(lost())
    for plugin in bench.current().values():
        if plugin.healthy:
            await allocate(plugin, plugin.healthy[:1])


@requirement(
    "stops",
    "stops cleanly on SIGTERM",
    then="waits out the grace period, 30 s by default, in every rollout, or reports an error",
    fix="on SIGTERM, end the streams, stop the server and any children, and exit with 0",
)
async def stops(bench: Bench) -> str:
    stop = await _stop(bench)
    if not stop.program.ended_cleanly:
        raise Failure(f"the program {stop.program.ending}")
    return f"after {stop.seconds:.2f} s"


@advice(
    "removes-socket",
    "removes its socket when it stops",
    then="keeps dialling a dead socket in plugins_registry, and clears others only at its start",
    fix="remove the socket on SIGTERM, if it is still your own",
)
async def removes_socket(bench: Bench) -> None:
    if left := [p.path.name for p in (await _stop(bench)).plugins if socket_id(p.path)]:
        raise Failure(f"it left {some(left)}")


@advice(
    "keeps-cdi-files",
    "leaves its CDI files when it stops",
    then="replays the same CDI names when a container restarts, and the runtime then fails",
    fix="leave CDI files in place on exit: running pods and the next instance need them",
)
async def keeps_cdi_files(bench: Bench) -> None:
    if not (names := (await _stop(bench)).cdi_names):
        raise Skip("it returns no CDI names that resolve")
    check_resolvable(bench, names)


def _patience(bench: Bench) -> float:
    """How long to wait for something optional: a slow program gets longer."""
    return min(1.5 + 1.5 * bench.reaction, bench.host.settings.timeout / 2)


async def _fixed_name(bench: Bench) -> str | None:
    later = await bench.second_instance()
    first = bench.instances[0].plugins
    return next((p.path.name for r, p in later.plugins.items() if p.path == first[r].path), None)


async def _stop(bench: Bench) -> Stop:
    """Stop the program with SIGTERM, once, for all the checks that look at the aftermath."""
    if bench.stop is None:
        plugins = await bench.serving()
        try:
            check_resolvable(bench, names := cdi_devices((await sample(bench))[0]))
        except (Skip, Failure):
            names = []
        bench.stop, began = Stop(bench.program, plugins, names), time.monotonic()
        with awaiting("the program and its children to end on SIGTERM"):
            await bench.program.stop()
        bench.stop.seconds = time.monotonic() - began
    elif bench.stop.seconds is None:
        raise Blocked("the program did not stop")
    return bench.stop


CHECKS = (
    kubelet_restart,
    retries,
    reconnects,
    after_kill,
    stable_ids,
    fresh_socket,
    before_kubelet,
    overlap,
    stops,
    removes_socket,
    keeps_cdi_files,
)
