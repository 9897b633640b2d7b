"""A claim that a PodGroup shares, while its feature gate goes on, off and on again."""

from kubeletkit.e2e.harness import (
    Case,
    container_status,
    eventually,
    is_ready,
    needs,
    phase,
    restarts,
    scenario,
    together,
)
from kubeletkit.e2e.harness.waiting import Objects
from kubeletkit.e2e.suites._groups import ENTRY, GATE, Group, switch
from kubeletkit.e2e.suites.drivers import NEEDS, SampleDriver
from kubeletkit.internal.model import Json, name, uid


@scenario(
    "WC-1",
    "a PodGroup's claim survives its gate going on, off and on",
    needs=[*NEEDS, needs.kubelet("1.37"), needs.gate(GATE, on=None), needs.switch_gates],
)
async def test_gate_cycle(case: Case) -> None:
    async def works(member: str) -> Json:
        running = await case.ready(member)
        assert (await case.env(member))["user_a"] == "b"
        return running

    async def set_gate(on: bool) -> None:
        slices = await driver.published()
        await switch(case, group_claims=on)
        await driver.published(unlike=slices)

    def is_stable(claims: Objects) -> bool:
        assert [uid(each) for each in claims.values()] == [uid(claim)], f"there are {list(claims)}"
        assert claims[name(claim)]["status"]["reservedFor"] == [group.reservation]
        return True

    def is_waiting(member: Json) -> bool:
        assert not member["spec"].get("nodeName"), "it has a node"
        assert not member["status"].get("resourceClaimStatuses"), "it has a claim"
        return phase(member) == "Pending"

    async def gate_off() -> None:
        await set_gate(False)
        await case.create(group.member("c"))
        why = f"claim {ENTRY['name']} is a PodGroup claim but the {GATE} feature is disabled"
        await case.event("c", "FailedResourceClaimCreation", why)
        await case.hold("c", is_waiting, "waiting, with no claim")
        await case.delete("c")
        await case.delete("b")

    async def gate_on() -> None:
        await set_gate(True)
        await case.create(group.member("d"))
        await works("d")
        await case.until(
            "d", lambda now: now["status"]["resourceClaimStatuses"] == statuses, "told its claim"
        )

    with case.step("gate on: two members share one claim, which is reserved for their group"):
        await switch(case, group_claims=True)
        driver = await SampleDriver.deploy(case, count=1)
        group = await Group.create(case)
        await case.apply(driver.template("template", driver.opaque({"a": "b"})))
        await together(case.create(group.member("a")), case.create(group.member("b")))
        first, _ = await together(works("a"), works("b"))
        statuses = await group.claim_statuses()
        assert [status["name"] for status in statuses] == [ENTRY["name"]]
        claim = await driver.claims.until(
            lambda all: all[statuses[0]["resourceClaimName"]], "the group's claim"
        )
        await driver.claims.until(is_stable, "the claim to be reserved for the group alone")

    stable = "the one claim keeps its UID and is reserved for the group alone"
    with case.step("gate off: a new member gets no claim, and members can be deleted"):
        await driver.claims.hold(is_stable, stable, seconds=0, through=gate_off())

    with case.step("gate on again: a new member shares the same claim"):
        await driver.claims.hold(is_stable, stable, seconds=case.hold_seconds, through=gate_on())

    with case.step("the first member ran undisturbed"):
        now = await works("a")
        assert is_ready(now)
        assert restarts(now) == restarts(first)
        assert container_status(now)["containerID"] == container_status(first)["containerID"]
        assert await driver.calls() == [("prepared", name(claim))]

    with case.step("without members the claim is unprepared, and still the group's"):

        async def unprepared() -> None:
            assert (await driver.calls())[1:] == [("unprepared", name(claim))]

        await case.delete("a", "d")
        await eventually(unprepared, "the driver to unprepare the claim")
        assert is_stable(driver.claims.objects)

    with case.step("deleting the group frees and removes the claim"):
        await group.delete()
        await driver.claims.until(lambda all: not all, "the claim's removal")
