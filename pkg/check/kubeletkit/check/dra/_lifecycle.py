"""How the driver copes with restarts, reboots, rollouts and its own end."""

import shutil
import time
from pathlib import Path

from kubeletkit.check._common import quote_some
from kubeletkit.check.dra._claims import cdi_files, check_same, edits
from kubeletkit.check.dra._fixture import Fixture
from kubeletkit.check.dra._slices import await_slices
from kubeletkit.check.runner import Advice, Failure, Skip, advice, requirement
from kubeletkit.internal.rpc import socket_id


@requirement(
    "kubelet-restart",
    "registers and publishes again after a kubelet restart",
    then="deletes the node's slices when it starts, and asks every socket in plugins_registry anew",
    fix="keep serving the Registration service, and create the slices that go missing",
)
async def kubelet_restart(fixture: Fixture) -> str:
    await fixture.published()
    await fixture.connected()
    before = fixture.devices()
    began = time.monotonic()
    await fixture.restart_kubelet()
    await fixture.await_registered("it to register with the restarted kubelet")
    await await_slices(fixture, before)
    return f"after {time.monotonic() - began:.2f} s"


@requirement(
    "after-kill",
    "starts again after being killed",
    then="restarts the container with the old sockets still in place, and it would fail every time",
    fix="use new socket names, or remove the old sockets before listening",
)
async def after_kill(fixture: Fixture) -> None:
    await fixture.connected()
    await fixture.program.kill()
    await fixture.start()


@requirement(
    "restart",
    "remembers a prepared claim over its own restart",
    then="may prepare and unprepare through different processes, and the claim's work would leak",
    fix="keep each claim's state on disk, below the kubelet's plugins directory",
)
async def restart(fixture: Fixture) -> None:
    plugin, claims = await fixture.working(), await fixture.claims(2)
    before = cdi_files(fixture)
    await plugin.prepare(claims[0])
    await plugin.unprepare(claims[0])
    tidy = cdi_files(fixture) <= before
    answers = await plugin.prepare_all(claims)
    made = cdi_files(fixture) - before
    await fixture.program.kill()

    plugin, when = await fixture.start(), "after a restart"
    # With two claims, the first is unprepared by a process that was never asked to prepare it.
    check_same(fixture, answers[-1], await plugin.prepare(claims[-1], when=when), when)
    await plugin.unprepare(*claims, when=when)
    if tidy and (left := made & cdi_files(fixture)):
        raise Failure(f"{when}, unpreparing left {quote_some(path.name for path in left)}")


@requirement(
    "reboot",
    "writes a claim's CDI files again after a reboot",
    then='prepares running pods\' claims again, and they fail with "unresolvable CDI devices"',
    fix="CDI_ROOT does not survive a reboot and your checkpoint does: write the file in any case",
)
async def reboot(fixture: Fixture) -> None:
    plugin, claim = await fixture.working(), await fixture.claim()
    had_edits = bool(edits(fixture, await plugin.prepare(claim)))
    await fixture.host.kill_all()
    shutil.rmtree(fixture.host.paths.cdi, ignore_errors=True)
    fixture.host.paths.cdi.mkdir(exist_ok=True)

    plugin, when = await fixture.start(), "after a reboot"
    if not edits(fixture, await plugin.prepare(claim, when=when), when) and had_edits:
        raise Failure(f"{when}, it reported success with no CDI names")


@requirement(
    "stable-devices",
    "publishes the same names after a restart",
    then="gets pods for hardware that is in use, since allocations keep the old names",
    fix="derive pool and device names from the node and the hardware",
)
async def stable_devices(fixture: Fixture) -> None:
    await fixture.published()
    if not (before := fixture.first_devices):
        raise Skip("it publishes no devices")
    await fixture.host.kill_all()
    await fixture.delete_slices()
    await fixture.connected()
    await fixture.host.until(fixture.devices, "the new instance's slices")
    # The first pool to be complete may not be the only one.
    if not await fixture.host.until(lambda: fixture.devices() == before, "its devices", seconds=2):
        raise Failure(f"it had {quote_some(before)}, and now has {quote_some(fixture.devices())}")


@requirement(
    "overlap",
    "hands its claims and slices over to a second instance",
    then="sends each call to the newest instance, in a rollout with maxSurge",
    fix="share state on disk under a file lock; on exit remove only your own sockets, no slices",
)
async def overlap(fixture: Fixture) -> None:
    old, claim = await fixture.working(), await fixture.claim()
    first, before, first_program = await old.prepare(claim), fixture.devices(), fixture.program
    earlier = _registry(fixture)
    new = await fixture.start("a second instance to register beside the first")
    announced = [path for path, id_ in _registry(fixture).items() if id_ != earlier.get(path)]
    if new.path == old.path:
        await fixture.host.kill_all()
        raise Advice(f"not possible with the fixed socket {new.path.name}; do not use maxSurge")
    when = "in the second instance"
    check_same(fixture, first, await new.prepare(claim, when=when), when)

    await first_program.stop("the first instance to stop")
    if not socket_id(new.path):
        raise Failure("the first instance removed the second's socket")
    if not any(map(socket_id, announced)):
        raise Failure("the second instance lost its registration socket when the first stopped")
    await await_slices(fixture, before)
    await new.unprepare(claim, when="after the first instance stopped")


@requirement(
    "keeps-claims",
    "leaves prepared claims in place when it stops",
    then="does not prepare again when a container restarts, and the runtime then refuses it",
    fix="on exit leave CDI files and devices alone: pods outlive the driver",
)
async def keeps_claims(fixture: Fixture) -> None:
    plugin, claim = await fixture.working(), await fixture.claim()
    answer = await plugin.prepare(claim)
    if not edits(fixture, answer):
        raise Skip("it returns no CDI names")
    await fixture.program.stop()
    edits(fixture, answer, "after it stopped")


@requirement(
    "stops",
    "stops cleanly on SIGTERM",
    then="waits out the grace period, 30 s by default, in every rollout, or reports an error",
    fix="on SIGTERM, end the streams, stop the servers and any children, and exit with 0",
)
async def stops(fixture: Fixture) -> str:
    await fixture.connected()
    began = time.monotonic()
    await fixture.program.stop()
    fixture.program.check_clean_exit()
    return f"after {time.monotonic() - began:.2f} s"


@advice(
    "removes-socket",
    "removes its registration socket when it stops",
    then="goes on dialling a dead socket, and one more after each rollout",
    fix="remove your socket from plugins_registry on SIGTERM",
)
async def removes_socket(fixture: Fixture) -> None:
    await fixture.registration()
    await fixture.host.kill_all()
    await fixture.connected()
    await fixture.program.stop()
    if left := [path.name for path in _registry(fixture)]:
        raise Failure(f"it left {quote_some(left)}")


def _registry(fixture: Fixture) -> dict[Path, object]:
    paths = fixture.host.paths.plugins_registry.rglob("*")
    return {path: id_ for path in paths if (id_ := socket_id(path))}
