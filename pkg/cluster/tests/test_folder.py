import asyncio
import json
import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.cluster import Cluster, ClusterError, ClusterOptions
from kubeletkit.cluster._handle.control import wait_for_killed
from kubeletkit.cluster._handle.prepare import take_folder
from kubeletkit.cluster.folder import Folder
from kubeletkit.core import UsageError
from kubeletkit.internal.linux.namespaces import remedy

from .fakes import killed_cluster, make_setup


def tree(path):
    return {each: each.is_file() and each.read_bytes() for each in path.rglob("*")}


def edit_record(setup, **changes):
    record = setup.folder.record
    record.write_text(json.dumps(json.loads(record.read_text()) | changes))


def test_a_state_folder_is_private(short_tmp):
    short_tmp.chmod(0o755)
    os.close(take_folder(make_setup(short_tmp)))
    assert stat.S_IMODE(short_tmp.stat().st_mode) == 0o700


def test_a_folder_with_other_files_is_refused_and_untouched(short_tmp):
    (short_tmp / "kubeconfig").write_text("mine")
    short_tmp.chmod(0o755)
    before = tree(short_tmp)
    with pytest.raises(UsageError, match="not a cluster's"):
        take_folder(make_setup(short_tmp))
    assert tree(short_tmp) == before
    assert stat.S_IMODE(short_tmp.stat().st_mode) == 0o755


def test_a_folder_in_use_is_refused_and_untouched(short_tmp):
    lock = take_folder(make_setup(short_tmp))
    before = tree(short_tmp)
    with pytest.raises(ClusterError, match="already running"):
        take_folder(make_setup(short_tmp))
    os.close(lock)
    assert tree(short_tmp) == before


async def test_a_cluster_that_is_still_dying_is_waited_for(short_tmp):
    setup = make_setup(short_tmp)
    asyncio.get_running_loop().call_soon(os.close, take_folder(setup))
    await wait_for_killed(setup.folder)
    lock = setup.folder.try_lock()
    assert lock is not None
    os.close(lock)


def test_a_killed_clusters_folder_is_reused_without_its_state(short_tmp):
    killed_cluster(short_tmp)
    (short_tmp / "etcd/member").write_text("old")
    (short_tmp / "pod.yaml").write_text("mine")
    os.close(take_folder(make_setup(short_tmp)))
    assert not (short_tmp / "etcd/member").exists()
    assert (short_tmp / "pod.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "cause"), [("x" * 90, "too long"), ("a,b", "has a ','"), ("a\nb", "cannot hold")]
)
async def test_a_path_unfit_for_sockets_is_refused_before_it_is_made(short_tmp, name, cause):
    with pytest.raises(UsageError, match=cause):
        await Cluster.up(short_tmp / name, ClusterOptions(node=None))
    assert not any(short_tmp.iterdir())


async def test_down_clears_what_a_killed_cluster_left_and_can_be_repeated(short_tmp):
    killed_cluster(short_tmp / "c")
    (locked := short_tmp / "c/kubelet/pods/volume").mkdir(parents=True)
    (locked / "file").touch()
    locked.chmod(0)
    cluster = Cluster.open(short_tmp / "c")
    assert not (await cluster.status()).running
    await cluster.down()
    await cluster.down()
    assert not any(short_tmp.iterdir())


async def test_down_keeps_the_users_files_and_follows_no_link(short_tmp):
    (outside := short_tmp / "outside").mkdir()
    (outside / "data").write_text("precious")
    killed_cluster(folder := short_tmp / "c")
    (folder / "kubelet/link").symlink_to(outside)
    (folder / "images").rmdir()
    (folder / "images").symlink_to(outside)
    (folder / "pod.yaml").write_text("mine")
    await Cluster.open(folder).down()
    assert [each.name for each in folder.iterdir()] == ["pod.yaml"]
    assert (outside / "data").read_text() == "precious"


async def test_an_old_handle_leaves_a_later_cluster_in_its_folder_alone(short_tmp):
    setup = killed_cluster(short_tmp)
    old = Cluster.open(short_tmp)
    edit_record(setup, id="another")
    await old.down()
    assert setup.folder.record.exists()


async def test_down_removes_no_folder_that_a_record_passes_off_as_a_cgroup(short_tmp):
    (other := short_tmp / "kubeletkit-0123456789abcdef").mkdir()
    killed_cluster(short_tmp / "c", cgroups={"cpu": str(other)})
    with pytest.raises(ClusterError, match="not a cluster's cgroup"):
        await Cluster.open(short_tmp / "c").down()
    assert other.exists()


def test_a_copied_folder_proves_nothing(short_tmp):
    killed_cluster(short_tmp / "a")
    shutil.copytree(short_tmp / "a", short_tmp / "b")
    with pytest.raises(ClusterError, match="copied or moved"):
        Cluster.open(short_tmp / "b")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 3}, "has format 3"),
        ({"kind": "other"}, "not a cluster's record"),
        ({"options": 3}, "damaged"),
        ({"cgroups": [1]}, "damaged"),
    ],
)
def test_a_record_that_we_did_not_write_is_refused(short_tmp, changes, cause):
    edit_record(killed_cluster(short_tmp), **changes)
    with pytest.raises(ClusterError, match=cause):
        Cluster.open(short_tmp)


@given(st.binary() | st.just(b"[" * 100_000))
def test_any_bytes_in_the_record_give_our_own_error(data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cluster.json").write_bytes(data)
        with pytest.raises(ClusterError, match="left alone"):
            Cluster.open(folder)


@pytest.mark.parametrize(
    ("file", "value", "command"),
    [
        ("kernel/apparmor_restrict_unprivileged_userns", "1", "restrict_unprivileged_userns=0"),
        ("kernel/unprivileged_userns_clone", "0", "kernel.unprivileged_userns_clone=1"),
        ("user/max_user_namespaces", "0", "user.max_user_namespaces=15000"),
        ("user/max_user_namespaces", "9000", "--privileged"),
    ],
)
def test_forbidden_user_namespaces_get_the_remedy_for_this_machine(tmp_path, file, value, command):
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text(f"{value}\n")
    assert command in remedy(1000, tmp_path)


@pytest.mark.parametrize("path", ["/var/lib/kubelet/c", "/run/kubeletkit", "/etc/cdi/c"])
def test_a_folder_that_the_node_could_not_see_is_refused(path):
    with pytest.raises(UsageError, match="of its own"):
        Folder(Path(path).resolve()).check_path()


def test_the_longest_path_is_the_documented_one():
    Folder(Path("/" + "x" * 70)).check_path()
    with pytest.raises(UsageError, match="1 bytes too long"):
        Folder(Path("/" + "x" * 71)).check_path()


def test_the_kubelet_cannot_be_given_a_folder_of_the_machines_to_empty():
    with pytest.raises(UsageError, match="podLogsDir"):
        ClusterOptions(node="kubelet", config={"podLogsDir": "/data/logs"})
