import json
import tarfile
from pathlib import Path

import grpc
import pytest

from kubeletkit.cluster._containerd import write_archive
from kubeletkit.cluster._cri_proxy import simulation
from kubeletkit.cluster._cri_proxy.__main__ import Relay
from kubeletkit.cluster._cri_proxy.edits import edit as edit_request
from kubeletkit.internal import rpc
from kubeletkit.internal.cdi import CdiError, ContainerEdits, DeviceNode, Hook, Mount
from kubeletkit.proto.cri.v1.api_pb2 import CreateContainerRequest, UpdateContainerResourcesRequest

SANDBOX_ID = b"\x0a\x03abc"  # Field 1, which the proxy does not declare.


def edited(config, binds=None, edits=None):
    def resolve(names):
        return ContainerEdits.merge((edits or {})[name] for name in names)

    raw = SANDBOX_ID + CreateContainerRequest(config=config).SerializeToString()
    result = edit_request(raw, lambda image: (binds or {}).get(image, ()), resolve)
    assert SANDBOX_ID in result
    return CreateContainerRequest.FromString(result).config


def mounts(config):
    return [(each.container_path, each.host_path, each.readonly) for each in config.mounts]


def test_only_the_host_image_gets_its_binds_and_a_pods_own_mount_wins():
    binds = {"sha256:host": ("/usr", "/venv")}
    own = [{"container_path": "/venv", "host_path": "/volume"}]
    config = edited({"image": {"image": "sha256:host"}, "mounts": own}, binds)
    assert mounts(config) == [("/venv", "/volume", False), ("/usr", "/usr", True)]
    assert mounts(edited({"image": {"image": "sha256:other"}}, binds)) == []


def test_cdi_devices_become_variables_devices_mounts_and_groups():
    edits = {
        "a.com/gpu=0": ContainerEdits(
            env={"GPU": "0"},
            device_nodes=[DeviceNode("/dev/gpu0", host_path="/dev/null", permissions="rw")],
            mounts=[Mount("/opt/lib", "/lib/gpu")],
            additional_gids=[44],
        ),
        "a.com/gpu=1": ContainerEdits(env={"OTHER": "1"}),
    }
    annotation = {"cdi.k8s.io/gpu": "a.com/gpu=1", "other": "kept"}
    config = edited(
        {"cdi_devices": [{"name": "a.com/gpu=0"}], "annotations": annotation}, edits=edits
    )
    assert [(each.key, each.value) for each in config.envs] == [("GPU", b"0"), ("OTHER", b"1")]
    (device,) = config.devices
    assert (device.container_path, device.host_path) == ("/dev/gpu0", "/dev/null")
    assert mounts(config) == [("/lib/gpu", "/opt/lib", True)]
    assert list(config.linux.security_context.supplemental_groups) == [44]
    assert not config.cdi_devices
    assert config.annotations == {"other": "kept"}


def test_undeclared_fields_at_any_depth_and_binary_variables_pass_unchanged():
    def field(number, *parts):
        content = b"".join(parts)
        return bytes([number << 3 | 2, len(content)]) + content

    variable = field(6, field(1, b"KEY"), field(2, b"\xff\xfe"))
    mount = field(7, field(1, b"/data"), b"\x28\x02")  # Propagation: bidirectional.
    linux = field(15, field(1, b"\x18\x02"), field(2, field(6, b"user name")))
    raw = field(2, variable, mount, linux, field(3, b"command")) + field(3, b"sandbox")
    assert edit_request(raw, lambda image: (), lambda names: ContainerEdits()) == raw


@pytest.mark.parametrize(("permissions", "sent"), [("none", "m"), ("wr", "rw")])
def test_a_device_gets_no_more_access_than_its_cdi_file_grants(permissions, sent):
    edits = ContainerEdits(device_nodes=[DeviceNode("/dev/a", permissions=permissions)])
    config = edited({"cdi_devices": [{"name": "a.com/b=c"}]}, edits={"a.com/b=c": edits})
    assert [device.permissions for device in config.devices] == [sent]


@pytest.mark.parametrize(
    "edits",
    [
        ContainerEdits(hooks=[Hook("createContainer", "/bin/true")]),
        ContainerEdits(mounts=[Mount("tmpfs", "/scratch", options=(), type="tmpfs")]),
    ],
)
def test_edits_that_cannot_be_passed_on_are_refused_and_not_dropped(edits):
    with pytest.raises(CdiError, match="no CDI hooks and only bind mounts"):
        edited({"cdi_devices": [{"name": "x"}]}, edits={"x": edits})


async def test_the_proxy_relays_answers_and_errors_and_edits_only_create_container(short_tmp):
    async def echo(request, context):
        if request == b"missing":
            await context.abort(grpc.StatusCode.NOT_FOUND, "no such container")
        return request

    def edit(request):
        if request == b"unknown device":
            raise CdiError("unresolvable CDI devices x")
        return request.upper()

    handlers = dict.fromkeys(
        ("Version", "CreateContainer"), grpc.unary_unary_rpc_method_handler(echo)
    )
    runtime = grpc.method_handlers_generic_handler("runtime.v1.RuntimeService", handlers)
    async with (
        rpc.serve(short_tmp / "r", lambda server: server.add_generic_rpc_handlers([runtime])),
        rpc.channel(short_tmp / "r") as behind,
        rpc.serve(short_tmp / "p", lambda s: s.add_generic_rpc_handlers([Relay(behind, edit)])),
        rpc.channel(short_tmp / "p") as channel,
    ):
        version = channel.unary_unary("/runtime.v1.RuntimeService/Version")
        create = channel.unary_unary("/runtime.v1.RuntimeService/CreateContainer")
        assert (await version(b"a"), await version(b""), await create(b"a")) == (b"a", b"", b"A")
        with pytest.raises(grpc.aio.AioRpcError, match="NOT_FOUND"):
            await version(b"missing")
        with pytest.raises(grpc.aio.AioRpcError, match="injection failed: unresolvable"):
            await create(b"unknown device")


def test_an_archive_names_its_image_and_the_same_files_give_the_same_id(tmp_path):
    (root := tmp_path / "root").mkdir()

    def write(text):
        (root / "file").write_text(text)
        return write_archive(tmp_path / "image.tar", "example.com/a:1", root, {})

    assert write("one") == write("one") != write("two")
    with tarfile.open(tmp_path / "image.tar") as archive:
        (manifest,) = json.load(archive.extractfile("index.json"))["manifests"]
    assert manifest["annotations"] == {"io.containerd.image.name": "example.com/a:1"}


PINNED = {"cpuset_cpus": "8-11", "cpuset_mems": "1", "hugepage_limits": [{}]}
SHARES = b"\x18\x02"  # Field 3 of the resources, which the proxy does not declare.


def test_simulated_cpus_and_pages_never_reach_the_runtime_and_other_limits_do():
    create = CreateContainerRequest(config={"linux": {"resources": PINNED}})
    update = UpdateContainerResourcesRequest(linux=PINNED)
    for resources in (create.config.linux.resources, update.linux):
        resources.MergeFromString(SHARES)
    create.ParseFromString(simulation.create_container(create.SerializeToString(), []))
    update.ParseFromString(simulation.update_container(update.SerializeToString()))
    assert create.config.linux.resources.SerializeToString() == SHARES
    assert update.linux.SerializeToString() == SHARES


def test_a_container_gets_the_made_up_paths_that_its_own_mounts_leave():
    own = {"container_path": "/sys/devices/", "host_path": "/volume"}
    raw = CreateContainerRequest(config={"mounts": [own]}).SerializeToString()
    raw = simulation.create_container(raw, [Path("/sys/devices/system/cpu"), Path("/proc/cpuinfo")])
    assert mounts(CreateContainerRequest.FromString(raw).config) == [
        ("/sys/devices/", "/volume", False),
        ("/proc/cpuinfo", "/proc/cpuinfo", True),
    ]
