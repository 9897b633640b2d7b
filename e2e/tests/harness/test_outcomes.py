import asyncio
import io
from types import SimpleNamespace

import pytest

from kubeletkit.e2e.harness import Case, KnownFault, evidence, needs, scenario
from kubeletkit.e2e.runner.engine import batches, run_case
from kubeletkit.e2e.runner.results import Outcome, Report, Result
from tools.qa.parity.differences import unexplained

FAULT = KnownFault("drops it", since="1.25", fixed_in="1.37", symptom="is 0")


class EmptyCluster:
    def __init__(self):
        self.deleted = []

    async def list(self, path, **query):
        return []

    async def delete(self, path):
        self.deleted.append(path)


def node(minor=37, **lacks):
    async def restore():
        pass

    return SimpleNamespace(
        client=EmptyCluster(),
        version=(1, minor),
        version_text=f"v1.{minor}.0",
        hold_seconds=0,
        restore=restore,
        target=SimpleNamespace(logs={}, lacks=lacks, temporary=False, cgroup=None),
    )


@pytest.fixture(autouse=True)
def no_namespace(monkeypatch):
    async def open(case):
        case._opened = True

    monkeypatch.setattr(Case, "open", open)


async def run(body, on, **options):
    return await run_case(scenario("T-1", "test", **options)(body), on)


@pytest.mark.parametrize(
    ("minor", "failure", "outcome", "said"),
    [
        (34, "it is 0", Outcome.KNOWN_FAULT, 'at "stop": v1.34.0 drops it (fixed in 1.37)'),
        (34, None, Outcome.FAILED, "passed, but v1.34.0 is known to fail here"),
        (34, "something else", Outcome.FAILED, 'at "stop": something else'),
        (24, "it is 0", Outcome.FAILED, 'at "stop": it is 0'),
        (37, "it is 0", Outcome.FAILED, 'at "stop": it is 0'),
        (37, None, Outcome.PASSED, ""),
    ],
)
async def test_a_known_fault_excuses_only_its_symptom_on_its_versions(
    minor, failure, outcome, said
):
    async def body(case):
        with case.step("stop", known_fault=FAULT):
            if failure:
                raise AssertionError(failure)

    result = await run(body, node(minor))
    assert result.outcome is outcome
    assert said in result.reason


def test_a_fault_with_no_known_fix_is_expected_only_of_the_release_that_showed_it():
    fault = KnownFault("drops it", since="1.36")
    assert [fault.affects((1, minor)) for minor in (35, 36, 37)] == [False, True, False]


async def test_a_case_whose_need_is_unmet_never_starts():
    on = node(restart="pass --disruptive")
    result = await run(None, on, needs=[needs.restart])
    assert (result.outcome, result.reason) == (Outcome.SKIPPED, "pass --disruptive")
    assert on.client.deleted == []


async def test_a_case_that_could_not_read_cgroups_does_not_count_as_passed():
    async def body(case):
        assert case.cgroup({}) is None

    result = await run(body, node(cgroups="no root"))
    assert (result.outcome, result.reason) == (Outcome.PARTIAL, "cgroups not checked: no root")


async def test_a_failed_clean_up_fails_the_case_and_the_rest_is_still_undone():
    async def body(case):
        case.defer(lambda: case.client.delete("first"))
        case.defer(lambda: case.client.missing())
        case.defer(lambda: case.client.delete("last"))

    on = node()
    result = await run(body, on)
    assert result.outcome is Outcome.FAILED
    assert on.client.deleted[:2] == ["last", "first"]
    assert "/namespaces/e2e-t-1-" in on.client.deleted[2]


async def test_an_interrupted_case_cleans_up():
    started = asyncio.Event()

    async def body(case):
        case.defer(lambda: case.client.delete("mine"))
        started.set()
        await asyncio.Event().wait()

    on = node()
    running = asyncio.create_task(run(body, on))
    await started.wait()
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert on.client.deleted[0] == "mine"


async def test_a_case_that_hangs_is_shown_where():
    async def body(case):
        with case.step("forever"):
            await asyncio.Event().wait()

    result = await run(body, node(), timeout=0.01)
    assert result.reason == 'at "forever": the case ran out of time'
    assert "asyncio.Event().wait()" in result.evidence


def test_only_parallel_neighbours_share_the_node():
    declared = [scenario(id, "", parallel=id.islower())(None) for id in "abCDe"]
    assert ["".join(s.id for s in batch) for batch in batches(declared)] == ["ab", "C", "D", "e"]


def test_the_report_has_a_line_a_case_and_shows_others_text_as_text():
    stream = io.StringIO()
    report = Report(stream)
    report.add("suite", "A-1 fine", Result(Outcome.PASSED, 1.0))
    report.add("suite", "A-2 bad", Result(Outcome.FAILED, 2.0, "[red]\x1b[2J\nmore", "a log"))
    report.add("suite", "A-3 idle", Result(Outcome.SKIPPED, 0.0, "needs 6 CPUs"))
    report.finish()
    lines = stream.getvalue().splitlines()
    assert lines[:3] == [
        "PASS    1.0s A-1 fine",
        "FAIL    2.0s A-2 bad: [red]\\x1b[2J",
        "SKIP    0.0s A-3 idle: needs 6 CPUs",
    ]
    assert "a log" in lines
    assert lines[-2].split() == ["suite", "passed", "failed", "skipped", "known", "faults"]
    assert lines[-1].split() == ["suite", "1", "1", "1", "0"]


def test_the_relevant_log_lines_name_the_case_or_report_trouble():
    lines = ["I1225 other pod", "I1225 ns-1/pod", "E1225 broken", "12:00 WARNING odd", "12:00 fine"]
    assert evidence.relevant(lines, ["ns-1"]) == lines[1:4]


def test_parity_excuses_a_listed_difference_only_on_older_kubelets():
    ours = {"pod/p/a/allocatedResourcesStatus": True, "pod/p/phase": "Running", "same": 1}
    assert unexplained(ours, {"same": 1}, (1, 34)) == {"pod/p/phase": ("Running", None)}
    assert len(unexplained(ours, {"same": 1}, (1, 37))) == 2


async def test_an_object_whose_creation_was_interrupted_is_deleted_too():
    on, sent, answered = node(), asyncio.Event(), asyncio.Event()

    async def create(path, body):
        sent.set()
        await answered.wait()
        return body

    async def body(case):
        await case.apply({"apiVersion": "x/v1", "kind": "DeviceClass", "metadata": {"name": "d"}})

    on.client.create = create
    running = asyncio.ensure_future(run(body, on))
    await sent.wait()
    running.cancel()
    answered.set()
    await asyncio.wait([running])
    assert "/apis/x/v1/deviceclasses/d" in on.client.deleted
