"""RS: in-place resize of containers and sidecars, checked down to the cgroup files."""

import re

from kubeletkit.e2e.harness import (
    Case,
    condition,
    container_status,
    eventually,
    scenario,
    scenarios,
)
from kubeletkit.e2e.harness.api import ApiError
from kubeletkit.e2e.harness.waiting import Hopeless
from kubeletkit.e2e.suites._resize_cases import DUMMY, REFUSALS, RESIZES, Refusal, Resize, Size
from kubeletkit.e2e.suites._resize_checks import (
    IN_PROGRESS,
    NAME,
    PENDING,
    Subject,
    check_spec,
    check_status,
    is_complete,
    manifest,
    send_patch,
)
from kubeletkit.internal.model import Json


# First, as it is the slowest: a kubelet takes a while to measure a new pod.
@scenario("RS-U1", "a memory limit below usage fails", parallel=True, security="restricted")
async def test_memory_limit_below_usage(case: Case) -> None:
    start, lower, too_low = ({"c1": Size(memory=size)} for size in ("20Mi", "15Mi", "10Ki"))
    subject = await Subject.start(case, start)
    await subject.resize(lower)
    if case.cgroup(await case.get(NAME)) is None:
        return  # Without a cgroup there is no usage to be below.

    with case.step("resize to 10Ki"):
        await subject.ask(too_low)

        def failed(now: Json) -> object:
            # Its conditions alone would not do: a kubelet may set them a moment late.
            if container_status(now)["resources"]["limits"]["memory"] == "10Ki":
                raise Hopeless("it reports that limit as applied")
            progress = condition(now, IN_PROGRESS) or {}
            below = re.search(r"memory limit \(\d+\) below current usage", progress["message"])
            return below and progress["reason"] == "Error" and not condition(now, PENDING)

        await case.until(NAME, failed, "refused a limit below its usage")

    with case.step("allocated, but not actuated"):
        now = await case.get(NAME)
        assert not is_complete(now)
        check_status(now, allocated=too_low, actual=lower)
        subject.check_cgroups(now, lower)
        subject.check_restarts(now)

    await subject.resize(start)


@scenarios(RESIZES, parallel=True, security="restricted")
async def test_resize_and_roll_back(case: Case, row: Resize) -> None:
    if any(DUMMY in size.other for size in row.before.values()):
        await case.enter(case.node.advertising(DUMMY, 123))
    subject = await Subject.start(case, row.before)
    await subject.resize(row.after, row.restarted)
    if row.rolls_back:
        await subject.resize(row.before, row.restarted)


@scenario("RS-R1", "read and replace the subresource", parallel=True, security="restricted")
async def test_read_and_replace(case: Case) -> None:
    subject = await Subject.start(case, {"c1": Size("20m/-", "20Mi/-")})
    subject.layout = {"c1": Size("25m/-", "25Mi/-")}
    path = case.url("pods", NAME, "resize")

    def grow(current: Json) -> None:
        assert current["metadata"]["generation"] == 1
        current["spec"]["containers"][0]["resources"]["requests"] = {"cpu": "25m", "memory": "25Mi"}

    async def same_as_the_pod() -> None:
        assert await case.client.get(path) == await case.get(NAME)

    with case.step("replace"):
        reply = await case.client.update(path, grow)
        assert reply["metadata"]["generation"] == 2
        check_spec(reply, subject.layout)
        await subject.completes(reply)
        await eventually(same_as_the_pod, "the subresource to equal the pod")


@scenarios(REFUSALS, parallel=True, security="restricted")
async def test_refused_patch(case: Case, row: Refusal) -> None:
    subject = None
    if any(size.kind == "init" for size in row.before.values()):
        await case.create(manifest(row.before))  # Its init container never ends.
    else:
        subject = await Subject.start(case, row.before)

    with case.step("patch"):
        try:
            await send_patch(case, row.before, row.after)
        except ApiError as refusal:
            status, message = refusal.status, refusal.message
        else:
            raise AssertionError("the patch was accepted")
        assert status == 422, message
        assert row.error in message

    with case.step("nothing has changed"):
        now = await case.get(NAME)
        assert now["metadata"]["generation"] == 1
        check_spec(now, row.before)
        if subject:
            await subject.verify()
