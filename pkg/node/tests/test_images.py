import gzip
import hashlib
import io
import json
import os
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.node._runtime import HOST_IMAGE, ImageStore, host_image
from kubeletkit.node._runtime.images.store import canonical_name, check_layers, read_archive
from kubeletkit.node._runtime.images.tar import ArchiveError

DIRECTORY = (tarfile.DIRTYPE, "")


def link(target):
    return tarfile.SYMTYPE, str(target)


def hard_link(target):
    return tarfile.LNKTYPE, str(target)


def tar(*entries):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in entries:
            entry = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                entry.type, entry.linkname = content
                archive.addfile(entry)
            else:
                data = content if isinstance(content, bytes) else json.dumps(content).encode()
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def configuration(layers, **fields):
    return {"rootfs": {"diff_ids": [digest(layer) for layer in layers]}, **fields}


def docker(*layers, names=("app",), config=None):
    files = [(f"{number}/layer.tar", layer) for number, layer in enumerate(layers)]
    manifest = [{"Config": "c.json", "RepoTags": names, "Layers": [name for name, _ in files]}]
    return tar(*files, ("c.json", config or configuration(layers)), ("manifest.json", manifest))


def oci(*layers, **fields):
    blobs = []

    def blob(content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        blobs.append(("./blobs/" + digest(data).replace(":", "/"), data))
        return {"digest": digest(data)}

    manifest = {
        "config": blob(configuration(layers, **fields)),
        "layers": [blob(gzip.compress(layer)) for layer in layers],
    }
    foreign = {"digest": "sha256:0", "platform": {"os": "windows"}}
    top = blob({"manifests": [foreign, blob(manifest)]})
    top["annotations"] = {"io.containerd.image.name": "example.com/app:1"}
    return tar(*blobs, ("index.json", {"manifests": [top]}))


def load(directory, archive, *args, **limits):
    (directory / "image.tar").write_bytes(archive)
    return ImageStore(directory / "store").load(directory / "image.tar", *args, **limits)


def listing(root):
    return sorted(
        os.path.relpath(os.path.join(parent, name), root)
        for parent, folders, files in os.walk(root)
        for name in folders + files
    )


def test_an_oci_archive_gives_the_image_for_this_machine_with_its_defaults(tmp_path):
    settings = {"Entrypoint": ["/app"], "Cmd": None, "Env": ["A=b=c"], "User": "7"}
    [loaded] = load(tmp_path, gzip.compress(oci(tar(("app", b"x")), config=settings)))
    image = ImageStore(tmp_path / "store").get("example.com/app:1")
    assert image == loaded
    assert (image.entrypoint, image.cmd, image.env, image.user) == (
        ("/app",),
        (),
        {"A": "b=c"},
        "7",
    )
    assert (image.root / "app").read_bytes() == b"x"


def test_later_layers_replace_and_white_out_earlier_ones(tmp_path):
    lower = tar(("a/gone", b""), ("a/kept", b""), ("b/deep/old", b""), ("c/x", b""), ("d", b"1"))
    upper = tar(
        ("a/.wh.gone", b""),
        ("b/deep/new", b""),
        ("b/.wh..wh..opq", b""),
        ("c", b""),
        ("e", hard_link("d")),
        ("d", b"2"),
    )
    [image] = load(tmp_path, docker(lower, upper))
    assert listing(image.root) == ["a", "a/kept", "b", "b/deep", "b/deep/new", "c", "d", "e"]
    assert [(image.root / name).read_bytes() for name in "de"] == [b"2", b"1"]


def test_an_absolute_link_leads_to_the_images_own_root(tmp_path):
    layer = tar(("usr/lib", DIRECTORY), ("lib", link("/usr/lib")), ("lib/x.so", b""))
    [image] = load(tmp_path, docker(layer))
    assert listing(image.root) == ["lib", "usr", "usr/lib", "usr/lib/x.so"]


def test_a_name_can_be_given_and_moves_to_the_newest_image(tmp_path):
    load(tmp_path, docker(tar(("f", b"1"))), "mine:v1")
    load(tmp_path, docker(tar(("f", b"2")), names=None), "mine:v1")
    store = ImageStore(tmp_path / "store")
    assert (store.get("docker.io/library/mine:v1").root / "f").read_bytes() == b"2"
    assert store.get("app") is None


@pytest.mark.parametrize(
    ("short", "full"),
    [
        ("busybox", "docker.io/library/busybox:latest"),
        ("me/app:1", "docker.io/me/app:1"),
        ("localhost:5000/app", "localhost:5000/app:latest"),
        ("example.com/app:1@sha256:ab", "example.com/app@sha256:ab"),
    ],
)
def test_names_are_completed_as_runtimes_do(short, full):
    assert canonical_name(short) == full


LAYER = tar(("f", b"x"))
REFUSED = {
    "not a whole tar file": b"plain text",
    "neither index.json nor manifest.json": LAYER,
    "uses zstd": docker(b"\x28\xb5\x2f\xfd"),
    "leads outside": docker(tar(("../f", b""))),
    "not a valid whiteout": docker(tar((".wh...", b""))),
    "128 directories deep": docker(tar(("d/" * 200 + "f", b""))),
    "header is larger": docker(tar(("f" * (2 << 20), b""))),
    "layer 1 is damaged": docker(LAYER, config=configuration([b"other"])),
    "is for 'linux/z80'": docker(config={"os": "linux", "architecture": "z80"}),
    "give it one with --as": docker(LAYER, names=None),
    "not an image name": docker(LAYER, names=["Bad Name\x1b"]),
    "is reserved": docker(LAYER, names=[HOST_IMAGE]),
    "more than 8,000,000 bytes": oci(tar(("zeros", bytes(9_000_000)))),
    "more than 100 files": docker(tar(*((str(n), b"") for n in range(101)))),
    "not valid JSON": tar(("manifest.json", b"[" * 100_000)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_archive_is_refused_with_the_cause_and_leaves_nothing(tmp_path, cause):
    with pytest.raises(ArchiveError, match=cause):
        load(tmp_path, REFUSED[cause], max_bytes=8_000_000, max_entries=100)
    assert listing(tmp_path / "store") == ["roots"]


def paths(*parts):
    return st.lists(st.sampled_from(parts), min_size=1, max_size=2).map("/".join)


TARGETS = st.sampled_from(["OUT", "OUT/f", "../../../../out", "../../../../out/f", "a", "a/f", "/"])
ENTRIES = st.tuples(
    paths("a", "b", "f", ".wh.f", ".wh.a", ".wh..wh..opq", ".") | st.just("OUT/f"),
    st.just(b"new") | st.just(DIRECTORY) | TARGETS.map(link) | TARGETS.map(hard_link),
)


@given(st.lists(st.lists(ENTRIES, max_size=5), min_size=1, max_size=3))
def test_no_layer_touches_anything_outside_the_store(layers):
    with tempfile.TemporaryDirectory() as name:
        outside = Path(name, "out")
        outside.mkdir()
        (outside / "f").write_text("old")

        def placed(path, content):
            if isinstance(content, tuple):
                content = content[0], content[1].replace("OUT", str(outside))
            return path.replace("OUT", str(outside)), content

        def state():
            seen = outside.stat(), (outside / "f").stat()
            return [(s.st_mode, s.st_nlink, s.st_size, s.st_ctime_ns) for s in seen]

        before = state()
        lure = tar(("a", link(outside)))
        try:
            load(Path(name), docker(lure, *(tar(*(placed(*e) for e in one)) for one in layers)))
        except ArchiveError as error:
            assert "cannot load" in str(error)  # noqa: PT017 - either outcome is allowed
        assert state() == before
        assert sorted(os.listdir(name)) == ["image.tar", "out", "store"]


VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "c.json", "x", "\0"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["Config", "Layers", "RepoTags", "manifests", "config", "Env"]), inner
        )
    ),
    max_leaves=6,
)
SOUND = oci(tar(("d/f", b"data"), ("l", link("d"))))


@st.composite
def damaged(draw):
    data = bytearray(draw(st.sampled_from([SOUND, gzip.compress(SOUND, mtime=0)])))
    for _ in range(draw(st.integers(0, 3))):
        data[draw(st.integers(0, len(data) - 1))] = draw(st.integers(0, 255))
    return bytes(data[: draw(st.none() | st.integers(0, len(data)))])


@given(
    damaged()
    | st.builds(
        lambda name, top, config: tar((name, top), ("c.json", config)),
        st.sampled_from(["manifest.json", "index.json"]),
        VALUES | st.just([{"Config": "c.json"}]),
        VALUES,
    )
)
def test_any_archive_gives_images_or_our_own_error(archive):
    with tempfile.TemporaryDirectory() as name:
        try:
            [image] = load(Path(name), archive, "app")
        except ArchiveError:
            assert ImageStore(Path(name, "store")).get("app") is None
        else:
            assert image.root.is_dir()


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


@pytest.mark.parametrize(
    ("archive", "limits", "cause"),
    [
        (oci(tar(("zeros", bytes(1 << 20)))), {"max_bytes": 1 << 19}, "unpacks to more than"),
        (oci(tar(("a", b""), ("b", b""))), {"max_entries": 1}, "more than 1 files"),
        (docker(tar(("a", b"1")), config=configuration([b"other"])), {}, "layer 1 is damaged"),
    ],
    ids=["bytes", "files", "digest"],
)
def test_layers_for_another_runtime_have_the_same_limits(tmp_path, archive, limits, cause):
    (path := tmp_path / "image.tar").write_bytes(archive)
    with pytest.raises(ArchiveError, match=cause), read_archive(path, None, tmp_path) as images:
        check_layers(images, **limits)
