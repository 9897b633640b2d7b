"""Logs and records, on real files."""

import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.runtime import Container
from kubeletkit.runtime.logs import LogReader
from kubeletkit.runtime.records import Record
from kubeletkit.runtime.sandbox import Sandbox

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
def sandbox(tmp_path):
    sandbox = Sandbox("u", tmp_path / "disk", tmp_path / "memory")
    sandbox.files("c", 0).directory.mkdir(parents=True)
    return sandbox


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
def test_the_outcome_is_read_from_what_conmon_left(sandbox, exit_file, oom_killed, outcome):
    files = sandbox.files("c", 0)
    if exit_file is not None:
        (files.directory / "exit").write_text(exit_file)
    files.termination_log.write_text("x" * 5000 + "end")
    record = files.outcome(RUNNING, oom_killed=oom_killed)
    assert (record.container.exit_code, record.container.reason) == outcome
    assert record.container.message == "x" * 4093 + "end"
    files.save(record)
    assert files.load() == record


def test_loading_drops_a_run_that_never_started_and_sets_a_corrupt_record_aside(sandbox):
    sandbox.files("c", 0).save(RUNNING)
    sandbox.files("c", 1).directory.mkdir()
    sandbox.files("d", 0).save(RUNNING)
    sandbox.files("d", 0).checkpoint.path.write_text("junk")
    sandbox.load()
    assert [run.record for run in sandbox.all_runs()] == [RUNNING]
    assert not sandbox.files("c", 1).directory.exists()
    assert [file.read_text() for file in sandbox.on_disk.glob("*corrupt*")] == ["junk"]
