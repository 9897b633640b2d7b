"""The decisions that lead from a pod to an OCI specification."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.core import Quantity
from kubeletkit.images import HostImage, host_image
from kubeletkit.internal.cdi import ContainerEdits, DeviceNode, Hook, Mount, Spec, write_spec
from kubeletkit.runtime import Extras, Image, ImageStore, NodeFacts, StartFailure, unsupported
from kubeletkit.runtime.assembly import Assembler, Request
from kubeletkit.runtime.environment import command_line, environment, expand
from kubeletkit.runtime.pods import Pod
from kubeletkit.runtime.security import Accounts, Privileges, oom_score_adj, security
from kubeletkit.runtime.spec import oci_spec
from kubeletkit.runtime.volumes import Volumes

NODE = NodeFacts("n", "10.0.0.1", 1000, {"cpu": Quantity(4), "memory": Quantity("1Gi")})
ACCOUNTS = {"passwd": "app:x:10:20::/:/bin/sh\n", "group": "video:x:44:app\n"}


def pod(container=None, **spec):
    metadata = {"name": "p", "namespace": "ns", "uid": "u", "annotations": {"a": "b"}}
    return {
        "metadata": metadata,
        "spec": {"containers": [{"name": "c", **(container or {})}]} | spec,
    }


def only(subject):
    return subject["spec"]["containers"][0]


@pytest.mark.parametrize(
    ("text", "expanded"),
    [
        ("$(A)-$(A)", "1-1"),
        ("$(LOOP)", "$(A)"),
        ("$$(A) $$$(A)", "$(A) $1"),
        ("$(UNSET) $A $() $", "$(UNSET) $A $() $"),
        ("$(A $$", "$(A $"),
        ("$($(A))", "$($(A))"),
    ],
)
def test_references_expand_once_and_only_when_defined(text, expanded):
    assert expand(text, {"A": "1", "LOOP": "$(A)"}) == expanded


@given(st.text("$()A ", max_size=30))
def test_doubling_every_dollar_protects_any_text(text):
    assert expand(text.replace("$", "$$"), {"A": "1"}) == text


def test_an_expansion_that_explodes_is_refused():
    env = [{"name": "A", "value": "x"}] + [{"name": "A", "value": "$(A)" * 10}] * 20
    subject = pod({"env": env})
    with pytest.raises(StartFailure, match="expands to over"):
        environment(subject, only(subject), NODE, {}, {})


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ({"fieldRef": {"fieldPath": "metadata.uid"}}, "u"),
        ({"fieldRef": {"fieldPath": "metadata.annotations['a']"}}, "b"),
        ({"fieldRef": {"fieldPath": "status.hostIP"}}, "10.0.0.1"),
        ({"resourceFieldRef": {"resource": "requests.cpu", "divisor": "0"}}, "1"),
        ({"resourceFieldRef": {"resource": "requests.cpu", "divisor": "1m"}}, "250"),
        ({"resourceFieldRef": {"resource": "requests.memory"}}, "0"),
        ({"resourceFieldRef": {"resource": "limits.memory", "divisor": "1Mi"}}, "1024"),
        ({"secretKeyRef": {"name": "s", "key": "k"}}, "hi"),
        ({"secretKeyRef": {"name": "s", "key": "other", "optional": True}}, None),
    ],
)
def test_a_variable_takes_its_value_from_its_source(source, value):
    resources = {"requests": {"cpu": "250m"}}
    subject = pod({"env": [{"name": "V", "valueFrom": source}], "resources": resources})
    objects = {("secret", "s"): {"data": {"k": "aGk="}}}
    assert environment(subject, only(subject), NODE, objects, {}).get("V") == value


def test_a_missing_key_is_named():
    source = {"configMapKeyRef": {"name": "m", "key": "k"}}
    subject = pod({"env": [{"name": "V", "valueFrom": source}]})
    with pytest.raises(StartFailure, match="couldn't find key k in ConfigMap ns/m"):
        environment(subject, only(subject), NODE, {("configmap", "m"): {}}, {})


@pytest.mark.parametrize(
    ("container", "words"),
    [
        ({}, "entry cmd"),
        ({"args": ["a"]}, "entry a"),
        ({"command": ["c"]}, "c"),
        ({"command": ["c"], "args": ["a"]}, "c a"),
    ],
)
def test_command_and_args_override_the_images(container, words):
    image = Image("i", "id", Path(), entrypoint=("entry",), cmd=("cmd",))
    assert command_line(container, image, {}) == words.split()


def rights(context, user="", node=None):
    subject = pod({"securityContext": context})
    return security(subject, only(subject), Accounts(user, **ACCOUNTS), node or Privileges())


@pytest.mark.parametrize(
    ("user", "context", "identity"),
    [
        ("", {}, (0, 0, (0,))),
        ("app", {}, (10, 20, (20, 44))),
        ("5:video", {}, (5, 44, (44,))),
        ("app", {"runAsUser": 7, "fsGroup": 8, "supplementalGroups": [9]}, (7, 0, (0, 8, 9))),
        ("app", {"runAsGroup": 3, "supplementalGroupsPolicy": "Strict"}, (10, 3, (3,))),
    ],
)
def test_the_pods_user_overrides_the_images(user, context, identity):
    found = rights(context, user)
    assert (found.uid, found.gid, found.groups) == identity


@pytest.mark.parametrize(
    ("user", "context", "cause"),
    [
        ("", {"runAsNonRoot": True}, "image will run as root"),
        ("app", {"runAsNonRoot": True}, "non-numeric user"),
        ("5", {"runAsNonRoot": True, "runAsUser": 0}, "breaks non-root policy"),
        ("ghost", {}, "no user 'ghost'"),
    ],
)
def test_a_user_that_cannot_be_honoured_is_refused(user, context, cause):
    with pytest.raises(StartFailure, match=cause):
        rights(context, user)


def test_without_root_another_user_is_stood_in_for_and_reported():
    found = rights({"runAsUser": 1000, "runAsNonRoot": True}, node=Privileges(rootless=True))
    assert (found.uid, found.groups, found.capabilities) == (0, (), frozenset())
    assert "not as 1000:0" in found.shortfalls[0]
    assert rights({}, node=Privileges(rootless=True)).shortfalls == ()


def test_a_capability_that_the_node_lacks_is_reported():
    context = {"capabilities": {"drop": ["ALL"], "add": ["cap_kill", "SYS_RESOURCE"]}}
    found = rights(context, node=Privileges(capabilities=frozenset({"KILL", "CHOWN"})))
    assert found.capabilities == {"KILL"}
    assert "lacks SYS_RESOURCE" in found.shortfalls[0]


@pytest.mark.parametrize(
    ("resources", "score"),
    [
        ({}, 1000),
        ({"requests": {"cpu": "1"}}, 999),
        ({"requests": {"memory": "250"}}, 750),
        ({"requests": {"memory": "1000"}}, 3),
        ({side: {"cpu": "1", "memory": "1"} for side in ("requests", "limits")}, -997),
    ],
)
def test_the_oom_score_follows_the_class_and_the_request(resources, score):
    subject = pod({"resources": resources})
    assert oom_score_adj(subject, only(subject), NODE.memory) == score


def test_each_ignored_field_gets_a_sentence():
    assert unsupported(pod({"ports": [{"hostPort": 80}]}, hostNetwork=True)) == []
    subject = pod(
        {"readinessProbe": {"exec": {}}, "lifecycle": {"preStop": {}}},
        securityContext={"seccompProfile": {"type": "RuntimeDefault"}},
        volumes=[{"name": "v", "csi": {}}],
        hostnameOverride="other",
        subdomain="peers",
    )
    assert unsupported(subject) == [
        "The built-in node ignores spec.hostnameOverride",
        "The built-in node ignores spec.subdomain",
        "The built-in node ignores spec.securityContext.seccompProfile",
        'The built-in node ignores readinessProbe of container "c"',
        'The built-in node ignores lifecycle.preStop of container "c"',
        'The built-in node has no csi volumes: "v" is an empty directory',
    ]


@pytest.fixture
def assemble(tmp_path):
    def assemble(subject, extras=None, env=None, privileges=None):
        host = HostImage(
            (str(tmp_path / "usr"), str(tmp_path / "deleted")), {}, {}, {"WHO": "image"}
        )
        (tmp_path / "usr").mkdir()
        image = ImageStore(tmp_path / "images").add_host_image(host)
        home = Pod("u", tmp_path / "disk", tmp_path / "memory")
        home.volumes = Volumes(
            subject, home.on_disk, home.in_memory, client=None, node=NODE, group=None
        )
        home.volumes.make_directories()
        files = home.files("c", 0)
        files.directory.mkdir(parents=True)
        request = Request(subject, only(subject), extras or Extras(), image, env or {})
        assembler = Assembler(NODE, privileges or Privileges(), [tmp_path / "cdi"])
        spec = oci_spec(assembler.plan(request, home, files, None))
        return spec | {"mounts": {mount["destination"]: mount for mount in spec["mounts"]}}

    return assemble


def test_plugin_and_cdi_edits_reach_the_specification(assemble, tmp_path):
    cdi = ContainerEdits(
        env={"C": "cdi"},
        device_nodes=[DeviceNode("/dev/made", type="c", major=1, minor=3)],
        hooks=[Hook("createContainer", "/bin/true")],
        additional_gids=[44],
    )
    write_spec(tmp_path / "cdi", Spec("example.com/widget", {"w0": cdi}))
    plugin = ContainerEdits(
        env=dict.fromkeys(("A", "B", "C", "WHO"), "plugin"),
        device_nodes=[DeviceNode("/dev/widget", host_path="/dev/null")],
        mounts=[Mount(str(tmp_path / "new"), "/lib/widget")],
    )
    extras = Extras(plugin, ["example.com/widget=w0"], {"kept": "1", "run.oci.handler": "x"})
    spec = assemble(pod({"command": ["$(A)"]}), extras, {"B": "pod", "C": "pod"})
    assert {"A=plugin", "B=pod", "C=cdi", "WHO=plugin"} <= set(spec["process"]["env"])
    assert spec["process"]["args"] == ["plugin"]
    assert 44 in spec["process"]["user"]["additionalGids"]
    assert spec["mounts"]["/dev/widget"]["source"] == "/dev/null"
    assert spec["mounts"]["/lib/widget"]["options"] == ["rbind", "ro", "nodev"]
    assert (tmp_path / "new").is_dir()
    assert [device["path"] for device in spec["linux"]["devices"]] == ["/dev/made"]
    assert spec["hooks"]["createContainer"][0]["path"] == "/bin/true"
    assert spec["annotations"].keys() & extras.annotations.keys() == {"kept"}


@pytest.mark.parametrize(
    ("extras", "cause"),
    [
        (Extras(cdi_devices=["example.com/widget=x"]), "unresolvable CDI devices"),
        (Extras(ContainerEdits(device_nodes=[DeviceNode("/dev/absent0")])), "no such file"),
        (
            Extras(ContainerEdits(device_nodes=[DeviceNode("/dev/x", host_path=__file__)])),
            "not a device",
        ),
    ],
)
def test_a_device_that_is_not_there_fails_the_container(assemble, extras, cause):
    with pytest.raises(StartFailure, match=cause) as failure:
        assemble(pod(), extras)
    assert failure.value.reason == "CreateContainerError"


def mounting(path, *mounts):
    volumes = [{"name": "v", "hostPath": {"path": str(path)}}]
    return pod({"volumeMounts": [{"name": "v", **mount} for mount in mounts]}, volumes=volumes)


def test_parents_are_mounted_first_and_nothing_of_ours_lands_in_a_host_path(assemble, tmp_path):
    paths = ("/a/b/../b/c/", "/a", "/dev")
    mounts = list(assemble(mounting(tmp_path, *({"mountPath": p} for p in paths)))["mounts"])
    assert mounts.index("/a") < mounts.index("/a/b/c")
    assert not [path for path in mounts if path.startswith("/dev/")]


def test_a_mount_point_inside_the_host_image_is_not_made_on_the_host(assemble, tmp_path):
    spec = assemble(mounting(tmp_path / "images", {"mountPath": f"{tmp_path}/usr/new"}))
    assert spec["mounts"][f"{tmp_path}/usr"]["type"] == "overlay"
    assert Path(f"{spec['root']['path']}{tmp_path}/usr/new").is_dir()
    assert not (tmp_path / "usr/new").exists()


@pytest.mark.parametrize("sub_path", ["link/x", "$(UP)/x", "$(ABSOLUTE)"])
def test_a_sub_path_cannot_leave_its_volume(assemble, tmp_path, sub_path):
    (tmp_path / "volume").mkdir()
    (tmp_path / "volume/link").symlink_to(tmp_path)
    subject = mounting(tmp_path / "volume", {"mountPath": "/v", "subPathExpr": sub_path})
    with pytest.raises(StartFailure, match="outside of the volume"):
        assemble(subject, env={"UP": "..", "ABSOLUTE": str(tmp_path / "x")})
    assert not (tmp_path / "x").exists()


def test_the_oom_score_is_no_lower_than_the_node_may_set(assemble):
    subject = pod(priorityClassName="system-node-critical")
    spec = assemble(subject, privileges=Privileges(lowest_oom_score=100))
    assert spec["process"]["oomScoreAdj"] == 100


def test_files_that_the_host_replaces_or_deletes_are_not_bound(assemble, tmp_path):
    sources = {mount["source"] for mount in assemble(pod(hostNetwork=True))["mounts"].values()}
    assert str(tmp_path / "usr") in sources
    assert sources.isdisjoint({str(tmp_path / "deleted"), "/etc/resolv.conf"})
    assert "/etc/ld.so.cache" not in host_image().binds
