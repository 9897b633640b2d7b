"""How the driver copes with restarts, reboots, rollouts and its own end."""

import shutil
import time
from pathlib import Path

from kubeletkit.check.dra._bench import Bench, some
from kubeletkit.check.dra._claims import cdi_files, check_same, edits
from kubeletkit.check.dra._slices import await_slices
from kubeletkit.check.runner import Advice, Failure, Skip, advice, awaiting, requirement
from kubeletkit.internal.rpc import socket_id


@requirement(
    "kubelet-restart",
    "registers and publishes again after a kubelet restart",
    then="deletes the node's slices when it starts, and asks every socket in plugins_registry anew",
    fix="keep serving the Registration service, and create the slices that go missing",
)
async def kubelet_restart(bench: Bench) -> str:
    await bench.published()
    await bench.connected()
    before = bench.devices()
    began = time.monotonic()
    await bench.restart_kubelet()
    await bench.returns("it to register with the restarted kubelet")
    await await_slices(bench, before)
    return f"after {time.monotonic() - began:.2f} s"


@requirement(
    "after-kill",
    "starts again after being killed",
    then="restarts the container with the old sockets still in place, and it would fail every time",
    fix="use new socket names, or remove the old sockets before listening",
)
async def after_kill(bench: Bench) -> None:
    await bench.connected()
    await bench.program.kill()
    await bench.start()


@requirement(
    "restart",
    "remembers a prepared claim over its own restart",
    then="may prepare and unprepare through different processes, and the claim's work would leak",
    fix="keep each claim's state on disk, below the kubelet's plugins directory",
)
async def restart(bench: Bench) -> None:
    plugin, claims = await bench.working(), await bench.claims(2)
    before = cdi_files(bench)
    await plugin.prepare(claims[0])
    await plugin.unprepare(claims[0])
    tidy = cdi_files(bench) <= before
    answers = await plugin.prepare_all(claims)
    made = cdi_files(bench) - before
    await bench.program.kill()

    plugin, when = await bench.start(), "after a restart"
    # With two claims, the first is unprepared by a process that was never asked to prepare it.
    check_same(bench, answers[-1], await plugin.prepare(claims[-1], when=when), when)
    await plugin.unprepare(*claims, when=when)
    if tidy and (left := made & cdi_files(bench)):
        raise Failure(f"{when}, unpreparing left {some(path.name for path in left)}")


@requirement(
    "reboot",
    "writes a claim's CDI files again after a reboot",
    then='prepares running pods\' claims again, and they fail with "unresolvable CDI devices"',
    fix="CDI_ROOT does not survive a reboot and your checkpoint does: write the file in any case",
)
async def reboot(bench: Bench) -> None:
    plugin, claim = await bench.working(), await bench.claim()
    had_edits = bool(edits(bench, await plugin.prepare(claim)))
    await bench.host.kill_all()
    shutil.rmtree(bench.host.paths.cdi, ignore_errors=True)
    bench.host.paths.cdi.mkdir(exist_ok=True)

    plugin, when = await bench.start(), "after a reboot"
    if not edits(bench, await plugin.prepare(claim, when=when), when) and had_edits:
        raise Failure(f"{when}, it reported success with no CDI names")


@requirement(
    "stable-devices",
    "publishes the same names after a restart",
    then="gets pods for hardware that is in use, since allocations keep the old names",
    fix="derive pool and device names from the node and the hardware",
)
async def stable_devices(bench: Bench) -> None:
    await bench.published()
    if not (before := bench.first_devices):
        raise Skip("it publishes no devices")
    await bench.host.kill_all()
    await bench.delete_slices()
    await bench.connected()
    await bench.host.until(bench.devices, "the new instance's slices")
    # The first pool to be complete may not be the only one.
    if not await bench.host.until(lambda: bench.devices() == before, "its devices", seconds=2):
        raise Failure(f"it had {some(before)}, and now has {some(bench.devices())}")


@requirement(
    "overlap",
    "hands its claims and slices over to a second instance",
    then="sends each call to the newest instance, in a rollout with maxSurge",
    fix="share state on disk under a file lock; on exit remove only your own sockets, no slices",
)
async def overlap(bench: Bench) -> None:
    old, claim = await bench.working(), await bench.claim()
    first, before, first_program = await old.prepare(claim), bench.devices(), bench.program
    earlier = _registry(bench)
    new = await bench.start("a second instance to register beside the first")
    announced = [path for path, id_ in _registry(bench).items() if id_ != earlier.get(path)]
    if new.path == old.path:
        await bench.host.kill_all()
        raise Advice(f"not possible with the fixed socket {new.path.name}; do not use maxSurge")
    when = "in the second instance"
    check_same(bench, first, await new.prepare(claim, when=when), when)

    with awaiting("the first instance to stop on SIGTERM"):
        await first_program.stop()
    if not socket_id(new.path):
        raise Failure("the first instance removed the second's socket")
    if not any(map(socket_id, announced)):
        raise Failure("the second instance lost its registration socket when the first stopped")
    await await_slices(bench, before)
    await new.unprepare(claim, when="after the first instance stopped")


@requirement(
    "keeps-claims",
    "leaves prepared claims in place when it stops",
    then="does not prepare again when a container restarts, and the runtime then refuses it",
    fix="on exit leave CDI files and devices alone: pods outlive the driver",
)
async def keeps_claims(bench: Bench) -> None:
    plugin, claim = await bench.working(), await bench.claim()
    answer = await plugin.prepare(claim)
    if not edits(bench, answer):
        raise Skip("it returns no CDI names")
    await _stop(bench)
    edits(bench, answer, "after it stopped")


@requirement(
    "stops",
    "stops cleanly on SIGTERM",
    then="waits out the grace period, 30 s by default, in every rollout, or reports an error",
    fix="on SIGTERM, end the streams, stop the servers and any children, and exit with 0",
)
async def stops(bench: Bench) -> str:
    await bench.connected()
    began = time.monotonic()
    await _stop(bench)
    if not bench.program.ended_cleanly:
        raise Failure(f"the program {bench.program.ending}")
    return f"after {time.monotonic() - began:.2f} s"


@advice(
    "removes-socket",
    "removes its registration socket when it stops",
    then="goes on dialling a dead socket, and one more after each rollout",
    fix="remove your socket from plugins_registry on SIGTERM",
)
async def removes_socket(bench: Bench) -> None:
    await bench.registration()
    await bench.host.kill_all()
    await bench.connected()
    await _stop(bench)
    if left := [path.name for path in _registry(bench)]:
        raise Failure(f"it left {some(left)}")


def _registry(bench: Bench) -> dict[Path, object]:
    paths = bench.host.paths.plugins_registry.rglob("*")
    return {path: id_ for path in paths if (id_ := socket_id(path))}


async def _stop(bench: Bench) -> None:
    with awaiting("it to end on SIGTERM"):
        await bench.program.stop()


CHECKS = (
    kubelet_restart,
    after_kill,
    restart,
    reboot,
    stable_devices,
    overlap,
    keeps_claims,
    stops,
    removes_socket,
)
