import os

import pytest

from kubeletkit.internal.linux import trees
from kubeletkit.internal.linux.trees import remove_tree


def test_a_tree_deeper_than_any_path_or_stack_goes(tmp_path):
    folder = os.open(tmp_path, os.O_RDONLY)
    for _ in range(2500):
        os.mkdir("d", dir_fd=folder)
        inner = os.open("d", os.O_RDONLY, dir_fd=folder)
        os.close(folder)
        folder = inner
    os.close(folder)
    remove_tree(tmp_path / "d")
    assert not any(tmp_path.iterdir())


def test_locked_folders_go_and_what_links_lead_to_stays(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "data").touch()
    (locked := tmp_path / "tree/a/locked").mkdir(parents=True)
    (locked / "link").symlink_to(outside)
    locked.chmod(0)
    (tmp_path / "link").symlink_to(outside)
    for name in ("tree", "link", "missing", "missing/too"):
        remove_tree(tmp_path / name)
    assert sorted(tmp_path.rglob("*")) == [outside, outside / "data"]


def test_a_folder_that_is_moved_away_does_not_lead_to_its_new_neighbours(tmp_path, monkeypatch):
    for path in ("tree/a/x", "tree/b/x", "outside/a", "outside/b"):
        (tmp_path / path).mkdir(parents=True)
    children = trees._children

    def move_it(folder):
        path = os.readlink(f"/proc/self/fd/{folder}")
        if not path.endswith("/tree"):
            os.rename(path, tmp_path / "outside/moved")
        return children(folder)

    monkeypatch.setattr(trees, "_children", move_it)
    with pytest.raises(OSError, match="moved meanwhile"):
        remove_tree(tmp_path / "tree")
    assert sorted(os.listdir(tmp_path / "outside")) == ["a", "b", "moved"]
