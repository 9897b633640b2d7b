"""ResourceClaims, from the scheduler's allocation to the variable and the device in a container."""

from functools import partial

from kubeletkit.e2e.harness import (
    container,
    container_status,
    eventually,
    needs,
    phase,
    pod,
    restarts,
    scenario,
    together,
)
from kubeletkit.e2e.suites._pod_resources import Api
from kubeletkit.e2e.suites.drivers import NEEDS, SampleDriver, pod_with, using
from kubeletkit.internal.model import uid

# Each has a driver of its own, so it can share the node.
parallel_scenario = partial(scenario, needs=NEEDS, parallel=True)


async def devices_in(case, member, container=None):
    """The sample devices in a container. Each must have its variable, and give zeros when read."""
    env = await case.env(member, container)
    listed = (await case.exec(member, "ls", "/dev", container=container)).split()
    devices = sorted(entry for entry in listed if entry.startswith("dev-"))
    assert devices == sorted(k.lower().replace("_", "-") for k in env if k.startswith("DEV_"))
    for device in devices:
        assert (
            await case.exec(member, "head", "-c2", f"/dev/{device}", container=container) == "\0\0"
        )
    return devices


def allocated(claim):
    results = claim["status"]["allocation"]["devices"]["results"]
    return {result["request"]: result["device"] for result in results}


def reserved_for(claim):
    return sorted(consumer["name"] for consumer in claim["status"].get("reservedFor", ()))


def is_free(claim):
    return not claim["status"].get("allocation") and not claim["metadata"].get("finalizers")


@parallel_scenario("RC-01", "a pod's own claim is prepared, used and given back")
async def test_own_claim(case):
    driver = await SampleDriver.deploy(case)
    await case.apply(driver.claim("own"))

    await case.start(pod_with("p", claim="own"))
    assert await devices_in(case, "p") == ["dev-0"]
    await driver.claims.until(lambda all: reserved_for(all["own"]) == ["p"], "the reservation")

    await case.delete("p")
    assert await driver.calls() == [("prepared", "own"), ("unprepared", "own")]
    await driver.claims.until(lambda all: is_free(all["own"]), "the claim to be deallocated")


@parallel_scenario("RC-02", "a shared claim is prepared once, and kept until its last pod")
async def test_shared_claim(case):
    driver = await SampleDriver.deploy(case)
    await case.apply(driver.claim("shared"))

    await together(*(case.start(pod_with(each, claim="shared")) for each in "abc"))
    assert [await devices_in(case, each) for each in "abc"] == [["dev-0"]] * 3

    await case.delete("a", "b")
    await driver.claims.until(lambda all: reserved_for(all["shared"]) == ["c"], "one reservation")
    assert await driver.calls() == [("prepared", "shared")]
    await case.delete("c")
    assert await driver.calls() == [("prepared", "shared"), ("unprepared", "shared")]


@parallel_scenario("RC-03", "a template gives each pod a claim, and a device passes on")
async def test_template(case):
    driver = await SampleDriver.deploy(case, count=2)
    await case.apply(driver.template("t"))

    a, _ = await together(*(case.start(pod_with(each, template="t")) for each in "ab"))
    held = await devices_in(case, "a")
    assert sorted(held + await devices_in(case, "b")) == ["dev-0", "dev-1"]

    assert phase(await case.create(pod_with("c", template="t"))) == "Pending"
    await case.event("c", "FailedScheduling", "cannot allocate all claims")
    await case.delete("a")
    await case.ready("c")
    assert await devices_in(case, "c") == held
    generated = a["status"]["resourceClaimStatuses"][0]["resourceClaimName"]
    await driver.claims.until(lambda all: generated not in all, "the first pod's claim to go")


@parallel_scenario("RC-04", "a container gets only the requests that it names")
async def test_requests(case):
    driver = await SampleDriver.deploy(case, count=2)
    await case.apply(driver.claim("pair", requests=["left", "right"]))
    members = using("pair", name="both"), using("pair/right", name="one"), container("none")
    early = using("pair/left", name="early") | {"command": ["sh", "-c", "echo /dev/dev-*"]}
    entries = [{"name": "pair", "resourceClaimName": "pair"}]

    await case.start(pod("p", *members, init=[early], resourceClaims=entries))
    devices = await driver.claims.until(lambda all: allocated(all["pair"]), "the allocation")
    assert await devices_in(case, "p", "both") == ["dev-0", "dev-1"]
    assert await devices_in(case, "p", "one") == [devices["right"]]
    assert await devices_in(case, "p", "none") == []
    assert await case.logs("p", "early") == f"/dev/{devices['left']}\n"


@parallel_scenario("RC-05", "a claim's configuration overrides its class's")
async def test_configuration(case):
    driver = await SampleDriver.deploy(case, count=2, class_config={"a": "class", "b": "class"})
    config = driver.opaque({"b": "claim"}), driver.opaque({"a": "$(only) right"}, "right")
    await case.apply(driver.claim("pair", *config, requests=["left", "right"]))
    members = using("pair/left", name="left"), using("pair/right", name="right")

    await case.start(
        pod("p", *members, resourceClaims=[{"name": "pair", "resourceClaimName": "pair"}])
    )
    left, right = await case.env("p", "left"), await case.env("p", "right")
    assert (left["user_a"], left["user_b"]) == ("class", "claim")
    assert (right["user_a"], right["user_b"]) == ("$(only) right", "claim")


@parallel_scenario("RC-06", "bad configuration reaches the pod's events, and harms no other")
async def test_bad_configuration(case):
    driver = await SampleDriver.deploy(case, count=2)
    await case.apply(driver.claim("bad", driver.opaque({"a": 1})))
    await case.apply(driver.claim("good"))

    await case.create(pod_with("bad", claim="bad"))
    await case.event(
        "bad",
        "FailedPrepareDynamicResources",
        "NodePrepareResources failed for ResourceClaim bad: "
        "invalid configuration: a: expected a string, got 1",
    )
    await case.start(pod_with("good", claim="good"))
    assert phase(await case.get("bad")) == "Pending"
    await case.delete("bad")
    assert await driver.calls() == [("prepared", "good")]


@parallel_scenario("RC-07", "a finished pod's claim is unprepared and removed")
async def test_finished_pod(case):
    driver = await SampleDriver.deploy(case)
    await case.apply(driver.template("t"))
    manifest = pod_with("p", template="t", restart="Never")
    manifest["spec"]["containers"][0]["command"] = ["test", "-c", "/dev/dev-0"]

    assert phase(await case.finished(await case.create(manifest))) == "Succeeded"
    assert [what for what, _ in await driver.calls()] == ["prepared", "unprepared"]
    await driver.claims.until(lambda all: not all, "the claim to go while its pod stays")


@parallel_scenario(
    "RC-08",
    "the pod resources API lists claims",
    needs=[*NEEDS, needs.sockets, needs.gate("KubeletPodResourcesDynamicResources")],
)
async def test_pod_resources(case):
    driver = await SampleDriver.deploy(case)
    claim = await case.apply(driver.claim("own"))
    await case.start(pod_with("p", claim="own"))

    listed = await (await Api.open(case)).get(case.namespace, "p")
    (held,) = listed.containers[0].dynamic_resources
    assert (held.claim_namespace, held.claim_name) == (case.namespace, "own")
    (device,) = held.claim_resources
    assert (device.driver_name, device.pool_name) == (driver.name, case.node.name)
    assert device.device_name == "dev-0"
    names = [each.name for each in device.cdi_devices]
    assert names == [f"k8s.{driver.name}/claim={uid(claim)}-0-dev-0"]


@parallel_scenario("RC-09", "a driver's successor finishes its work")
async def test_driver_restart(case):
    driver = await SampleDriver.deploy(case)
    await case.apply(driver.claim("own"))
    await case.start(pod_with("p", claim="own"))

    await case.delete("driver")
    assert await devices_in(case, "p") == ["dev-0"]
    await case.delete("p", wait=False)
    await case.until("p", lambda now: "deletionTimestamp" in now["metadata"], "terminating")
    await case.hold("p", lambda now: True, "kept while nobody can unprepare its claim")

    await driver.start("successor")
    await case.gone("p")
    assert await driver.calls("successor") == [("unprepared", "own")]


@parallel_scenario("RC-10", "a rolling upgrade never withdraws the devices")
async def test_rolling_upgrade(case):
    driver = await SampleDriver.deploy(case, count=2)
    await case.apply(driver.template("t"))
    await case.start(pod_with("a", template="t"))
    before = {key: uid(found) for key, found in (await driver.published()).items()}

    async def upgrade():
        await driver.start("new")
        await case.start(pod_with("b", template="t"))
        await case.delete("driver")
        await case.delete("a")
        await case.start(pod_with("c", template="t"))

    await driver.slices.hold(
        lambda all: {key: uid(found) for key, found in all.items()} == before,
        "the slices stay",
        seconds=case.hold_seconds,
        through=upgrade(),
    )
    assert [(await case.env(each))["PREPARED_BY"] for each in "bc"] == ["new", "new"]
    assert [what for what, _ in await driver.calls("new")] == ["prepared", "unprepared", "prepared"]


@scenario(
    "RC-11",
    "a device's health shows in its pod's status",
    needs=[
        *NEEDS,
        needs.feature("DRAHealthStream", in_api_server=False),
        needs.gate("ResourceHealthStatus", on=None),
        needs.switch_gates,
    ],
)
async def test_health(case):
    await case.node.set_feature_gates({"ResourceHealthStatus": True})
    driver = await SampleDriver.deploy(case)
    # Kubelet 1.34 shows no health unless the claim has the name of the pod's entry.
    await case.apply(driver.claim("device"))
    await case.start(pod_with("p", claim="device"))

    async def shows(health):
        def check(now):
            entries = container_status(now)["allocatedResourcesStatus"]
            seen = [(e["name"], [r["health"] for r in e.get("resources", ())]) for e in entries]
            assert seen == [("claim:device", [health])], f"it shows {seen}"
            return restarts(now) == 0

        await case.until("p", check, f"holding a device that is {health}")

    await shows("Healthy")
    for health, offered in (("Unhealthy", 0), ("Healthy", 1)):
        await case.exec("driver", "sh", "-c", "kill -USR1 1")
        await shows(health)
        await driver.published(offered)


@scenario(
    "RC-12",
    "pods keep their devices over a kubelet restart, and slices come back",
    needs=[*NEEDS, needs.restart],
)
async def test_kubelet_restart(case):
    driver = await SampleDriver.deploy(case)
    await case.apply(driver.claim("shared"))
    await case.start(pod_with("a", claim="shared"))
    before = await driver.published()

    await case.node.restart()
    await driver.published(unlike=before)
    await driver.registered(times=2)
    await case.start(pod_with("b", claim="shared"))
    assert await devices_in(case, "a") == await devices_in(case, "b") == ["dev-0"]
    assert restarts(await case.get("a")) == 0

    await case.delete("a", "b")
    assert await driver.calls() == [("prepared", "shared"), ("unprepared", "shared")]


@scenario(
    "RC-13",
    "after a reboot a claim is prepared again before its pod starts",
    needs=[*NEEDS, needs.reboot],
)
async def test_reboot(case):
    driver = await SampleDriver.deploy(case)
    await case.apply(driver.claim("own"))
    await case.start(pod_with("p", claim="own"))
    before = await driver.published()

    await case.node.restart(reboot=True)
    await driver.published(unlike=before)
    # A kubelet that has failed to prepare tries again in over a minute, or when the pod changes.
    await case.client.patch(case.url("pods", "p"), {"metadata": {"annotations": {"retry": "now"}}})
    await case.until("p", lambda now: restarts(now) == 1, "restarted")
    await case.ready("p")
    assert await eventually(lambda: devices_in(case, "p"), "an exec") == ["dev-0"]
    assert (await case.env("p"))["PREPARE_CALLS"] == "2"
