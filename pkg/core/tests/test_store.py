import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.internal.store import (
    MAX_CHECKPOINT_BYTES,
    Checkpoint,
    CorruptCheckpoint,
    write_atomic,
)

DATA = {"pods": {"é": ["a\nb", 1]}}


@pytest.fixture
def checkpoint(tmp_path):
    return Checkpoint(tmp_path / "state", kind="test", version=1)


def test_nothing_saved_loads_as_none(checkpoint):
    assert checkpoint.load() is None


def test_version_1_of_the_envelope_stays_readable(checkpoint):
    checkpoint.path.write_bytes(b'{"kind": "test", "version": 1, "crc32": 1444654255}\n{"a":1}\n')
    assert checkpoint.load() == {"a": 1}


def test_saved_data_comes_back_from_a_private_file(checkpoint):
    checkpoint.save(DATA)
    assert checkpoint.load() == DATA
    assert checkpoint.path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("kind", "version", "cause"),
    [("other", 1, "not a test checkpoint"), ("test", 2, "version 2, and this release reads 1")],
)
def test_another_kind_or_version_is_named(checkpoint, kind, version, cause):
    Checkpoint(checkpoint.path, kind=kind, version=version).save(DATA)
    with pytest.raises(CorruptCheckpoint, match=cause):
        checkpoint.load()


def test_an_oversized_file_is_refused_unread(checkpoint):
    checkpoint.path.touch()
    os.truncate(checkpoint.path, MAX_CHECKPOINT_BYTES + 1)
    with pytest.raises(CorruptCheckpoint, match="larger than 64 MiB"):
        checkpoint.load()


@given(st.integers(0, 90), st.integers(0, 90), st.binary(max_size=20))
def test_damage_gives_the_saved_data_or_our_error(tmp_path_factory, start, length, junk):
    checkpoint = Checkpoint(tmp_path_factory.mktemp("damage") / "state", kind="test", version=1)
    checkpoint.save(DATA)
    whole = checkpoint.path.read_bytes()
    checkpoint.path.write_bytes(whole[:start] + junk + whole[start + length :])
    try:
        assert checkpoint.load() == DATA
    except CorruptCheckpoint as error:
        assert str(checkpoint.path) in str(error)  # noqa: PT017 - either outcome is right


def test_setting_aside_never_overwrites_an_earlier_file(checkpoint):
    kept = []
    for content in ("first", "second"):
        checkpoint.path.write_text(content)
        kept.append(checkpoint.set_aside())
    assert [path.read_text() for path in kept] == ["first", "second"]


def test_a_failed_write_leaves_the_old_content_and_no_draft(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    write_atomic(tmp_path / "file", "old")
    monkeypatch.setattr(os, "fdatasync", disk_full)
    with pytest.raises(OSError, match="No space"):
        write_atomic(tmp_path / "file", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}
