"""How the driver copes with restarts, reboots, rollouts and its own end."""

import shutil
import time
from pathlib import Path

from kubeletkit.check._common import Stop, differ_by_the_clock, quote_some, stop_once_started
from kubeletkit.check._program import Program
from kubeletkit.check.dra._claims import cdi_files, check_same, edits
from kubeletkit.check.dra._fixture import Fixture
from kubeletkit.check.dra._recovery import await_slices, roll_out
from kubeletkit.check.runner import Advice, Blocked, Failure, Skip, advice, requirement
from kubeletkit.internal.model import Json
from kubeletkit.internal.rpc import socket_id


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
    await fixture.idle()
    await fixture.start_afresh()

    def lost() -> set[str]:
        return fixture.first_devices - fixture.devices().keys()

    # Its first slices may not have all the devices.
    if not await fixture.host.until(lambda: not lost(), "its devices", seconds=2):
        now = quote_some(fixture.devices().keys() - fixture.first_devices) or "fewer"
        raise Failure(f"it had {quote_some(lost())}, and now has {now}")


@requirement(
    "taint-times",
    "keeps the time of each taint over a rollout",
    then="counts tolerationSeconds from timeAdded, so each rewrite puts an eviction off",
    fix="when you update a slice, copy timeAdded from the stored taint that is the same",
)
async def taint_times(fixture: Fixture) -> None:
    await fixture.published()
    if not _taints(fixture.devices()):
        raise Skip("it has no taints")
    before = _taints(await roll_out(fixture, gap=1))  # The times are in whole seconds.
    now = _taints(fixture.devices())
    for taint in sorted(before.keys() & now.keys()):  # NoExecute comes first.
        effect, device, key, _ = taint
        if before[taint] != now[taint]:
            raise (Failure if effect == "NoExecute" else Advice)(
                f"the {effect} taint {key} of {device} moved from {before[taint]} to {now[taint]}"
            )


@requirement(
    "rollout-restart",
    "publishes again when a kubelet restart follows a rollout",
    then="deletes slices that the new instance did not create, and the node has no devices",
    fix="create missing slices whoever made them; with Kubernetes' Go helper, list devices in a "
    "fixed order, and call PublishResources again every minute",
)
async def rollout_restart(fixture: Fixture) -> str:
    if isinstance(fixture.late_return, Failure):
        raise Blocked("its slices do not come back even without a rollout")
    await roll_out(fixture)
    before, began = set(fixture.devices()), time.monotonic()
    await fixture.restart_kubelet()
    await fixture.await_registered("it to register with the restarted kubelet")
    await await_slices(fixture, before)
    return f"after {time.monotonic() - began:.2f} s"


@requirement(
    "overlap",
    "hands its claims and slices over to a second instance",
    then="sends each call to the newest instance, in a rollout with maxSurge",
    fix="share state on disk under a file lock; on exit remove only your own sockets, no slices",
)
async def overlap(fixture: Fixture) -> None:
    await fixture.working()
    old, claim = await fixture.started(), await fixture.claim()
    first, before, first_program = await old.prepare(claim), set(fixture.devices()), fixture.program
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
    if differ_by_the_clock(old.path.name, new.path.name, fixture.host.began):
        raise Advice(
            f"{old.path.name} and {new.path.name} differ only by the clock, so within one second "
            "a name repeats",
            fix="put the pod's UID into the names of your sockets",
        )


@requirement(
    "keeps-claims",
    "leaves prepared claims in place when it stops",
    then="does not prepare again when a container restarts, and the runtime then refuses it",
    fix="on exit leave CDI files and devices alone: pods outlive the driver",
)
async def keeps_claims(fixture: Fixture) -> None:
    await fixture.working()
    plugin, claim = await fixture.started(), await fixture.claim()
    answer = await plugin.prepare(claim)
    if not edits(fixture, answer):
        raise Skip("it returns no CDI names")
    await fixture.program.stop()
    edits(fixture, answer, "after it stopped")


@requirement(
    "stops",
    "stops cleanly on SIGTERM",
    then="waits out the grace period, 30 s by default, in every rollout, or reports an error",
    fix="handle SIGTERM: end the streams, stop the servers and any children, and exit with 0",
)
async def stops(fixture: Fixture) -> str:
    stop = await _stop(fixture)
    stop.program.check_clean_exit()
    return f"after {stop.seconds:.2f} s"


@advice(
    "removes-socket",
    "removes its registration socket when it stops",
    then="goes on dialling a dead socket, and one more after each rollout",
    fix="remove your socket from plugins_registry on SIGTERM",
)
async def removes_socket(fixture: Fixture) -> None:
    await _stop(fixture)
    if left := [path.name for path in _registry(fixture)]:
        raise Failure(f"it left {quote_some(left)}")


async def _stop(fixture: Fixture) -> Stop:
    """Stop the program with SIGTERM, once for all the checks that look at its end."""

    async def start() -> Program:
        await fixture.started()
        return fixture.program

    await fixture.registration()
    with fixture.stage("stop", "the program did not stop"):
        fixture.stop = fixture.stop or await stop_once_started(fixture.host, start)
    return fixture.stop


def _taints(devices: dict[str, Json]) -> dict[tuple[str, ...], str]:
    return {
        (taint["effect"], key, taint["key"], taint.get("value", "")): taint["timeAdded"]
        for key, device in devices.items()
        for taint in device.get("taints", ())
    }


def _registry(fixture: Fixture) -> dict[Path, object]:
    paths = fixture.host.paths.plugins_registry.rglob("*")
    return {path: id_ for path in paths if (id_ := socket_id(path))}
