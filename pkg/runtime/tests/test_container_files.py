"""Logs, records and projected volumes, on real files."""

import asyncio
import os
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.tasks import Tasks
from kubeletkit.runtime import Container, LogReader, NodeFacts, projection
from kubeletkit.runtime.pods import Pod
from kubeletkit.runtime.projection import File
from kubeletkit.runtime.records import Record
from kubeletkit.runtime.volumes import Volumes, check_host_path

NODE = NodeFacts("n", "10.0.0.1", 1000, {})
START = datetime(2026, 1, 1, tzinfo=UTC)
RUNNING = Record(Container("id", "u", "c", 0, "image", START))


def entry(text, tag=b"F", second=0):
    return b"2026-01-01T01:00:%02d.123456789+01:00 stdout %s %s\n" % (second, tag, text)


def read(path, **options):
    with LogReader(path, **options) as reader:
        return b"".join(iter(reader.read, None))


def test_a_line_in_parts_has_one_timestamp_and_since_drops_earlier_lines(tmp_path):
    (tmp_path / "log").write_bytes(entry(b"old") + entry(b"a", b"P", 5) + entry(b" b", second=6))
    found = read(tmp_path / "log", timestamps=True, since=START + timedelta(seconds=1))
    assert found == b"2026-01-01T00:00:05.123456000Z a b\n"


@given(st.lists(st.integers(0, 20), max_size=12), st.integers(0, 13), st.booleans())
def test_tail_counts_whole_lines_however_they_are_stored(parts, tail, unfinished):
    stored = [entry(b"x" * 8000, b"P") * n + entry(b"%d" % i) for i, n in enumerate(parts)]
    lines = [b"x" * 8000 * n + b"%d\n" % i for i, n in enumerate(parts)] + [b"$"] * unfinished
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(b"".join(stored) + entry(b"$", b"P") * unfinished)
        assert read(Path(file.name), tail=tail) == b"".join(lines[-tail:] if tail else [])


@given(st.binary(max_size=60))
def test_a_damaged_line_hides_no_other(junk):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(entry(b"a") + junk + b"\n" + entry(b"b"))
        assert read(Path(file.name)) == b"a\nb\n"


def test_a_reader_waits_for_a_whole_entry_and_follows_a_new_file(tmp_path):
    log = tmp_path / "log"
    log.write_bytes(entry(b"one")[:-2])
    with LogReader(log) as reader:
        assert not reader.read()
        with log.open("ab") as file:
            file.write(b"e\n")
        (tmp_path / "new").write_bytes(entry(b"two"))
        (tmp_path / "new").replace(log)
        assert b"".join(iter(reader.read, None)) == b"one\ntwo\n"


@pytest.fixture
def home(tmp_path):
    home = Pod("u", tmp_path / "disk", tmp_path / "memory")
    home.files("c", 0).directory.mkdir(parents=True)
    return home


@pytest.mark.parametrize(
    ("exit_file", "oom_killed", "outcome"),
    [
        ("0", True, (0, "Completed")),
        ("137", False, (137, "Error")),
        ("137", True, (137, "OOMKilled")),
        ("", False, (255, "Unknown")),
        (None, False, (255, "Unknown")),
    ],
)
def test_the_outcome_is_read_from_what_conmon_left(home, exit_file, oom_killed, outcome):
    files = home.files("c", 0)
    if exit_file is not None:
        (files.directory / "exit").write_text(exit_file)
    files.termination_log.write_text("x" * 5000 + "end")
    record = files.outcome(RUNNING, oom_killed=oom_killed)
    assert (record.container.exit_code, record.container.reason) == outcome
    assert record.container.message == "x" * 4093 + "end"
    files.save(record)
    assert files.load() == record


def test_loading_drops_a_run_that_never_started_and_sets_a_corrupt_record_aside(home):
    home.files("c", 0).save(RUNNING)
    home.files("c", 1).directory.mkdir()
    home.files("d", 0).save(RUNNING)
    home.files("d", 0).checkpoint.path.write_text("junk")
    home.load()
    assert [run.record for run in home.all_runs()] == [RUNNING]
    assert not home.files("c", 1).directory.exists()
    assert [file.read_text() for file in home.on_disk.glob("*corrupt*")] == ["junk"]


def test_publishing_swaps_all_files_at_once_and_only_on_a_change(tmp_path):
    first = {"a": File(b"1", 0o644), "d/b": File(b"2", 0o400)}
    projection.publish(tmp_path, first)
    version = os.readlink(tmp_path / "..data")
    assert (tmp_path / "d/b").stat().st_mode & 0o777 == 0o400
    projection.publish(tmp_path, first)
    assert os.readlink(tmp_path / "..data") == version
    projection.publish(tmp_path, {"a": File(b"3", 0o644)})
    assert (tmp_path / "a").read_bytes() == b"3"
    assert set(os.listdir(tmp_path)) == {"a", "..data", os.readlink(tmp_path / "..data")}


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({"key": "other", "path": "f"}, "configmap references non-existent config key: other"),
        ({"key": "k", "path": "a/../../f"}, "not inside the volume"),
    ],
)
def test_a_bad_item_is_named(item, cause):
    volume = {"configMap": {"name": "m", "items": [item]}}
    with pytest.raises(KubeletKitError, match=cause):
        projection.files({}, volume, NODE, {("configmap", "m"): {"data": {"k": "v"}}}, {})


def test_host_path_types_are_created_or_checked(tmp_path):
    check_host_path(tmp_path / "a/b", "DirectoryOrCreate")
    check_host_path(tmp_path / "a/f", "FileOrCreate")
    check_host_path(tmp_path / "a/f", "File")
    check_host_path(Path("/dev/null"), "CharDevice")
    for name, kind in (("a/f", "DirectoryOrCreate"), ("a/b", "Socket"), ("absent", "Directory")):
        with pytest.raises(KubeletKitError, match="hostPath type check failed"):
            check_host_path(tmp_path / name, kind)


async def test_a_token_is_bound_to_the_pod_and_renewed_before_it_expires(tmp_path):
    requests = asyncio.Queue()

    class Server:
        async def create(self, path, body):
            requests.put_nowait((path, body["spec"]["boundObjectRef"]["uid"]))
            self.issued = getattr(self, "issued", 0) + 1
            expiry = datetime.fromtimestamp(time.time() + (1 if self.issued == 1 else 3600), UTC)
            return {"status": {"token": f"t{self.issued}", "expirationTimestamp": str(expiry)}}

    volume = {"name": "v", "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}}
    pod = {
        "metadata": {"name": "p", "namespace": "ns", "uid": "u"},
        "spec": {"serviceAccountName": "me", "volumes": [volume]},
    }
    volumes = Volumes(pod, tmp_path, tmp_path, client=Server(), node=NODE, group=None)
    await volumes.project()
    assert await requests.get() == ("/api/v1/namespaces/ns/serviceaccounts/me/token", "u")
    assert (volumes.path("v") / "token").read_text() == "t1"
    async with Tasks() as tasks, asyncio.timeout(30):
        tasks.spawn(volumes.keep_current())
        await requests.get()
    assert (volumes.path("v") / "token").read_text() == "t2"
