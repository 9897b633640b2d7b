import gzip
import hashlib
import io
import itertools
import json
import os
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.images.host import HOST_IMAGE
from kubeletkit.images.store import ImageStore, canonical_name, check_layers, read_archive
from kubeletkit.images.tar import ArchiveError
from kubeletkit.internal.linux import ARCHITECTURE

from .trees import listing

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


def test_a_docker_archive_of_several_platforms_gives_ours_and_loses_no_tag(tmp_path):
    def saved(foreign_tag):
        manifest = [
            {"Config": "z80.json", "RepoTags": [foreign_tag]},
            {"Config": "ours.json", "RepoTags": ["app:1"]},
        ]
        return tar(
            ("z80.json", configuration([], os="linux", architecture="z80")),
            ("ours.json", configuration([], config={"User": "7"})),
            ("manifest.json", manifest),
        )

    assert [image.user for image in load(tmp_path, saved("app:1"))] == ["7"]
    with pytest.raises(ArchiveError, match="is for 'linux/z80'"):
        load(tmp_path, saved("other:1"))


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


LOWER = tar(("d/old", b""), ("d/sub/old", b""), ("file", b""), ("link", link("d")))
UNTOUCHED = {"d", "d/old", "d/sub", "d/sub/old", "file", "link"}
BELOW_D = {"d/old", "d/sub", "d/sub/old"}


@pytest.mark.parametrize(
    ("entries", "hidden", "added"),
    [
        (["d/", "d/new", ".wh.d"], BELOW_D, {"d/new"}),
        (["d/sub/new", "d/.wh..wh..opq"], {"d/old", "d/sub/old"}, {"d/sub/new"}),
        (["d/new", ".wh..wh..opq"], BELOW_D | {"file", "link"}, {"d/new"}),
        (["file", ".wh.file", ".wh.absent", "absent/.wh.x"], set(), set()),
        (["file/new", ".wh.file"], set(), {"file/new"}),
        (["link/new", ".wh.link"], set(), {"link/new"}),
        (["link/", "link/.wh..wh..opq", "link/.wh.old"], set(), set()),
        (["link/.wh.old", ".wh.link"], {"link"}, set()),
        (["link/.wh.old"], {"d/old"}, set()),
        ([".wh..wh.plnk/", ".wh..wh.plnk/1.2", ".wh..wh.aufs"], set(), set()),
    ],
)
def test_whiteouts_hide_only_lower_layers_in_any_order(tmp_path, entries, hidden, added):
    for order in itertools.permutations(entries):
        upper = tar(*((name, DIRECTORY if name.endswith("/") else b"") for name in order))
        [image] = load(tmp_path, docker(LOWER, upper))
        assert set(listing(image.root)) == UNTOUCHED - hidden | added, order


def test_a_dropped_device_still_replaces_the_file_below_it(tmp_path):
    [image] = load(tmp_path, docker(LOWER, tar(("file", (tarfile.CHRTYPE, "")))))
    assert "file" not in listing(image.root)


OCI = "application/vnd.oci.image"
HERE = {"os": "linux", "architecture": ARCHITECTURE}
ABSENT = {"mediaType": f"{OCI}.manifest.v1+json", "digest": digest(b"left out")}


class Layout:
    """Builds an OCI layout. Each image holds one file, whose name tells it from the others."""

    def __init__(self):
        self.blobs = {}

    def blob(self, kind, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.blobs["blobs/" + digest(data).replace(":", "/")] = data
        return {"mediaType": kind, "digest": digest(data), "size": len(data)}

    def manifest(self, config, layers, **fields):
        return self.blob(f"{OCI}.manifest.v1+json", {"config": config, "layers": layers, **fields})

    def image(self, file, *extras, kind=f"{OCI}.layer.v1.tar", **settings):
        layer = tar((file, b""))
        config = self.blob(f"{OCI}.config.v1+json", configuration([layer]) | HERE | settings)
        return self.manifest(config, [self.blob(kind, layer), *extras])

    def index(self, *entries):
        return self.blob(f"{OCI}.index.v1+json", {"manifests": entries})

    def archive(self, *entries):
        return tar(*self.blobs.items(), ("index.json", {"manifests": entries}))


def tagged(descriptor, tag="app:1"):
    return descriptor | {"annotations": {"org.opencontainers.image.ref.name": tag}}


NOT_OUR_IMAGE = {
    "unknown media type": lambda o: o.blob("text/html", b"<p>"),
    "artifact": lambda o: o.manifest(
        o.blob("application/vnd.oci.empty.v1+json", {}), [], artifactType="text/spdx"
    ),
    "chart": lambda o: o.manifest(o.blob("application/vnd.cncf.helm.config.v1+json", b"a: b"), []),
    "signature": lambda o: o.image("x", kind="application/vnd.dev.cosign.simplesigning.v1+json"),
    "attestation": lambda o: (
        o.image("x") | {"annotations": {"vnd.docker.reference.type": "attestation-manifest"}}
    ),
    "foreign by its descriptor": lambda o: o.image("x") | {"platform": {"os": "unknown"}},
    "foreign by its configuration": lambda o: o.image("x", architecture="z80"),
    "foreign index": lambda o: o.index(o.image("x", os="windows")),
    "empty index": lambda o: o.index(),
    "left out": lambda o: ABSENT,
}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("other", NOT_OUR_IMAGE.values(), ids=NOT_OUR_IMAGE)
def test_an_index_may_hold_more_than_our_image(tmp_path, other, nested):
    layout = Layout()
    entries = other(layout), layout.image("ours"), other(layout)
    archive = layout.archive(layout.index(*entries)) if nested else layout.archive(*entries)
    [image] = load(tmp_path, archive, "app")
    assert listing(image.root) == ["ours"]


@pytest.mark.parametrize("tag", ["app:1", "1", ""])
def test_the_first_image_for_any_processor_wins_among_those_of_one_tag(tmp_path, tag):
    layout = Layout()
    entries = [
        tagged(layout.image(file), tag) | {"platform": HERE | {"variant": variant}}
        for file, variant in (("newer", "v9"), ("first", ""), ("second", ""))
    ]
    [image] = load(tmp_path, layout.archive(*entries), "app")
    assert listing(image.root) == ["first"]


def test_names_are_found_in_nested_indexes(tmp_path):
    layout = Layout()
    inner = layout.index(tagged(layout.image("a"), "a:1"), tagged(layout.image("b"), "b:1"))
    images = load(tmp_path, layout.archive(inner))
    assert [(image.name[-3:], *listing(image.root)) for image in images] == [
        ("a:1", "a"),
        ("b:1", "b"),
    ]


def test_a_layer_of_an_unknown_type_is_ignored(tmp_path):
    layout = Layout()
    entry = layout.image("ours", layout.blob("text/plain", b"notes"))
    [image] = load(tmp_path, layout.archive(tagged(entry)))
    assert listing(image.root) == ["ours"]


def tampered(layout):
    entry = layout.image("x")
    layout.blobs = {name: data + b" " for name, data in layout.blobs.items()}
    return [entry]


BAD_INDEXES = {
    "it lacks 'blobs": lambda o: [tagged(o.image("x")), tagged(ABSENT, "other:1")],
    "is for 'linux/z80'": lambda o: [o.image("x", architecture="z80")],
    "holds no image": lambda o: [o.blob("text/html", b"<p>")],
    "unknown type 'blocks'": lambda o: [o.image("x", rootfs={"type": "blocks"})],
    "other than sha256": lambda o: [o.image("x", rootfs={"diff_ids": ["sha512:00"]})],
    "nested more than 4": lambda o: [o.index(o.index(o.index(o.index(o.image("x")))))],
    "more than 4096 entries": lambda o: [o.index(*[o.index(*[ABSENT] * 70)] * 70)],
    "at most 64 images": lambda o: [tagged(o.image("x"), f"app:{n}") for n in range(65)],
    "' is damaged": tampered,
}


@pytest.mark.parametrize("cause", BAD_INDEXES)
def test_a_bad_index_is_refused_with_the_cause(tmp_path, cause):
    layout = Layout()
    with pytest.raises(ArchiveError, match=cause):
        load(tmp_path, layout.archive(*BAD_INDEXES[cause](layout)))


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
