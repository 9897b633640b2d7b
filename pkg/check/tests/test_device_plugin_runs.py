"""Whole runs: good plugins, however they differ, and programs that are no plugin at all."""

import os
import sys
from pathlib import Path

import pytest

from kubeletkit.check.deviceplugin import CHECKS, _lifecycle, open_fixture
from kubeletkit.check.host import Settings
from kubeletkit.check.runner import run_checks, select

BARE = str(Path(__file__).with_name("faulty_plugin.py"))

OURS = """
import os, sys
from pathlib import Path
from kubeletkit.internal.cdi import ContainerEdits
from kubeletkit.internal.cdi.spec import Spec
from kubeletkit.internal.cdi.files import write_spec
from kubeletkit.deviceplugin import Allocation, Device, DeviceNode, DevicePlugin

class Widgets(DevicePlugin):
    resource = "example.com/widget"

    def devices(self):
        spec = Spec(self.resource, {"all": ContainerEdits(env={"W": "1"})})
        write_spec(Path(os.environ["CDI_ROOT"]), spec)
        return [Device("a"), Device("b", numa_nodes=[0]), Device("c", healthy=False)]

    def allocate(self, devices):
        nodes = [DeviceNode("/dev/null")]
        return Allocation(device_nodes=nodes, cdi_devices=["example.com/widget=all"])

    def prefer(self, available, required, count):
        return available

    def pre_start(self, devices):
        pass

Widgets().run(registration=sys.argv[1])
"""

NONSENSE = """
import os, socket
server = socket.socket(socket.AF_UNIX)
server.bind(os.environ["KUBELET_ROOT"] + "/plugins_registry/x.sock")
server.listen()
while True:
    server.accept()[0].send(b"HTTP/1.0 418 teapot")
"""


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    monkeypatch.setattr(_lifecycle, "_OPTIONAL_SECONDS", 60)  # for a busy machine
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))


async def run(*command, only=(), timeout=60, resources=0):
    async with open_fixture(Settings(command, timeout, isolate=False)) as fixture:
        if resources:  # The checks wait only briefly for each further one.
            await fixture.start_first()
            assert await fixture.host.until(
                lambda: len(fixture.kubelet.attempts) >= resources, "", seconds=60
            )
        return {r.id: r async for r in run_checks(select(CHECKS, only), fixture, timeout)}


def not_passed(results):
    return {id_: result.outcome for id_, result in results.items() if result.outcome != "PASS"}


@pytest.mark.parametrize(
    ("registration", "skipped"), [("direct", []), ("watcher", ["options-agree", "retries"])]
)
async def test_a_plugin_on_our_library_passes_everything(registration, skipped):
    results = await run(sys.executable, "-c", OURS, registration)
    assert not_passed(results) == dict.fromkeys(skipped, "SKIP")


async def test_five_resources_and_a_fixed_socket_name_are_no_failure():
    results = await run(sys.executable, BARE, "five_resources", "fixed_name", resources=5)
    assert not_passed(results) == {"fresh-socket": "WARN", "overlap": "WARN"}
    assert results["allocate"].seen == (
        "skipped, with no healthy devices: example.com/other2, example.com/other3"
    )


async def test_a_plugin_may_take_6_s_to_notice_a_restart():
    [result] = (
        await run(sys.executable, BARE, "slow_to_notice", only=["kubelet-restart"])
    ).values()
    assert result.outcome == "PASS"
    assert float(result.seen.split()[1]) > 3


async def test_a_plugin_with_no_devices_is_skipped_with_that_reason():
    [result] = (await run(sys.executable, BARE, "empty", only=["allocate"])).values()
    assert (result.outcome, result.seen) == ("SKIP", "no healthy devices: example.com/widget")


async def test_a_crash_fails_one_check_and_the_rest_get_a_new_instance():
    only = ["unknown-id", "paths", "cdi-names"]
    results = await run(sys.executable, BARE, "dies_of_unknown", only=only)
    assert not_passed(results) == {"unknown-id": "FAIL"}
    assert "panic: nil map" in results["unknown-id"].output


async def test_a_plugin_that_exits_when_refused_fails_only_the_check_that_says_why():
    results = await run(sys.executable, BARE, "no_domain", "gives_up")
    assert [id_ for id_, result in results.items() if result.outcome == "FAIL"] == ["resource-name"]


async def test_a_program_that_exits_fails_with_its_last_lines_and_the_rest_is_skipped():
    results = await run("sh", "-c", "seq 100; echo no driver >&2; exit 3")
    first = results.pop("registers")
    assert (first.outcome, first.output[-2:]) == ("FAIL", ["100", "no driver"])
    assert "exited with status 3" in first.seen
    assert {result.outcome for result in results.values()} == {"SKIP"}


async def test_a_check_run_alone_fails_if_it_cannot_be_made():
    assert not_passed(await run("true", only=["topology"])) == {"topology": "FAIL"}


async def test_a_flood_of_output_is_cut_and_does_not_stop_the_clock():
    results = await run("sh", "-c", "while :; do printf '%09999d' 0; done", timeout=3)
    assert results["registers"].outcome == "FAIL"
    assert sum(map(len, results["registers"].output)) < 4000


async def test_a_socket_that_speaks_nonsense_is_named():
    async with open_fixture(
        Settings([sys.executable, "-c", NONSENSE], 0.1, isolate=False)
    ) as fixture:
        await fixture.start_first()
        await fixture.host.until(lambda: fixture.kubelet.watcher_failure, "", seconds=60)
        [result] = [r async for r in run_checks(select(CHECKS, ["registers"]), fixture, 1)]
    assert result.outcome == "FAIL"
    assert "could not use x.sock: failed to get plugin info" in result.seen
