"""What the library promises about `prepare` and `unprepare`, over real gRPC."""

import asyncio
import shutil
import threading

import pytest

from kubeletkit.core import Quantity, UsageError
from kubeletkit.dra import ContainerEdits, Device, Driver, Hook, _journal
from kubeletkit.internal.cdi.files import resolve
from kubeletkit.proto.dra.v1beta1 import api_pb2 as beta_pb2
from kubeletkit.proto.dra.v1beta1 import api_pb2_grpc as beta_grpc

from .drivers import Settings, Widgets
from .fakes import DRIVER, NODE, container, opaque, pod, until


def environment(node, result):
    assert result.error == ""
    names = [name for device in result.devices for name in device.cdi_device_ids]
    return resolve(names, [node.paths.cdi]).env


def files(node):
    folders = node.paths.cdi, node.paths.plugins
    return [path for folder in folders for path in folder.rglob("*") if path.is_file()]


async def test_a_claim_goes_from_the_kubelet_to_container_edits_and_back(node):
    node.api.claim(devices=["w0", "w2"], config=[opaque({"speed": 5})])
    async with node.serve(driver := Widgets()), node.kubelet() as kubelet:
        await node.connected()
        await kubelet.prepare(pod())
        names = kubelet.cdi_devices(pod(), container("c"))
        assert resolve(names, [node.paths.cdi]).env == {"w0": "5", "w2": "5"}
        await kubelet.unprepare("uid-p")
    assert driver.calls == [("prepare", "c"), ("unprepare", "c")]
    assert files(node) == []


async def test_an_old_kubelet_is_served_too(node):
    node.api.claim()
    async with node.calling(Widgets()) as call:
        claims = [beta_pb2.Claim(namespace="ns", name="c", uid="uid-c")]
        stub = beta_grpc.DRAPluginStub(call.connection)
        reply = await stub.NodePrepareResources(beta_pb2.NodePrepareResourcesRequest(claims=claims))
    assert environment(node, reply.claims["uid-c"]) == {"w0": "1"}


async def test_the_allocation_reaches_the_author(node):
    share = {"device": "w1", "request": "main/small", "consumedCapacity": {"memory": "1Gi"}}
    node.api.claim(
        devices=[
            share | {"shareID": "s1", "adminAccess": True},
            share | {"shareID": "s2", "request": "extra"},
            {"device": "theirs", "driver": "other.io"},
        ],
        config=[opaque({"speed": 2}, requests=["extra"])],
    )
    async with node.calling(driver := Widgets()) as call:
        result = await call.prepare()

    first, second = driver.claims[0].devices
    assert vars(first) == {
        "pool": "node-1",
        "attributes": {},
        "status": None,
        "name": "w1",
        "request": "main/small",
        "config": Settings(),
        "data": 1,
        "admin_access": True,
        "share_id": "s1",
        "consumed_capacity": {"memory": Quantity("1Gi")},
    }
    assert (second.config, second.admin_access) == (Settings(2), False)
    assert [(d.request_names, d.pool_name, d.share_id) for d in result.devices] == [
        (["main"], NODE, "s1"),
        (["extra"], NODE, "s2"),
    ]
    assert result.devices[0].cdi_device_ids != result.devices[1].cdi_device_ids


async def test_repeats_at_once_and_after_a_restart_get_one_answer_from_one_call(node):
    node.api.claim()
    async with node.calling(first := Widgets()) as call:
        answers = await asyncio.gather(*(call.prepare() for _ in range(5)))
    async with node.calling(second := Widgets()) as call:
        assert answers == [await call.prepare()] * 5
        assert [(await call.unprepare()).error for _ in range(2)] == ["", ""]
    assert (first.calls, second.calls) == ([("prepare", "c")], [("unprepare", "c")])


@pytest.mark.parametrize("loss", ["the CDI folder", "the boot"])
async def test_after_a_reboot_prepare_runs_again_and_the_cdi_file_is_back(node, loss, monkeypatch):
    class Counting(Widgets):
        async def before(self, hook, claim):
            claim.state["runs"] = claim.state.get("runs", 0) + 1

    node.api.claim()
    async with node.calling(Counting()) as call:
        answer = await call.prepare()
    if loss == "the CDI folder":
        shutil.rmtree(node.paths.cdi)
    else:
        monkeypatch.setattr(_journal, "current_boot", lambda: "another")
    async with node.calling(driver := Counting()) as call:
        assert await call.prepare() == await call.prepare() == answer
    assert environment(node, answer) == {"w0": "1"}
    assert (driver.calls, driver.claims[0].state) == ([("prepare", "c")], {"runs": 2})


async def test_unprepare_has_the_state_when_the_claim_and_the_device_are_gone(node):
    class Noting(Widgets):
        async def before(self, hook, claim):
            claim.state.setdefault("made", []).append(hook)

    node.api.claim(config=[opaque({"speed": 3})])
    async with node.calling(Noting()) as call:
        await call.prepare()
    node.api.claims.clear()
    async with node.calling(driver := Noting([Device("other")])) as call:
        assert (await call.unprepare()).error == ""

    (claim,) = driver.claims
    assert claim.state == {"made": ["prepare", "unprepare"]}
    assert [(d.name, d.config, d.data) for d in claim.devices] == [("w0", Settings(3), None)]
    with pytest.raises(UsageError, match="only while"):
        claim.state["late"] = True
    assert files(node) == []


async def test_one_claims_failure_is_not_the_others(node):
    class Picky(Widgets):
        async def before(self, hook, claim):
            if claim.name == "raises":
                raise OSError("no firmware \udc80")
            if claim.name == "state":
                claim.state["handle"] = object()

    for name, device in {"good": "w0", "raises": "w1", "state": "w2", "damaged": "w2"}.items():
        node.api.claim(name, [device])
    node.api.claim("config", config=[opaque({"sped": 1})])
    node.api.claim("replaced", uid="new")
    node.api.claim("unknown", ["w9"])
    node.api.claim("pending")["status"] = {}
    damaged = node.paths.plugins / DRIVER / "claims" / "uid-damaged.json"
    damaged.parent.mkdir(parents=True)
    damaged.write_text("{")
    expected = {
        "raises": "OSError: no firmware \\udc80",
        "state": "claim.state can hold only JSON values",
        "damaged": f"checkpoint {damaged} cannot be read",
        "config": "invalid configuration: sped: unknown key; did you mean speed?",
        "replaced": "ResourceClaim ns/replaced was replaced: its UID is new, not uid-replaced",
        "unknown": f"the device {NODE}/w9 is not among",
        "pending": "ResourceClaim ns/pending is not allocated",
        "missing": "cannot read ResourceClaim ns/missing",
    }
    async with node.calling(driver := Picky()) as call:
        results = await call.prepare(*expected, "good")
    assert environment(node, results["good"]) == {"w0": "1"}
    assert {name: results[name].error[: len(text)] for name, text in expected.items()} == expected
    assert {name for _, name in driver.calls} == {"good", "raises", "state"}


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("hook", ["prepare", "unprepare"])
@pytest.mark.parametrize("kind", [asyncio.CancelledError, SystemExit, KeyboardInterrupt])
async def test_whatever_a_hook_raises_fails_only_its_own_claim(node, kind, hook, blocking):
    def plain(claim):
        if claim.name == "bad":
            raise kind

    async def coroutine(claim):
        plain(claim)

    driver = Widgets()
    setattr(driver, hook, plain if blocking else coroutine)
    node.api.claim("bad", ["w0"])
    node.api.claim("good", ["w1"])
    async with node.calling(driver) as call:
        results = await call.prepare("bad", "good")
        if hook == "unprepare":
            results = await call.unprepare("bad", "good")
    assert [result.error for result in results.values()] == [kind.__name__, ""]


async def test_a_failed_prepare_is_undone_before_the_next_and_a_failed_unprepare_repeats(node):
    class Flaky(Widgets):
        async def before(self, hook, claim):
            seen.append(dict(claim.state))
            claim.state["by"] = hook
            if len(seen) in (1, 4):
                raise RuntimeError("flaky")

    seen = []
    node.api.claim()
    async with node.calling(driver := Flaky()) as call:
        steps = call.prepare, call.prepare, call.unprepare, call.unprepare
        assert [(await step()).error for step in steps] == ["RuntimeError: flaky", ""] * 2
    assert [hook for hook, _ in driver.calls] == ["prepare", "unprepare"] * 2 + ["unprepare"]
    assert seen == [{}, {"by": "prepare"}, {}, {"by": "prepare"}, {"by": "unprepare"}]
    assert files(node) == []


async def test_a_claim_that_was_allocated_anew_gets_its_new_device(node):
    node.api.claim(devices=["w0"])
    async with node.calling(driver := Widgets()) as call:
        await call.prepare()
        node.api.claim(devices=["w1"])
        assert environment(node, await call.prepare()) == {"w1": "1"}
    assert [claim.devices[0].name for claim in driver.claims] == ["w0", "w0", "w1"]


@pytest.mark.parametrize("uid", ["../../escape", "/tmp/x", "..", "a/b", "a\0", "x" * 300])
async def test_no_uid_can_place_a_file(node, uid):
    node.api.claim(uid=uid)
    async with node.calling(driver := Widgets()) as call:
        for result in (await call.prepare(uid=uid), await call.unprepare(uid=uid)):
            assert result.error.endswith("is not the UID of a ResourceClaim")
    assert (driver.calls, files(node)) == ([], [])


@pytest.mark.parametrize("answer", [[], "W=1", {"w0": ContainerEdits()}])
async def test_a_wrong_answer_from_the_hook_is_explained(node, answer):
    class Wrong(Widgets):
        async def prepare(self, claim):
            return answer

    node.api.claim()
    async with node.calling(Wrong()) as call:
        assert (await call.prepare()).error.startswith("prepare() must return a dict from items")


@pytest.mark.parametrize("env", [{}, {"ALL": "w0,w1"}])
@pytest.mark.parametrize("alone", [True, False])
async def test_edits_for_the_whole_claim_come_once_with_any_of_its_devices(node, alone, env):
    common = ContainerEdits(env=env, hooks=[Hook("createContainer", "/bin/setup")])

    class Whole(Widgets):
        async def prepare(self, claim):
            own = ContainerEdits(env={"FIRST": "1"})
            return common if alone else {claim: common, claim.devices[0]: own}

    node.api.claim(devices=["w0", {"device": "w1", "request": "other"}])
    async with node.calling(Whole()) as call:
        (first,), (second,) = (d.cdi_device_ids for d in (await call.prepare()).devices)
    for names in ([first], [second], [first, second]):
        edits = resolve(names, [node.paths.cdi])
        assert edits.hooks == common.hooks
        assert edits.env.items() >= env.items()
        assert ("FIRST" in edits.env) == (first in names and not alone)


async def test_a_variable_with_two_values_is_reported_without_them(node, caplog):
    class Clashing(Widgets):
        async def prepare(self, claim):
            edits = {
                d: ContainerEdits(env={"KEY": f"secret-{d.name}", "SAME": "1", "MODE": "a"})
                for d in claim.devices
            }
            return edits | {claim: ContainerEdits(env={"MODE": "b"})}

    node.api.claim(devices=["w0", "w1"])
    async with node.calling(Clashing()) as call:
        assert (await call.prepare()).error == ""
    assert "ns/c: w0 and w1 set the variable 'KEY' differently" in caplog.text
    assert "the claim and w0 and w1 set the variable 'MODE'" in caplog.text
    assert "SAME" not in caplog.text
    assert "secret" not in caplog.text


async def test_a_driver_needs_no_more_than_a_name_and_devices(node):
    class Least(Driver):
        name = DRIVER

        def devices(self):
            return [Device("w0")]

    node.api.claim()
    async with node.calling(Least()) as call:
        (device,) = (await call.prepare()).devices
    assert (device.device_name, device.cdi_device_ids) == ("w0", [])


async def test_a_blocking_hook_runs_to_its_end_though_the_kubelet_hangs_up(node):
    class Blocking(Widgets):
        def prepare(self, claim):
            self.calls.append("begun")
            release.wait(60)
            self.calls.append("ended")

    release = threading.Event()
    node.api.claim()
    async with node.calling(driver := Blocking()) as call:
        abandoned = asyncio.create_task(call.prepare())
        await until(lambda: driver.calls)
        abandoned.cancel()
        undo = asyncio.create_task(call.unprepare())
        assert (await call.prepare("missing")).error
        release.set()
        await undo
    assert driver.calls == ["begun", "ended", ("unprepare", "c")]


async def test_two_instances_take_turns_and_finish_each_others_work(node):
    class Exclusive(Widgets):
        async def before(self, hook, claim):
            inside.append(claim.name)
            # A round trip through the other instance gives its hook every chance to begin.
            await (old if self is drivers[1] else new).prepare("missing")
            assert inside == [claim.name]
            inside.clear()

    inside = []
    drivers = [Exclusive([Device(f"w{n}") for n in range(4)]) for _ in range(2)]
    names = [node.api.claim(f"c{n}", [f"w{n}"])["metadata"]["name"] for n in range(4)]
    async with node.calling(drivers[0]) as old, node.calling(drivers[1]) as new:
        answers = await asyncio.gather(old.prepare(*names), new.prepare(*reversed(names)))
        assert answers[0] == answers[1]
        assert not any(result.error for result in answers[0].values())
        assert sorted(drivers[0].calls + drivers[1].calls) == [("prepare", n) for n in names]
        await new.unprepare(*names)
    assert files(node) == []


async def test_without_serialize_a_slow_claim_holds_up_no_other(node):
    class Parallel(Widgets):
        serialize = False

        async def before(self, hook, claim):
            await meeting.wait()

    meeting = asyncio.Barrier(2)
    node.api.claim("c")
    node.api.claim("d", ["w1"])
    async with node.calling(Parallel()) as call:
        assert [result.error for result in (await call.prepare("c", "d")).values()] == ["", ""]
