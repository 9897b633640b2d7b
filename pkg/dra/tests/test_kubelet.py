"""The claim manager, against a driver written on the bare stubs."""

import asyncio
import contextlib
import json
import re
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kubernetes import config

from kubeletkit.core import KubeletKitError
from kubeletkit.dra.kubelet._claim_info import ClaimInfoCache
from kubeletkit.internal.store import CorruptCheckpoint

from .fakes import DRIVER, NODE, BareDriver, container, pod, until

GROUPS = {"DRAWorkloadResourceClaims": True}
GROUP = {"apiGroup": "scheduling.k8s.io", "resource": "podgroups", "name": "g", "uid": "uid-g"}
GROUP_OWNER = {
    "apiVersion": "scheduling.k8s.io/v1beta1",
    "kind": "PodGroup",
    "name": "g",
    "uid": "",
}


@contextlib.asynccontextmanager
async def running(node, driver=None, **options):
    async with (
        (driver or BareDriver()).serving(node.paths) as driver,
        node.kubelet(**options) as kubelet,
    ):
        await node.connected()
        yield kubelet, driver


def refused(text):
    return pytest.raises(KubeletKitError, match=re.escape(text) + "$")


def templated(status, **spec):
    built = pod(resourceClaims=[{"name": "c", "resourceClaimTemplateName": "t"}], **spec)
    return built | {"status": {"resourceClaimStatuses": status}}


@pytest.mark.parametrize("make", [str, config.new_client_from_config])
async def test_the_client_may_be_a_kubeconfig_or_the_official_one(node, make):
    node.api.claim()
    async with running(node, client=make(str(node.kubeconfig))) as (kubelet, _):
        await kubelet.prepare(pod())
        assert [claim.name for claim in kubelet.claims(pod(), container("c"))] == ["c"]


async def test_a_client_of_another_kind_is_refused(node):
    with refused("client must be a kubeconfig's path or an ApiClient, not 6443"):
        async with node.kubelet(client=6443):
            pass


@pytest.mark.parametrize("version", ["v1.DRAPlugin", "v1beta1.DRAPlugin"])
async def test_a_container_gets_the_devices_of_the_requests_it_names(node, version):
    node.api.claim()
    async with running(node, BareDriver(versions=[version, "v1.DRAPlugin"])) as (kubelet, _):
        assert kubelet.claims(pod(), container("c")) == []
        await kubelet.prepare(pod())

        both = [f"{DRIVER}/x=c-a", f"{DRIVER}/x=c-b"]
        assert kubelet.cdi_devices(pod(), container("c")) == both
        assert kubelet.cdi_devices(pod(), container("c/b")) == both[1:]
        assert kubelet.cdi_devices(pod(), container("c/a", "c/b")) == both
        assert kubelet.cdi_devices(pod(), container()) == []
        (listed,) = kubelet.claims(pod(), container("c/a", "c/b"))
        assert [device.cdi_devices for device in listed.devices] == [(name,) for name in both]


async def test_a_shared_claim_is_prepared_for_its_first_pod_and_unprepared_after_its_last(node):
    names = [f"p{n}" for n in range(20)]
    node.api.claim(pods=names)
    async with running(node) as (kubelet, driver):
        await asyncio.gather(*(kubelet.prepare(pod(name)) for name in names))
        await asyncio.gather(*(kubelet.unprepare(f"uid-{name}") for name in names[1:]))
        assert driver.calls == [("prepare", "c")]
        await kubelet.unprepare("uid-p0")
        assert driver.calls == [("prepare", "c"), ("unprepare", "c")]


async def test_each_driver_gets_one_call_with_all_its_claims(node):
    node.api.claim("c", ["w0", {"device": "x", "driver": "other.io"}])
    node.api.claim("d")
    async with (
        BareDriver("other.io").serving(node.paths) as other,
        running(node) as (kubelet, ours),
    ):
        await node.connected(2)
        await kubelet.prepare(pod(claims="cd"))
        assert (ours.calls, other.calls) == ([("prepare", "c", "d")], [("prepare", "c")])
        assert len(kubelet.cdi_devices(pod(), container("c"))) == 4


async def test_a_pod_is_refused_in_the_kubelets_words_before_anything_is_recorded(node):
    node.api.claim("good")
    node.api.claim("theirs", pods=["q"])
    node.api.claim("orphan", [{"device": "x", "driver": "gone.io"}])
    generated = [{"name": "c", "resourceClaimName": "good"}]
    async with running(node) as (kubelet, driver):
        for refused_pod, cause in [
            (templated([]), 'pod "ns/p": ResourceClaim not created yet'),
            (pod(claims=["good", "x"]), 'fetch ResourceClaim x: "x" not found'),
            (
                templated(generated),
                "ResourceClaim ns/good was not created for Pod ns/p (Pod is not owner)",
            ),
            (
                pod(claims=["good", "theirs"]),
                "pod p (uid-p) is not allowed to use ResourceClaim theirs (uid-theirs)",
            ),
            (pod(claims=["good", "orphan"]), "DRA driver gone.io is not registered"),
        ]:
            with refused(f"prepare dynamic resources: {cause}"):
                await kubelet.prepare(refused_pod)
        await kubelet.unprepare("uid-p")
        assert driver.calls == []


async def test_an_entry_that_needs_no_claim_is_skipped(node):
    async with running(node) as (kubelet, driver):
        await kubelet.prepare(needless := templated([{"name": "c"}]))
        assert (driver.calls, kubelet.cdi_devices(needless, container("c"))) == ([], [])


@pytest.mark.parametrize("by_label", [False, True])
async def test_a_member_uses_its_groups_claim_only_with_the_gate_on(node, by_label):
    node.api.claim(pods=[GROUP], owner=GROUP_OWNER)

    def member(group):
        built = templated([{"name": "c", "resourceClaimName": "c"}])
        if by_label:
            built["metadata"]["labels"] = {"kubeletkit.dev/pod-group": group}
        else:
            built["spec"]["schedulingGroup"] = {"podGroupName": group}
        return built

    async with running(node, gates=GROUPS) as (kubelet, _):
        await kubelet.prepare(member("g"))
        with refused("(neither Pod nor PodGroup h is the owner)"):
            await kubelet.prepare(member("h"))
        with refused("is not allowed to use ResourceClaim c (uid-c)"):
            await kubelet.prepare(pod("stranger"))
    async with running(node) as (kubelet, driver):
        assert kubelet.cdi_devices(member("g"), container("c"))
        with refused("(Pod is not owner)"):
            await kubelet.prepare(member("g"))
        await kubelet.unprepare("uid-p")
        assert driver.calls == [("unprepare", "c")]


@pytest.mark.parametrize(
    ("tamper", "cause"),
    [
        (lambda r: setattr(r.claims["uid-c"], "error", "no"), " failed for ResourceClaim c: no"),
        (lambda r: r.claims.get_or_create("z"), " returned result for unknown claim UID z"),
        (lambda r: r.claims.clear(), " skipped 1 ResourceClaims"),
        (lambda r: 1 / 0, ": rpc error: code = Unknown desc = "),
    ],
)
async def test_a_bad_reply_fails_the_call_and_the_claim_is_still_unprepared(node, tamper, cause):
    node.api.claim()
    async with running(node) as (kubelet, driver):
        driver.tamper = tamper
        with pytest.raises(KubeletKitError, match=f"^prepare .*: NodePrepareResources{cause}"):
            await kubelet.prepare(pod())
        with pytest.raises(KubeletKitError, match=f"^unprepare .*: NodeUnprepareResources{cause}"):
            await kubelet.unprepare("uid-p")
        driver.tamper = lambda reply: None
        await kubelet.unprepare("uid-p")
        await kubelet.unprepare("uid-p")
        assert [operation for operation, _ in driver.calls] == ["prepare", *["unprepare"] * 2]


async def test_a_claim_is_prepared_again_after_a_failed_unprepare(node):
    node.api.claim(pods="pq")
    async with running(node) as (kubelet, driver):
        await kubelet.prepare(pod())
        driver.tamper = lambda reply: reply.claims.clear()
        await kubelet.retain([])
        driver.tamper = lambda reply: None
        await kubelet.prepare(pod("q"))
        assert [operation for operation, _ in driver.calls] == ["prepare", "unprepare", "prepare"]


async def test_a_claim_cannot_be_taken_while_it_is_unprepared_or_its_namesake_lingers(node):
    node.api.claim(pods="pq")
    async with running(node) as (kubelet, driver):
        await kubelet.prepare(pod())
        node.api.claim(pods="pq", uid="new")
        with refused("different UID uid-c still exists (previous pod force-deleted?!)"):
            await kubelet.prepare(pod("q"))

        driver.gate.clear()
        leaving = asyncio.create_task(kubelet.unprepare("uid-p"))
        await until(lambda: len(driver.calls) == 2)
        with refused("ResourceClaim c is being unprepared"):
            await kubelet.prepare(pod("q"))
        driver.gate.set()
        await leaving
        await kubelet.prepare(pod("q"))


async def test_a_restart_keeps_devices_and_unprepares_for_pods_that_went_meanwhile(node):
    node.api.claim("c")
    node.api.claim("d", pods="q")
    async with running(node) as (kubelet, _):
        await kubelet.prepare(pod())
        await kubelet.prepare(pod("q", "d"))
    async with running(node) as (kubelet, driver):
        assert len(kubelet.cdi_devices(pod(), container("c"))) == 2
        await kubelet.retain(["uid-p"])
        await kubelet.prepare(pod())
        assert driver.calls == [("unprepare", "d"), ("prepare", "c")]


async def test_the_checkpoint_has_the_kubelets_format_and_precedes_the_call(node):
    node.api.claim()
    path = node.paths.root / "dra_manager_state"
    seen = []
    async with running(node) as (kubelet, driver):
        driver.tamper = lambda reply: seen.append(json.loads(path.read_text()))
        await kubelet.prepare(pod())

    assert seen[0]["Checksum"] == zlib.crc32(seen[0]["Data"].encode())
    assert json.loads(seen[0]["Data"])["ClaimInfoStateList"] == [
        {
            "ClaimUID": "uid-c",
            "ClaimName": "c",
            "Namespace": "ns",
            "PodUIDs": {"uid-p": {}},
            "DriverState": {DRIVER: {"Devices": []}},
        }
    ]
    path.write_text(path.read_text().replace("uid-p", "uid-q"))
    with pytest.raises(CorruptCheckpoint, match="checksum does not match"):
        ClaimInfoCache(path)


async def test_no_driver_is_called_when_the_checkpoint_cannot_be_written(node):
    node.api.claim()
    async with running(node) as (kubelet, driver):
        (node.paths.root / "dra_manager_state").mkdir()
        with pytest.raises(KubeletKitError, match="checkpoint ResourceClaim state: "):
            await kubelet.prepare(pod())
        assert (driver.calls, kubelet.claims(pod(), container("c"))) == ([], [])


KEYS = st.sampled_from(
    ["ClaimUID", "ClaimName", "Namespace", "PodUIDs", "DriverState", "Devices", "PoolName"]
)
VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
)


@given(claims=VALUES, noise=st.none() | st.binary())
def test_any_checkpoint_loads_or_is_reported_corrupt(tmp_path_factory, claims, noise):
    version = "checkpoint.dra.kubelet.k8s.io/v1"
    data = json.dumps(
        {"kind": "DRACheckpoint", "apiVersion": version, "ClaimInfoStateList": claims}
    )
    path = tmp_path_factory.getbasetemp() / "dra_manager_state"
    path.write_bytes(
        noise or json.dumps({"Data": data, "Checksum": zlib.crc32(data.encode())}).encode()
    )
    try:
        records = ClaimInfoCache(path).records
    except CorruptCheckpoint as error:
        assert str(path) in str(error)  # noqa: PT017 - either outcome is right
    else:
        assert len(records) <= len(claims or ())


@pytest.mark.parametrize(
    ("versions", "cause"),
    [
        ([], "empty list of supported gRPC services (aka supported versions)"),
        (
            ["1.0.0", "v2"],
            'none of services supported by the plugin (["1.0.0" "v2"]) are supported by the '
            'kubelet (["v1.DRAPlugin" "v1beta1.DRAPlugin"])',
        ),
    ],
)
async def test_a_driver_with_no_known_version_is_told_so(node, versions, cause):
    async with BareDriver(versions=versions).serving(node.paths) as driver, node.kubelet():
        await until(lambda: driver.statuses)
    endpoint = driver.endpoint(node.paths)
    assert driver.statuses[0].endswith(
        f"DRA driver plugin {DRIVER} at endpoint {endpoint}: {cause}"
    )


async def test_an_endpoint_cannot_register_twice(node):
    async with running(node) as (_, driver), driver.registered(node.paths, "again.sock"):
        await until(lambda: len(driver.statuses) > 1)
    assert driver.statuses[1].endswith(f"already registered for DRA driver plugin {DRIVER}")


async def test_calls_go_to_the_newest_instance_that_is_connected(node):
    node.api.claim()
    new = BareDriver(label="2")
    async with running(node) as (kubelet, old), new.registered(node.paths):
        assert await until(lambda: new.statuses) == [None]
        await kubelet.prepare(pod())
        async with new.answering(node.paths):
            await node.connected(2)
            await kubelet.unprepare("uid-p")
    assert (old.calls, new.calls) == ([("prepare", "c")], [("unprepare", "c")])


async def test_a_driver_that_leaves_during_a_call_fails_it(node):
    node.api.claim()
    driver = BareDriver()
    driver.gate.clear()
    async with node.kubelet() as kubelet, driver.answering(node.paths):
        async with driver.registered(node.paths):
            await node.connected()
            call = asyncio.create_task(kubelet.prepare(pod()))
            await until(lambda: driver.calls)
        with pytest.raises(KubeletKitError, match="rpc error: code = (Canceled|Unavailable)"):
            await call
        with refused(f"unprepare dynamic resources: DRA driver {DRIVER} is not registered"):
            await kubelet.unprepare("uid-p")


async def test_slices_are_deleted_at_the_start_and_after_their_driver_is_lost(node):
    node.api.put_slice("stale", nodeName=NODE, driver=DRIVER)
    node.api.put_slice("elsewhere", nodeName="node-2", driver=DRIVER)
    async with node.kubelet(grace=0.01):
        assert set(node.api.slices) == {"elsewhere"}
        async with BareDriver().serving(node.paths):
            await node.connected()
            node.api.put_slice("ours", nodeName=NODE, driver=DRIVER)
            node.api.put_slice("another", nodeName=NODE, driver="other.io")
        await until(lambda: set(node.api.slices) == {"elsewhere", "another"})
