"""Every check fails the plugin that has its fault."""

import asyncio
import os
import sys
from pathlib import Path

import pytest

from kubeletkit.check.deviceplugin import CHECKS, _fixture, _kubelet, _lifecycle, open_fixture
from kubeletkit.check.host import Settings, Waits
from kubeletkit.check.runner import run_checks, select

PLUGIN = Path(__file__).with_name("faulty_plugin.py")

FAULTS = [
    ("registers", "silent", "FAIL", "nothing registered within"),
    ("api-version", "old_version", "FAIL", "['v1alpha']"),
    ("resource-name", "no_domain", "FAIL", "needs a domain"),
    ("endpoint", "full_path", "FAIL", "is not a file name"),
    ("serves-first", "registers_first", "FAIL", "nothing spoke gRPC"),
    ("options", "no_options", "FAIL", "code = Unimplemented"),
    ("registers-once", "registers_twice", "FAIL", "already connected"),
    ("options-agree", "options_differ", "WARN", "only Register sets pre_start_required"),
    ("first-list", "no_list", "FAIL", "waiting for the first device list"),
    ("first-list", "no_list stream_ends", "FAIL", "sent no list: ListAndWatch returned"),
    ("list-size", "huge_list", "FAIL", "larger than max"),
    ("stream-stays-open", "stream_ends", "FAIL", "ListAndWatch returned"),
    ("device-ids", "duplicate_id", "FAIL", "'a' more than once"),
    ("id-length", "long_id", "WARN", "a" * 64),
    ("health-values", "lower_case", "FAIL", "'healthy'"),
    ("topology", "numa_minus_one", "WARN", "[-1]"),
    ("topology", "numa_absent", "WARN", "[4096], and this machine has ["),
    ("second-stream", "one_stream", "WARN", "without a list"),
    ("allocate", "no_response", "FAIL", "0 container responses"),
    ("allocate", "stuck_allocate", "FAIL", "waiting for the answer to Allocate('a')"),
    ("allocate", "one_at_a_time", "FAIL", "Allocate('a', 'b')"),
    ("allocate-again", "allocates_once", "FAIL", "in use"),
    ("same-reply", "counts", "WARN", "'N=0', 'N=1'"),
    ("allocate-quickly", "slow_allocate", "WARN", "Allocate took"),
    ("unknown-id", "takes_unknown", "FAIL", "succeeded"),
    ("unknown-id", "dies_of_unknown", "FAIL", ""),
    ("unhealthy-id", "takes_unhealthy", "WARN", "Allocate('broken')"),
    ("paths", "missing_device", "FAIL", "/dev/no-such does not exist"),
    ("paths", "plain_file", "FAIL", "is not a device file"),
    ("paths", "relative", "FAIL", "'m' is not absolute"),
    ("cdi-names", "wrong_cdi", "FAIL", "unresolvable CDI devices example.com/widget=x"),
    ("preferred-allocation", "ignores_required", "FAIL", "including 'c', chose 'a', 'b'"),
    ("pre-start", "pre_starts_once", "FAIL", "the second PreStartContainer"),
    ("kubelet-restart", "ignores_restart", "FAIL", "register with the restarted kubelet"),
    ("retries", "gives_up", "WARN", "exited with status 1 when Register failed"),
    ("reconnects", "ignores_drop", "WARN", "after its stream ended"),
    ("after-kill", "trips_on_leftover", "FAIL", "exited with status 1"),
    ("stable-ids", "random_ids", "FAIL", "and now has"),
    ("fresh-socket", "fixed_name", "WARN", "both used widget.sock"),
    ("fresh-socket", "clock_name", "WARN", "differ only by the clock"),
    ("before-kubelet", "gives_up", "FAIL", "exited with status 1"),
    ("overlap", "last_list", "FAIL", "last list withdrew the devices"),
    ("overlap", "fixed_name", "WARN", "do not use maxSurge"),
    ("stops", "ignores_term", "FAIL", "to end on SIGTERM"),
    ("stops", "exits_with_1", "FAIL", "exited with status 1"),
    ("stops", "no_handler", "FAIL", "as process 1 of a container it would ignore it"),
    ("stops", "reraises", "WARN", "only to die of it"),
    ("removes-socket", "leaves_socket", "WARN", "it left 'widget"),
    ("keeps-cdi-files", "removes_cdi", "WARN", "unresolvable"),
]
# These end only when their time is up.
HANGS = {"silent", "no_list", "stuck_allocate", "ignores_restart", "ignores_term"}
# A check watches for these only briefly, so the test waits for them first.
SYMPTOMS = {
    "registers_twice": lambda attempt: attempt.refusal,
    "stream_ends": lambda attempt: attempt.ended,
}


def test_every_check_has_a_fault():
    assert {row[0] for row in FAULTS} == {check.id for check in CHECKS}


@pytest.mark.parametrize(
    ("check", "fault", "outcome", "seen"), FAULTS, ids=[f"{row[0]}-{row[1]}" for row in FAULTS]
)
async def test_a_fault_is_found(check, fault, outcome, seen, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setattr(_fixture, "_QUIET_SECONDS", 0)
    if fault == "gives_up":
        monkeypatch.setattr(_lifecycle, "_OPTIONAL_SECONDS", 60)
    if fault == "registers_first":
        monkeypatch.setattr(_kubelet, "_DIAL_TIMEOUT", 0.2)
    command = [sys.executable, str(PLUGIN), *fault.split()]
    settings = Settings(command, 60, isolate=False, waits=Waits(starting=0))
    async with open_fixture(settings) as fixture:
        await fixture.start_first()
        if symptom := SYMPTOMS.get(fault):
            attempts = fixture.kubelet.attempts
            assert await fixture.host.until(lambda: any(map(symptom, attempts)), "", seconds=60)
        if fault in HANGS - {"silent"}:
            await asyncio.wait_for(
                fixture.attempts() if fault == "no_list" else fixture.serving(), 60
            )
        if check == "before-kubelet":
            await asyncio.wait_for(fixture.serving(), 60)
            fixture.start_up = 60  # However busy the machine, it finds no kubelet.
        timeout = 2 if fault in HANGS else 60
        [result] = [r async for r in run_checks(select(CHECKS, [check]), fixture, timeout)]
    assert result.outcome == outcome, result
    assert seen in result.seen
    assert result.consequence
    assert result.fix


async def test_a_socket_that_the_starting_kubelet_removed_is_named_as_the_cause(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    command = [sys.executable, str(PLUGIN), "listens_once", "gives_up"]
    async with open_fixture(Settings(command, 60, isolate=False)) as fixture:
        await fixture.serving()

        async def until_it_listens(*_):
            while "listening" not in fixture.last_lines():
                await asyncio.sleep(0.01)

        monkeypatch.setattr(fixture.host, "pause", until_it_listens)
        monkeypatch.setattr(_kubelet, "_DIAL_TIMEOUT", 0.2)
        [result] = [r async for r in run_checks(select(CHECKS, ["before-kubelet"]), fixture, 60)]
    assert result.outcome == "FAIL"
    assert "had removed when it started; the kubelet refused it: nothing spoke gRPC" in result.seen
    assert "listen again" in result.fix
