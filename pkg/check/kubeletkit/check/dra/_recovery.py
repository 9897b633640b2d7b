"""Whether slices come back after a kubelet has deleted them. These are the slow checks.

Kubernetes' Go helper looks at a deleted slice after 30 s, but for 60 s after writing a slice it
believes its own copy. So a slice that it created is back within 60 s, and one that it only updated,
as a new instance does, may never be.
"""

import asyncio
import contextlib
import time

from kubeletkit.check.dra._fixture import Fixture
from kubeletkit.check.runner import Failure, Skip, requirement, time_left
from kubeletkit.internal.model import Json

_GO_HELPER_SECONDS = 60.0
_GRACE_SECONDS = 5.0


@requirement(
    "kubelet-restart",
    "registers and publishes again after a kubelet restart",
    then="deletes the node's slices when it starts, and asks every socket in plugins_registry anew",
    fix="keep serving the Registration service, and create the slices that go missing",
)
async def kubelet_restart(fixture: Fixture) -> str:
    await fixture.published()
    await fixture.connected()
    before, began = set(fixture.devices()), time.monotonic()
    await fixture.restart_kubelet()
    await fixture.await_registered("it to register with the restarted kubelet")
    registered = time.monotonic()
    try:
        await await_slices(fixture, before)
    except _Missing as failure:
        fixture.late_return = failure
        raise
    note = f"after {time.monotonic() - began:.2f} s"
    if time.monotonic() - registered > fixture.host.settings.waits.prompted:
        fixture.late_return = note
    return note


@requirement(
    "slices-return",
    "publishes its slices again when they are deleted",
    then="deletes them after 30 s without a connection, and the devices are then gone for good",
    fix="watch your slices, and create those that are missing",
)
async def slices_return(fixture: Fixture) -> str:
    if isinstance(fixture.late_return, Failure):
        raise fixture.late_return
    if fixture.late_return:
        return f"{fixture.late_return}, in kubelet-restart"
    await fixture.published()
    before, began = set(fixture.devices()), time.monotonic()
    if not await fixture.delete_slices():
        raise Skip("it has no slices for this node alone")
    await await_slices(fixture, before)
    return f"after {time.monotonic() - began:.2f} s"


async def roll_out(fixture: Fixture, gap: float = 0.0) -> dict[str, Json]:
    """Stop the program and, `gap` seconds later, have a new instance take over its slices.

    Returns the devices as the old instance left them.
    """
    await fixture.published()
    start_up = await fixture.start_afresh()
    await fixture.started()
    with contextlib.suppress(TimeoutError):  # How it stops is another check's matter.
        await asyncio.wait_for(fixture.program.stop(), _GRACE_SECONDS)
    await fixture.host.kill_all()
    left = fixture.devices()
    await asyncio.sleep(gap)
    await fixture.connected()
    # An instance that agrees with the slices writes nothing, so allow what the last one needed.
    ready = fixture.program.started_at + start_up * 1.25 + 0.5
    await fixture.host.pause("it to take over", min(ready - time.monotonic(), time_left() / 4))
    await fixture.host.until(fixture.has_slices, "its slices")
    return left


class _Missing(Failure):
    """The slices did not come back."""


async def await_slices(fixture: Fixture, before: set[str]) -> None:
    began, what = time.monotonic(), "its slices to come back"
    if not await fixture.host.until(
        lambda: fixture.pools() and fixture.devices().keys() >= before,
        what,
        seconds=min(fixture.host.settings.waits.slices, time_left()),
    ):
        waited = time.monotonic() - began
        hint = f"; Kubernetes' Go helper can take {_GO_HELPER_SECONDS:g} s, so raise --timeout"
        raise _Missing(
            f"gave up after {waited:.0f} s of waiting for {what}"
            + (hint if waited <= _GO_HELPER_SECONDS else "")
        )
