"""The decisions that lead from a pod to an OCI specification."""

from pathlib import Path

import pytest

from kubeletkit.images.host import HostImage, host_image
from kubeletkit.images.store import ImageStore
from kubeletkit.internal.cdi import ContainerEdits, DeviceNode, Hook, Mount
from kubeletkit.internal.cdi.files import write_spec
from kubeletkit.internal.cdi.spec import Spec
from kubeletkit.runtime import ContainerConfig, RunContainerOptions, StartFailure
from kubeletkit.runtime.assembly import Assembler
from kubeletkit.runtime.sandbox import Sandbox
from kubeletkit.runtime.security import Accounts, Privileges, security
from kubeletkit.runtime.spec import oci_spec

ACCOUNTS = {"passwd": "app:x:10:20::/:/bin/sh\n", "group": "video:x:44:app\n"}


def pod(container=None, **spec):
    metadata = {"name": "p", "namespace": "ns", "uid": "u", "annotations": {"a": "b"}}
    return {
        "metadata": metadata,
        "spec": {"containers": [{"name": "c", **(container or {})}]} | spec,
    }


def only(subject):
    return subject["spec"]["containers"][0]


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


@pytest.fixture
def assemble(tmp_path):
    sandbox = Sandbox("u", tmp_path / "disk", tmp_path / "memory")

    def assemble(subject, options=None, env=None, privileges=None, mounts=(), score=1000):
        host = HostImage(
            (str(tmp_path / "usr"), str(tmp_path / "deleted")), {}, {}, {"WHO": "image"}
        )
        (tmp_path / "usr").mkdir()
        image = ImageStore(tmp_path / "images").add_host_image(host)
        files = sandbox.files("c", 0)
        files.directory.mkdir(parents=True)
        config = ContainerConfig(
            subject,
            only(subject),
            image,
            ["sh"],
            env or {},
            mounts,
            score,
            options or RunContainerOptions(),
        )
        assembler = Assembler(privileges or Privileges(), [tmp_path / "cdi"])
        spec = oci_spec(assembler.plan(config, sandbox, files, None))
        return spec | {"mounts": {mount["destination"]: mount for mount in spec["mounts"]}}

    yield assemble
    sandbox.remove_files()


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
    options = RunContainerOptions(
        plugin, ["example.com/widget=w0"], {"kept": "1", "run.oci.handler": "x"}
    )
    spec = assemble(pod(), options, plugin.env | {"B": "pod", "C": "pod"})
    assert {"A=plugin", "B=pod", "C=cdi", "WHO=plugin"} <= set(spec["process"]["env"])
    assert 44 in spec["process"]["user"]["additionalGids"]
    assert spec["mounts"]["/dev/widget"]["source"] == "/dev/null"
    assert spec["mounts"]["/lib/widget"]["options"] == ["rbind", "ro", "nodev", "rprivate"]
    assert (tmp_path / "new").is_dir()
    assert [device["path"] for device in spec["linux"]["devices"]] == ["/dev/made"]
    assert spec["hooks"]["createContainer"][0]["path"] == "/bin/true"
    assert spec["annotations"].keys() & options.annotations.keys() == {"kept"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (RunContainerOptions(cdi_devices=["example.com/widget=x"]), "unresolvable CDI devices"),
        (
            RunContainerOptions(ContainerEdits(device_nodes=[DeviceNode("/dev/absent0")])),
            "no such file",
        ),
        (
            RunContainerOptions(
                ContainerEdits(device_nodes=[DeviceNode("/dev/x", host_path=__file__)])
            ),
            "not a device",
        ),
    ],
)
def test_a_device_that_is_not_there_fails_the_container(assemble, options, cause):
    with pytest.raises(StartFailure, match=cause) as failure:
        assemble(pod(), options)
    assert failure.value.reason == "CreateContainerError"


def binds(source, *paths):
    return [Mount(str(source), path, ("rbind", "rw")) for path in paths]


def test_parents_are_mounted_first_and_nothing_of_ours_lands_in_a_host_path(assemble, tmp_path):
    paths = ("/a/b/../b/c/", "/a", "/dev")
    mounts = list(assemble(pod(), mounts=binds(tmp_path, *paths))["mounts"])
    assert mounts.index("/a") < mounts.index("/a/b/c")
    assert not [path for path in mounts if path.startswith("/dev/")]


def test_a_mount_point_inside_the_host_image_is_not_made_on_the_host(assemble, tmp_path):
    spec = assemble(pod(), mounts=binds(tmp_path / "images", f"{tmp_path}/usr/new"))
    assert spec["mounts"][f"{tmp_path}/usr"]["type"] == "overlay"
    assert Path(f"{spec['root']['path']}{tmp_path}/usr/new").is_dir()
    assert not (tmp_path / "usr/new").exists()


def test_the_oom_score_is_no_lower_than_the_node_may_set(assemble):
    spec = assemble(pod(), score=-997, privileges=Privileges(lowest_oom_score=100))
    assert spec["process"]["oomScoreAdj"] == 100


def test_files_that_the_host_replaces_or_deletes_are_not_bound(assemble, tmp_path):
    sources = {mount["source"] for mount in assemble(pod(hostNetwork=True))["mounts"].values()}
    assert str(tmp_path / "usr") in sources
    assert sources.isdisjoint({str(tmp_path / "deleted"), "/etc/resolv.conf"})
    assert "/etc/ld.so.cache" not in host_image().binds
