"""Volumes, on real files."""

import asyncio
import os
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from kubeletkit.core import KubeletKitError, Quantity
from kubeletkit.internal.tasks import Tasks
from kubeletkit.node._node_status import NodeInfo
from kubeletkit.node._unsupported import unsupported
from kubeletkit.node._volumes import projection
from kubeletkit.node._volumes.manager import VolumeManager
from kubeletkit.node._volumes.plugins import VOLUME_PLUGINS, Volume, VolumeHost, check_host_path
from kubeletkit.node._volumes.projection import File
from kubeletkit.runtime import StartFailure

NODE = NodeInfo("n", "10.0.0.1", 1, "b", {}, {"memory": Quantity("1Gi")}, True)


def pod_with(volume):
    return {
        "metadata": {"name": "p", "namespace": "ns", "uid": "u"},
        "spec": {
            "serviceAccountName": "me",
            "containers": [],
            "volumes": [{"name": "v", **volume}],
        },
    }


def mounting(**mount):
    return {"name": "c", "volumeMounts": [{"name": "v", "mountPath": "/v", **mount}]}


@pytest.fixture
async def manager(tmp_path):
    async def create_tmpfs(path, size):
        path.mkdir(parents=True)
        (path / "size").write_text(str(size))

    async def manager(volume, client=None, memory_limit=None):
        host = VolumeHost(
            pod=pod_with(volume),
            on_disk=tmp_path / "disk",
            in_memory=tmp_path / "memory",
            fs_group=None,
            memory_limit=memory_limit,
            create_tmpfs=create_tmpfs,
            create_hugetlbfs=None,
            node=NODE,
            client=client,
            objects=None,
            wake=None,
        )
        volumes = VolumeManager(host, tasks)
        await volumes.sync(host.pod)
        return volumes

    async with Tasks() as tasks:
        yield manager


def test_publishing_swaps_all_files_at_once_and_only_on_a_change(tmp_path):
    first = {"a": File(b"1", 0o644), "d/b": File(b"2", 0o400)}
    projection.publish(tmp_path, first)
    version = os.readlink(tmp_path / "..data")
    assert (tmp_path / "d/b").stat().st_mode & 0o777 == 0o400
    projection.publish(tmp_path, first)
    assert os.readlink(tmp_path / "..data") == version
    projection.publish(tmp_path, {"a": File(b"3", 0o644)})
    assert (tmp_path / "a").read_bytes() == b"3"
    assert set(os.listdir(tmp_path)) == {"a", "..data", os.readlink(tmp_path / "..data")}


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({"key": "other", "path": "f"}, "configmap references non-existent config key: other"),
        ({"key": "k", "path": "a/../../f"}, "not inside the volume"),
    ],
)
def test_a_bad_item_is_named(item, cause):
    volume = {"configMap": {"name": "m", "items": [item]}}
    with pytest.raises(KubeletKitError, match=cause):
        projection.files({}, volume, NODE, {("configmap", "m"): {"data": {"k": "v"}}}, {})


def test_host_path_types_are_created_or_checked(tmp_path):
    check_host_path(tmp_path / "a/b", "DirectoryOrCreate")
    check_host_path(tmp_path / "a/f", "FileOrCreate")
    check_host_path(tmp_path / "a/f", "File")
    check_host_path(Path("/dev/null"), "CharDevice")
    for name, kind in (("a/f", "DirectoryOrCreate"), ("a/b", "Socket"), ("absent", "Directory")):
        with pytest.raises(KubeletKitError, match="hostPath type check failed"):
            check_host_path(tmp_path / name, kind)


async def test_a_token_is_bound_to_the_pod_and_renewed_before_it_expires(tmp_path, manager):
    requests = asyncio.Queue()

    class Server:
        async def create(self, path, body):
            requests.put_nowait((path, body["spec"]["boundObjectRef"]["uid"]))
            self.issued = getattr(self, "issued", 0) + 1
            expiry = datetime.fromtimestamp(time.time() + (1 if self.issued == 1 else 3600), UTC)
            return {"status": {"token": f"t{self.issued}", "expirationTimestamp": str(expiry)}}

    volume = {"projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}}
    volumes = await manager(volume, Server())
    token = tmp_path / "memory/volumes/v/token"
    assert await requests.get() == ("/api/v1/namespaces/ns/serviceaccounts/me/token", "u")
    assert token.read_text() == "t1"
    async with asyncio.timeout(30):
        await requests.get()
    assert token.read_text() == "t2"
    [mount] = await volumes.mounts(mounting(), {})
    assert (mount.host_path, mount.options) == (str(token.parent), ("rbind", "ro", "rprivate"))


@pytest.mark.parametrize("sub_path", ["link/x", "$(UP)/x", "$(ABSOLUTE)"])
async def test_a_sub_path_cannot_leave_its_volume(manager, tmp_path, sub_path):
    (tmp_path / "volume").mkdir()
    (tmp_path / "volume/link").symlink_to(tmp_path)
    volumes = await manager({"hostPath": {"path": str(tmp_path / "volume")}})
    env = {"UP": "..", "ABSOLUTE": str(tmp_path / "x")}
    with pytest.raises(StartFailure, match="outside of the volume"):
        await volumes.mounts(mounting(subPathExpr=sub_path), env)
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    ("volume", "path"),
    [
        ({"emptyDir": {}}, "disk/volumes/kubernetes.io~empty-dir/v"),
        ({"emptyDir": {"medium": "Memory"}}, "memory/volumes/v"),
        ({"csi": {}}, "disk/volumes/kubernetes.io~empty-dir/v"),
    ],
)
async def test_an_empty_directory_is_where_the_release_kept_it(manager, tmp_path, volume, path):
    [mount] = await (await manager(volume)).mounts(mounting(), {})
    assert (mount.host_path, mount.options) == (str(tmp_path / path), ("rbind", "rw", "rprivate"))
    assert (tmp_path / path).stat().st_mode & 0o777 == 0o777


async def test_a_row_in_the_table_is_all_that_a_new_kind_needs(manager, tmp_path, monkeypatch):
    undone = []

    class Share(Volume):
        async def set_up(self):
            self.host.teardown.callback(undone.append, self.spec["name"])
            return tmp_path

    assert unsupported(pod_with({"nfs": {}}))
    monkeypatch.setitem(VOLUME_PLUGINS, "nfs", Share)
    assert not unsupported(pod_with({"nfs": {}}))
    volumes = await manager({"nfs": {}})
    assert [mount.host_path for mount in await volumes.mounts(mounting(), {})] == [str(tmp_path)]
    volumes.tear_down()
    assert undone == ["v"]


@pytest.mark.parametrize(
    ("size_limit", "pod_limit", "size"),
    [("10Mi", None, 10 << 20), ("10Mi", 4096, 4096), ("0", None, 1 << 30), ("1Ti", None, 1 << 30)],
)
async def test_a_memory_volume_has_the_least_of_its_bounds(manager, size_limit, pod_limit, size):
    volume = {"emptyDir": {"medium": "Memory", "sizeLimit": size_limit}}
    volumes = await manager(volume, memory_limit=pod_limit)
    [mount] = await volumes.mounts(mounting(subPath="inner"), {})
    assert Path(mount.host_path).with_name("size").read_text() == str(size)
    assert os.stat(mount.host_path).st_mode & 0o7777 == 0o1777
