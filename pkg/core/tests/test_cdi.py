import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.internal.cdi import CdiError, ContainerEdits, DeviceNode, Hook, Mount
from kubeletkit.internal.cdi.files import load_spec, resolve, spec_path, write_spec
from kubeletkit.internal.cdi.names import parse_name
from kubeletkit.internal.cdi.spec import Spec

KIND = "example.com/widget"
EVERYTHING = ContainerEdits(
    env={"A": "x=y", "EMPTY": ""},
    device_nodes=[
        DeviceNode(
            "/dev/a",
            host_path="/dev/null",
            type="c",
            major=1,
            minor=0,
            permissions="rw",
            file_mode=0o600,
            uid=0,
            gid=0,
        )
    ],
    mounts=[Mount("/host", "/ctr"), Mount("tmpfs", "/tmp", [], "tmpfs")],
    hooks=[Hook("createContainer", "/bin/hook", ["hook", "-v"], {"K": "v"}, 5)],
    additional_gids=[44],
)


def env(**variables):
    return ContainerEdits(env=variables)


def test_a_written_file_resolves_to_the_same_edits(tmp_path):
    path = write_spec(tmp_path / "new", Spec(KIND, {"a": EVERYTHING}), "ns/claim")
    assert path == tmp_path / "new" / "example.com-widget_ns_claim.json"
    assert resolve([f"{KIND}=a"], [path.parent]) == EVERYTHING


@pytest.mark.parametrize(
    ("kind", "device", "edits", "version"),
    [
        (KIND, "a", env(A="1"), "0.3.0"),
        (KIND, "a", ContainerEdits(mounts=[Mount("/a", "/b", type="bind")]), "0.4.0"),
        (KIND, "0", env(A="1"), "0.5.0"),
        (KIND, "a", ContainerEdits(device_nodes=[DeviceNode("/a", host_path="/b")]), "0.5.0"),
        ("example.com/a.b", "a", env(A="1"), "0.6.0"),
        (KIND, "a", EVERYTHING, "0.7.0"),
    ],
)
def test_a_file_has_the_oldest_version_that_can_express_it(kind, device, edits, version):
    document = Spec(kind, {device: edits}).to_json()
    assert document["cdiVersion"] == version
    if version != "0.3.0":
        with pytest.raises(CdiError, match=f"at least {version}"):
            Spec.from_json(document | {"cdiVersion": "0.3.0"})


def test_common_edits_apply_once_and_later_edits_win(tmp_path):
    hook = Hook("prestart", "/bin/true")
    common = ContainerEdits(env={"A": "common", "C": "common"}, hooks=[hook])
    write_spec(tmp_path, Spec(KIND, {"a": env(A="a"), "b": env(A="b"), "c": env(D="d")}, common))
    edits = resolve([f"{KIND}=a", f"{KIND}=b"], [tmp_path])
    assert edits == ContainerEdits(env={"A": "b", "C": "common"}, hooks=[hook])
    assert (EVERYTHING + EVERYTHING).mounts == EVERYTHING.mounts


def test_a_later_folder_wins_and_a_conflict_within_one_is_unresolvable(tmp_path):
    folders = [tmp_path / "etc", tmp_path / "missing", tmp_path / "run"]
    write_spec(folders[0], Spec(KIND, {"a": env(FROM="etc")}))
    write_spec(folders[2], Spec(KIND, {"a": env(FROM="run")}))
    assert resolve([f"{KIND}=a"], folders) == env(FROM="run")
    write_spec(folders[2], Spec(KIND, {"a": env(FROM="twin")}), "twin")
    with pytest.raises(CdiError, match=f"^unresolvable CDI devices {KIND}=a .both "):
        resolve([f"{KIND}=a"], folders)


def test_a_broken_file_spoils_only_its_own_devices_and_a_mended_one_is_read_again(tmp_path):
    text = f"cdiVersion: 0.3.0\nkind: {KIND}\ndevices:\n- name: b\n  containerEdits: {{%s: [B=1]}}"
    write_spec(tmp_path, Spec(KIND, {"a": env(A="1")}))
    (tmp_path / "b.yaml").write_text(text % "envs")
    os.mkfifo(tmp_path / "pipe.json")
    assert resolve([f"{KIND}=a"], [tmp_path]) == env(A="1")
    with pytest.raises(CdiError, match=rf"devices {KIND}=b \(.*b.yaml: .*envs: unknown key"):
        resolve([f"{KIND}=a", f"{KIND}=b"], [tmp_path])
    (tmp_path / "b.yaml").write_text(text % "env")
    assert resolve([f"{KIND}=b"], [tmp_path]) == env(B="1")


def holding(content):
    return lambda path: path.write_bytes(content)


def sparse(path):
    path.touch()
    os.truncate(path, 2**36)


BAD_FILES = {
    "link loop": lambda path: path.symlink_to(path.name),
    "dangling link": lambda path: path.symlink_to("nowhere"),
    "link through a file": lambda path: path.symlink_to("/dev/null/x"),
    "link to a long name": lambda path: path.symlink_to("x" * 300),
    "link to an endless device": lambda path: path.symlink_to("/dev/zero"),
    "unreadable": lambda path: path.symlink_to("/proc/self/mem"),
    "no permission": lambda path: path.touch(0),
    "fifo": os.mkfifo,
    "folder": Path.mkdir,
    "empty": Path.touch,
    "huge": sparse,
    "deep": holding(b"a: " + b"{a: " * 2000),
    "binary": holding(bytes(range(256))),
    "escape past Unicode": holding(rb'kind: "\U99999999"'),
    "wrong tag": holding(b"kind: !!float ''"),
    "own ancestor": holding(b"&a {devices: [*a]}"),
    "merges that double": holding(
        b"- &0 {k: 1}\n" + b"".join(b"- &%d {<<: [*%d, *%d]}\n" % (n + 1, n, n) for n in range(60))
    ),
    "list as a key": holding(b"[a]: b"),
    "vast number as a key": holding(b"? 0x" + b"f" * 9000 + b"\n: 1"),
    "long key": holding(b'{"%s": 1}' % (b"k" * 99999)),
    "two documents": holding(b"a: 1\n---\nb: 2"),
}


@pytest.mark.parametrize("name", ["0.yaml", os.fsdecode(b"z\xff.json")], ids=["first", "last"])
@pytest.mark.parametrize("make", BAD_FILES.values(), ids=BAD_FILES)
def test_no_kind_of_bad_file_spoils_another(tmp_path, make, name):
    write_spec(tmp_path, Spec(KIND, {"a": env(A="1")}))
    make(tmp_path / name)
    assert resolve([f"{KIND}=a"], [tmp_path / name, tmp_path]) == env(A="1")
    with pytest.raises(CdiError, match=f"^unresolvable CDI devices {KIND}=b") as caught:
        resolve([f"{KIND}=b"], [tmp_path])
    assert len(str(caught.value).encode()) < 2000


@pytest.mark.parametrize(
    ("written", "access"),
    [(None, "rwm"), ("", "rwm"), ("none", ""), ("r", "r"), ("mwrr", "rwm")],
)
def test_permissions_mean_what_they_mean_to_a_runtime(written, access):
    edits = {"deviceNodes": [{"path": "/dev/a", "permissions": written}]}
    devices = [{"name": "a", "containerEdits": edits}]
    spec = Spec.from_json({"cdiVersion": "0.3.0", "kind": KIND, "devices": devices})
    assert [node.access for node in spec.devices["a"].device_nodes] == [access]
    assert Spec.from_json(spec.to_json()) == spec


@pytest.mark.parametrize(
    ("content", "limit"), [(" " * 2**20 + "{}", "1 MiB"), ("[" * 9999 + "]" * 9999, "64")], ids=len
)
def test_a_file_past_a_limit_is_refused(tmp_path, content, limit):
    (tmp_path / "x.json").write_text(content)
    with pytest.raises(CdiError, match=f"limit of {limit}"):
        load_spec(tmp_path / "x.json")


@pytest.mark.parametrize(
    "name", ["", "a", "a/b", "a=b", "1a/b=c", "a/b=", "a/b=c-", "a/b/c=d", "a/b=c\n", "a/b=é"]
)
def test_a_malformed_name_is_refused(name):
    with pytest.raises(CdiError, match="CDI"):
        parse_name(name)


def test_a_name_splits_into_kind_and_device():
    assert parse_name("nvidia.com/gpu=0:1") == ("nvidia.com/gpu", "0:1")


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: env(N=1), "variable 'N' must be a string, not int"),
        (lambda: env(**{"A=B": ""}), "must not be empty or contain '='"),
        (lambda: env(A="\0"), "NUL"),
        (lambda: ContainerEdits(env=["A=1"]), "must map names to values"),
        (lambda: ContainerEdits(device_nodes=["/dev/a"]), "must hold only DeviceNode"),
        (lambda: ContainerEdits(mounts=Mount("/a", "/b")), "must be a list of Mount"),
        (lambda: ContainerEdits(additional_gids=[-1]), "whole number"),
        (lambda: DeviceNode("dev/a"), "must be absolute"),
        (lambda: DeviceNode("/dev/a", permissions="rx"), "made of r, w and m"),
        (lambda: DeviceNode("/dev/a", permissions=""), "'none' for no access"),
        (lambda: DeviceNode("/dev/a", permissions="rnone"), "made of r, w and m"),
        (lambda: DeviceNode("/dev/a", type="char"), "b, c, u or p"),
        (lambda: Mount("/a", "/b", options="ro"), "must be a list of str"),
        (lambda: Hook("start", "/bin/true"), "must be one of"),
    ],
)
def test_an_invalid_edit_is_refused_as_it_is_made(make, complaint):
    with pytest.raises(CdiError, match=complaint):
        make()


@given(st.text("ab./\0 ", max_size=8), st.none() | st.text("ab./\0 ", max_size=8))
def test_no_name_places_a_file_outside_its_folder(kind, identifier):
    try:
        path = spec_path(Path("/cdi"), kind if len(kind) > 4 else KIND, identifier)
    except CdiError:
        return
    assert path.parent == Path("/cdi")
    assert "\0" not in path.name


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("/a=0", max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("path"), inner),
    max_leaves=3,
)


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@given(VALUES)
def test_any_value_in_any_place_gives_a_spec_or_a_cdi_error(value):
    document = json.loads(json.dumps(Spec(KIND, {"a": EVERYTHING}, EVERYTHING).to_json()))
    for parent, key in list(places(document)):
        original, parent[key] = parent[key], value
        try:
            result = Spec.from_json(document)
        except CdiError as error:
            result = error
        assert isinstance(result, Spec | CdiError)
        parent[key] = original
