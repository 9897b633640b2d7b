"""What the host image shows of this machine and its Python."""

import json
import os

import pytest

from kubeletkit.images.host import host_image
from kubeletkit.images.store import ImageStore

from .trees import listing


@pytest.fixture
def home(tmp_path):
    """A private home with a Python installation and a venv, as pyenv and conda lay them out."""
    home = tmp_path.resolve() / "home"
    for file in ("python-3.11/bin/python3.11", "secret", "venv/site/x.py"):
        (home / file).parent.mkdir(parents=True, exist_ok=True)
        (home / file).touch()
    (home / "current").symlink_to("python-3.11")
    (home / "venv/bin").mkdir()
    for name in ("python", "python3"):
        (home / "venv/bin" / name).symlink_to(home / "current/bin/python3.11")
    home.chmod(0o700)
    return home


def describe(home, *entries):
    prefixes = [str(home / "current"), str(home / "venv")]
    image = host_image(str(home / "venv/bin/python"), prefixes, [str(entry) for entry in entries])
    return image, {os.path.relpath(b, home) for b in image.binds if b.startswith(str(home))}


def test_the_host_image_shows_a_venv_and_its_python_but_not_the_rest_of_home(home, tmp_path):
    image, binds = describe(home, home / "venv/site", "/")
    assert binds == {"python-3.11", "venv"}
    assert image.links[str(home / "current")] == "python-3.11"
    assert image.env["PATH"].startswith(f"{home}/venv/bin:")
    assert "PYTHONPATH" not in image.env

    mask = os.umask(0o077)
    try:
        root = ImageStore(tmp_path / "store").add_host_image(image).root
    finally:
        os.umask(mask)
    inside = root / home.relative_to("/")
    assert listing(inside) == ["current", "python-3.11", "venv"]
    for directory in (inside, *(p for p in inside.parents if p.is_relative_to(root))):
        assert directory.stat().st_mode & 0o005 == 0o005


def test_the_host_image_shows_an_editable_project(home):
    (home / "my project").mkdir()
    (home / "venv/site/p.dist-info").mkdir()
    origin = {"url": (home / "my project").as_uri(), "dir_info": {"editable": True}}
    (home / "venv/site/p.dist-info/direct_url.json").write_text(json.dumps(origin))
    assert "my project" in describe(home, home / "venv/site")[1]


def test_the_host_image_binds_the_trees_behind_a_symlink_farm(home):
    for directory in ("work/pkg/lib", "execroot", "runfiles/main/pkg/lib"):
        (home / directory).mkdir(parents=True)
    (home / "execroot/pkg").symlink_to(home / "work/pkg")
    for name in ("a.py", "b.py"):
        (home / "work/pkg/lib" / name).touch()
        (home / "runfiles/main/pkg/lib" / name).symlink_to(home / "execroot/pkg/lib" / name)
    image, binds = describe(home, home / "runfiles/main/pkg")
    assert binds == {"python-3.11", "venv", "runfiles/main/pkg", "work/pkg"}
    assert image.links[str(home / "execroot/pkg")] == str(home / "work/pkg")
    assert image.env["PYTHONPATH"] == str(home / "runfiles/main/pkg")


def test_an_interpreter_with_only_a_versioned_name_gets_launchers(home):
    executable = home / "python-3.11/bin/python3.11"
    image = host_image(str(executable), [str(home / "python-3.11")], ["/"])
    first = image.env["PATH"].split(":")[0]
    assert all(str(executable) in image.files[f"{first}/{n}"] for n in ("python", "python3"))


def test_a_mount_inside_the_host_image_gets_a_read_only_bind_of_its_own(home, tmp_path):
    (inner := home / "venv/a disk").mkdir()
    (beside := home / "other disk").mkdir()
    points = [str(path).replace(" ", "\\040") for path in (inner, beside, home / "venv/gone")]
    (table := tmp_path / "mounts").write_text("".join(f"d {p} ext4 rw 0 0\n" for p in points))
    image = host_image(str(home / "venv/bin/python"), [str(home / "venv")], ["/"], table)
    ours = [path for path in image.binds if "venv" in path or "disk" in path]
    assert ours == [str(home / "venv"), str(inner)]
