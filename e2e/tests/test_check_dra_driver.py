"""`kubeletkit check dra-driver`: good drivers pass, and each check fails the one with its fault."""

import asyncio
import json
import math
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from kubeletkit.check.dra import CHECKS, Inputs, fixture_on
from kubeletkit.check.host import Settings, Waits
from kubeletkit.check.runner import run_checks, select
from kubeletkit.cluster import Cluster, ClusterOptions
from kubeletkit.core import UsageError
from kubeletkit.internal.kube import connect

FAULTY = [sys.executable, str(Path(__file__).with_name("faulty_driver.py"))]
OURS = [sys.executable, "-m", "kubeletkit.e2e.programs.sample_driver", "sample.example.com", "200"]

FAULTS = [
    ("registers", "silent", "FAIL", "no socket appeared"),
    ("registers", "wrong_type", "FAIL", "no handler registered for plugin type: CSIPlugin"),
    ("registers", "no_notice", "FAIL", "failed to send registration status"),
    ("driver-name", "bad_name", "FAIL", "must be a DNS subdomain"),
    ("api-versions", "old_version", "FAIL", '["1.0.0"]'),
    ("endpoint", "relative_endpoint", "FAIL", "is not below the kubelet's root"),
    ("endpoint", "unserved_version", "FAIL", "in v1beta1.DRAPlugin"),
    ("slices", "wrong_count", "FAIL", "has 1 slices, with resourceSliceCount '2'"),
    ("slices", "other_name", "FAIL", "its slices name 'other.example.com'"),
    ("slices", "bad_device", "FAIL", "refuses its slice: ResourceSlice"),
    ("unique-devices", "twice_listed", "FAIL", "'d0' more than once"),
    ("slices-node", "host_name", "FAIL", "'my-laptop'"),
    ("slices-owner", "no_owner", "WARN", "not owned by the Node"),
    ("numa-nodes", "rich numa_absent", "WARN", "[4096], and this machine has ["),
    ("fields-kept", "binds", "FAIL", "--feature-gates DRADeviceBindingConditions=true"),
    ("fields-kept", "shares", "WARN", "dropped allowMultipleAllocations"),
    ("slices-return", "publishes_once", "FAIL", "its slices to come back; Kubernetes' Go helper"),
    ("prepare", "keyed_by_name", "FAIL", "which is no claim's UID"),
    ("prepare", "hangs", "FAIL", "waiting for the answer to NodePrepareResources"),
    ("prepare", "no_devices", "SKIP", "it publishes no devices"),
    ("devices", "no_pool", "FAIL", "it answered with '/d0'"),
    ("devices", "wrong_request", "FAIL", "not 'device'"),
    ("devices", "empty_answer", "SKIP", "it answers with no devices"),
    ("paths", "empty_answer", "SKIP", "no mounts or device files"),
    ("cdi-names", "old_cdi", "FAIL", "cdiVersion must be at least 0.5.0"),
    ("paths", "missing_device", "FAIL", "/dev/no-such does not exist"),
    ("prepare-again", "prepares_once", "FAIL", "already prepared"),
    ("prepare-again", "fresh_names", "FAIL", "the second time, it answered"),
    ("one-answer", "first_only", "FAIL", "answered for 1 of 2 claims"),
    ("failure-apart", "all_or_nothing", "WARN", "code = Internal"),
    ("stale-uid", "ignores_uid", "FAIL", "whose UID differs"),
    ("stale-uid", "state_by_name", "FAIL", "after an earlier claim of the same name"),
    ("unprepare", "reads_again", "FAIL", "not found"),
    ("unprepare-again", "must_know", "FAIL", "the second time"),
    ("unprepare-unknown", "must_know", "FAIL", "no such claim"),
    ("prepare-anew", "keeps_record", "FAIL", "after unpreparing and preparing: unresolvable"),
    ("prepare-anew", "answers_once", "FAIL", "success with no CDI names"),
    ("removes-cdi-files", "leaves_cdi", "WARN", "it left"),
    ("concurrent", "no_lock", "FAIL", "the device is busy"),
    ("device-status", "rich bare_address", "FAIL", "after preparing, the API server refused"),
    ("device-status", "rich appends_status", "FAIL", "Duplicate value"),
    ("device-status", "rich replaces_status", "FAIL", "another driver's device was gone"),
    ("taints", "rich no_taint", "WARN", "'kubeletkit/broken' is unhealthy"),
    ("two-claims", "double_books", "FAIL", "it prepared 'd0' for a second claim"),
    ("two-claims", "holds_in_memory", "FAIL", "after a restart, it prepared 'd0'"),
    ("two-claims", "trusts_the_api", "FAIL", "once the first claim was deleted"),
    ("two-partitions", "rich ignores_counters", "FAIL", "it prepared 'whole' beside 'd0'"),
    ("held-counters", "rich hides_held", "FAIL", "room for 'whole', though a claim holds 'd0'"),
    ("health", "health_pool", "FAIL", "lacks 'kubeletkit/d0'"),
    ("health", "health_ends", "FAIL", "NodeWatchResources returned"),
    ("health-repeats", "reports_once", "WARN", "stale after 5 s"),
    ("health-repeats", "reports_changes", "WARN", "only 1 of 2 devices"),
    ("kubelet-restart", "one_info", "FAIL", "restarted kubelet; the plugin watcher could not use"),
    ("after-kill", "trips_on_leftover", "FAIL", "exited with status 1"),
    ("restart", "state_in_memory", "FAIL", "after a restart, unpreparing left"),
    ("reboot", "trusts_checkpoint", "FAIL", "after a reboot: unresolvable"),
    ("reboot", "answers_once", "FAIL", "success with no CDI names"),
    ("stable-devices", "random_names", "FAIL", "and now has"),
    ("taint-times", "rich resets_taints", "FAIL", "of kubeletkit/broken moved from"),
    ("rollout-restart", "keeps_only_its_own", "FAIL", "its slices to come back"),
    ("overlap", "clock_socket", "WARN", "differ only by the clock"),
    ("overlap", "sweeps_sockets", "FAIL", "removed the second's socket"),
    ("overlap", "sweeps_registry", "FAIL", "lost its registration socket"),
    ("overlap", "fixed_socket", "WARN", "do not use maxSurge"),
    ("keeps-claims", "sweeps_cdi", "FAIL", "after it stopped: unresolvable"),
    ("stops", "exits_with_1", "FAIL", "exited with status 1"),
    ("stops", "no_handler", "FAIL", "as process 1 of a container it would ignore it"),
    ("removes-socket", "leaves_socket", "WARN", "it left 'faulty-"),
]
# These end only when their time is up. So each is set up first, with plenty of time.
WAITS = {
    "silent": lambda fixture: fixture.start_first(),
    "no_notice": lambda fixture: with_failure(fixture),
    "wrong_count": lambda fixture: with_slices(fixture),
    "other_name": lambda fixture: with_slices(fixture),
    "bad_device": lambda fixture: with_write(fixture),
    "hangs": lambda fixture: with_allocation(fixture),
    "one_info": lambda fixture: fixture.idle(),
}
NOTHING_LEFT_TO_DO = {"silent", "wrong_count", "other_name"}
NEVER_RETURN = {"publishes_once", "keeps_only_its_own"}


async def with_failure(fixture):
    await fixture.registration()
    await fixture.host.until(lambda: "status" in fixture.kubelet.failure, "a failure")


async def with_slices(fixture):
    await fixture.registration()
    await fixture.host.until(fixture.api.slices, "slices")


async def with_write(fixture):
    await fixture.registration()
    await fixture.host.until(lambda: fixture.writes.slices, "a write")


async def with_allocation(fixture):
    await fixture.idle()
    await fixture.claims(0)


@pytest.fixture(scope="module")
def kubeconfig():
    directory = Path(f"/tmp/kk-check-{os.getpid()}")
    gates = {"DRAPartitionableDevices": True, "DRADeviceTaints": True}
    cluster = asyncio.run(Cluster.up(directory, ClusterOptions(node=None, feature_gates=gates)))
    yield cluster.kubeconfig
    asyncio.run(cluster.down())
    shutil.rmtree(directory, ignore_errors=True)


@pytest.fixture
def check(kubeconfig, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))

    async def run(command, only=(), inputs=None, before=None, limit=5, **waits):
        settings = Settings(command, 120, waits=Waits(starting=0, **waits))
        async with connect(kubeconfig) as client:
            await client.delete("/apis/resource.k8s.io/v1/resourceslices")
        async with fixture_on(kubeconfig, settings, inputs or Inputs()) as fixture:
            if before:
                await asyncio.wait_for(before(fixture), 120)
                fixture.host.settings = replace(fixture.host.settings, timeout=limit)
            timeout = fixture.host.settings.timeout
            return [result async for result in run_checks(select(CHECKS, only), fixture, timeout)]

    return run


def test_every_check_has_a_fault():
    assert {row[0] for row in FAULTS if row[2] != "SKIP"} == {check.id for check in CHECKS}


@pytest.mark.parametrize(
    ("only", "fault", "outcome", "seen"), FAULTS, ids=[f"{row[0]}-{row[1]}" for row in FAULTS]
)
async def test_a_fault_is_found(check, only, fault, outcome, seen):
    waits = {"taint": 0, "slices": 0.5 if fault in NEVER_RETURN else math.inf}
    limit = 1 if fault in NOTHING_LEFT_TO_DO else 5
    command = [*FAULTY, *fault.split()]
    (result,) = await check(command, [only], before=WAITS.get(fault), limit=limit, **waits)
    assert (result.outcome, seen in result.seen) == (outcome, True), result


async def test_a_good_driver_passes_every_check(check):
    assert [result for result in await check([*FAULTY, "rich"]) if result.outcome != "PASS"] == []


async def test_the_library_passes_every_check_that_applies(check):
    others = {result.id: result.outcome for result in await check(OURS) if result.outcome != "PASS"}
    lacks = "numa-nodes device-status taints two-partitions held-counters taint-times"
    assert others == dict.fromkeys(lacks.split(), "SKIP")


async def test_a_driver_is_not_stopped_while_it_starts(check):
    results = await check([*FAULTY, "slow_start"], ["after-kill", "stops", "removes-socket"])
    assert [result.outcome for result in results] == ["PASS"] * 3, results


async def test_one_long_wait_for_slices_serves_two_checks(check):
    first, second = await check(FAULTY, ["kubelet-restart", "slices-return"], prompted=0)
    assert (second.outcome, second.seen) == ("PASS", f"{first.seen}, in kubelet-restart")


async def test_slices_that_a_registration_brought_back_are_deleted_again(check):
    async def restart_kubelet(fixture):
        [result] = [r async for r in run_checks(select(CHECKS, ["kubelet-restart"]), fixture, 120)]
        assert result.outcome == "PASS"
        fixture.host.settings = replace(fixture.host.settings, waits=Waits(slices=0.5))

    command = [*FAULTY, "publishes_when_asked"]
    (result,) = await check(command, ["slices-return"], before=restart_kubelet, prompted=math.inf)
    assert (result.outcome, "its slices to come back" in result.seen) == ("FAIL", True), result


async def test_a_driver_that_dies_fails_once_with_its_last_words(check):
    results = await check([*FAULTY, "dies"], ["prepare", "devices", "reboot", "stops"])
    assert [result.outcome for result in results] == ["FAIL", "SKIP", "SKIP", "PASS"], results
    assert "panic: nil map" in results[0].output


def manifests(path, *documents):
    path.write_text("\n---\n".join(map(json.dumps, documents)))
    return path


def claim(**devices):
    request = {"name": "all", "exactly": {"deviceClassName": "faulty", "allocationMode": "All"}}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": "mine"},
        "spec": {"spec": {"devices": {"requests": [request], **devices}}},
    }


async def test_claims_and_custom_resources_reach_the_driver(check, tmp_path):
    group = "faulty.example.com"
    version = {"name": "v1", "served": True, "storage": True}
    crd = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"profiles.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"plural": "profiles", "kind": "Profile"},
            "versions": [version | {"schema": {"openAPIV3Schema": {"type": "object"}}}],
        },
    }
    profile = {"apiVersion": f"{group}/v1", "kind": "Profile", "metadata": {"name": "fast"}}
    config = [{"opaque": {"driver": group, "parameters": {"profile": "fast"}}}]
    inputs = Inputs.load(
        [manifests(tmp_path / "claim.yaml", claim(config=config))],
        [manifests(tmp_path / "setup.yaml", profile, crd)],
    )
    outcomes = [
        (await check([*FAULTY, "needs_setup"], ["devices"], given))[0].outcome
        for given in (None, inputs)
    ]
    assert outcomes == ["FAIL", "PASS"]


async def test_a_claim_that_cannot_be_allocated_gives_the_schedulers_reason(check, tmp_path):
    request = {"name": "many", "exactly": {"deviceClassName": "faulty", "count": 3}}
    inputs = Inputs.load([manifests(tmp_path / "claim.yaml", claim(requests=[request]))])
    (result,) = await check(FAULTY, ["prepare"], inputs)
    assert (result.outcome, "cannot allocate all claims" in result.seen) == ("FAIL", True), result


@pytest.mark.parametrize(
    ("document", "complaint"),
    [
        (claim(request=[]), 'claim.yaml: mine: .*unknown field "spec.devices.request"'),
        (claim() | {"kind": "Pod"}, "holds no ResourceClaim"),
        (claim() | {"apiVersion": "resource.k8s.io/v1beta1"}, "apiVersion: expected one of"),
        (["a list"], "expected keys and values"),
    ],
)
async def test_a_bad_claim_file_is_refused_with_its_name(check, tmp_path, document, complaint):
    with pytest.raises(UsageError, match=complaint):
        await check(FAULTY, inputs=Inputs.load([manifests(tmp_path / "claim.yaml", document)]))


def test_the_command_fails_a_program_that_exits_and_writes_junit(tmp_path):
    done = subprocess.run(
        [
            *(sys.executable, "-c", "from kubeletkit.cli import main; main()"),
            *("check", "dra-driver", "--junit", tmp_path / "junit.xml"),
            *("--", "sh", "-c", "echo no such flag >&2; exit 3"),
        ],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert "exited with status 3" in done.stdout
    assert "no such flag" in done.stdout
    report = ElementTree.parse(tmp_path / "junit.xml")
    assert len(report.findall(".//testcase")) == len(CHECKS)
    assert len(report.findall(".//failure")) == 1
