import shutil

import pytest

from tools.standalone import cache


def remember_own_path(folder):
    (folder / "path").write_text(str(folder))


def test_an_entry_is_filled_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    filled = []
    assert [cache.entry("a", 1, filled.append), cache.entry("a", 1, filled.append)] == filled * 2


def test_a_copied_cache_is_filled_afresh(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "old"))
    cache.entry("a", 1, remember_own_path)
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "new"))
    folder = cache.entry("a", 1, remember_own_path)
    assert (folder / "path").read_text() == str(folder)


def test_a_cache_that_cannot_be_written_gets_a_sentence(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
    with pytest.raises(SystemExit, match="Set XDG_CACHE_HOME"):
        cache.entry("a", 1, remember_own_path)
