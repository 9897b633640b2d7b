"""However a local cluster ends, the host is as it was."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import pytest

from kubeletkit.cluster import Cluster, ClusterError, ClusterOptions

from .clusters import (
    NODES,
    PATIENCE,
    ROOT_ONLY,
    alive,
    command,
    family,
    host_state,
    kubectl,
    run_pod,
    supervisor_pid,
    until,
)

HOLD_A_TEMPORARY_CLUSTER = """
import asyncio, sys
from kubeletkit.cluster import local_cluster
async def main():
    async with local_cluster() as cluster:
        print(cluster.directory, flush=True)
        sys.stdin.read()
asyncio.run(main())
"""


@pytest.fixture(autouse=True)
def unchanged_host():
    before = host_state()
    yield
    assert host_state() == before


@pytest.fixture
def folder(short_tmp):
    path = short_tmp / "it's a $folder é"
    yield path
    subprocess.run(command("down", "--dir", path), check=True)


def traces(cluster, members):
    roots = [node.cgroup for node in cluster.nodes.values() if node.cgroup]
    cgroups = [path for root in roots for path in root.directories.values()]
    return [*alive(members), *filter(os.path.exists, (cluster.directory, *cgroups))]


async def starting(folder):
    """Returns the cluster in a folder once its node has been started."""

    def opened():
        with contextlib.suppress(ClusterError):
            cluster = Cluster.open(folder)
            return cluster.pid("node") and cluster
        return None

    return await until(opened)


@pytest.mark.parametrize("node", NODES)
@pytest.mark.parametrize("killed", [False, True], ids=["running", "killed"])
async def test_down_leaves_nothing(folder, node, killed):
    before = host_state()
    cluster = await Cluster.up(folder, ClusterOptions(node=node, nodes=3 if killed else 1))
    kubectl(cluster, "create", "service", "clusterip", "web", "--tcp=80")
    run_pod(cluster, resources={"limits": {"cpu": "500m", "memory": "64Mi"}})
    await until(lambda: cluster.pid("kube-proxy"))
    assert host_state() == before
    supervisor = supervisor_pid(cluster)
    members = family(supervisor)
    assert len(members) >= 9  # The control plane, the node's processes and the container.
    if killed:
        os.kill(supervisor, signal.SIGKILL)
        await until(lambda: not alive(members))
        assert not (await cluster.status()).running
    subprocess.run(command("down", "--dir", folder), check=True)
    assert traces(cluster, members) == []


async def test_up_replaces_a_cluster_that_was_killed(folder):
    old = await Cluster.up(folder)
    members = family(supervisor := supervisor_pid(old))
    os.kill(supervisor, signal.SIGKILL)
    new = await Cluster.up(folder)
    await until(lambda: traces(old, members) == [folder])
    await old.down()
    assert (await new.status()).node_ready


@pytest.mark.parametrize("node", NODES)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
async def test_an_interrupted_start_leaves_nothing(folder, node, number):
    up = command("up", "--dir", folder, "--node", node)
    with subprocess.Popen(up, stderr=subprocess.PIPE, start_new_session=True) as caller:
        cluster = await starting(folder)
        members = family(caller.pid)
        os.killpg(caller.pid, number)
        assert b"Traceback" not in caller.communicate(timeout=PATIENCE)[1]
    if number == signal.SIGKILL:
        await until(lambda: not traces(cluster, members))
    else:
        assert (caller.returncode, traces(cluster, members)) == (130, [])


async def test_sigterm_ends_a_start_in_a_background_job_which_ignores_sigint(folder):
    job = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", *command("up", "--dir", folder)]
    with subprocess.Popen(job) as caller:
        cluster = await starting(folder)
        members = family(caller.pid)
        caller.terminate()
    assert (caller.returncode, traces(cluster, members)) == (143, [])


async def test_a_failed_start_leaves_nothing_and_says_why(folder, tmp_path):
    for name in ("kube-apiserver", "kube-scheduler", "kube-controller-manager"):
        (tmp_path / name).write_text(
            '#!/bin/sh\n[ "$1" = --version ] && echo Kubernetes v1.34.0 && exit\n'
            f'while [ ! -e "{tmp_path}/go" ]; do sleep 0.02; done; echo "out of luck" >&2; exit 1\n'
        )
        (tmp_path / name).chmod(0o755)
    up = command("up", "--dir", folder, "--kubernetes-bin", tmp_path)
    with subprocess.Popen(up, stderr=subprocess.PIPE, text=True) as caller:
        await until(lambda: (folder / "logs/apiserver.log").exists())
        cluster, members = Cluster.open(folder), family(caller.pid)
        (tmp_path / "go").touch()
        assert "apiserver exited:\n  out of luck" in caller.communicate(timeout=PATIENCE)[1]
    assert caller.returncode == 1
    assert traces(cluster, members) == []


def test_forbidden_user_namespaces_get_the_remedy_and_leave_nothing(folder):
    # The limit belongs to the user namespace that `unshare` makes, so the host's stays as it is.
    forbid = 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"'
    user = ["unshare", "--user", "--map-user=1000", "--map-group=1000", "--keep-caps"]
    up = subprocess.run(
        [*user, "sh", "-c", forbid, "sh", *command("up", "--dir", folder)],
        capture_output=True,
        text=True,
    )
    assert "`sudo sysctl -w user.max_user_namespaces=15000`" in up.stderr
    assert (up.returncode, folder.exists()) == (1, False)


async def test_a_temporary_cluster_goes_when_its_caller_is_killed():
    hold = [sys.executable, "-c", HOLD_A_TEMPORARY_CLUSTER]
    with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as caller:
        cluster = Cluster.open(caller.stdout.readline().strip())
        run_pod(cluster)
        members = family(caller.pid)
        caller.kill()
    await until(lambda: not traces(cluster, members))


async def test_a_cluster_goes_when_its_folder_is_taken_away(folder):
    cluster = await Cluster.up(folder)
    members = family(supervisor_pid(cluster))
    folder.rename(folder.with_name("moved"))
    await until(lambda: not traces(cluster, members))


async def test_down_on_a_copy_of_the_folder_touches_neither_it_nor_the_cluster(folder):
    cluster = await Cluster.up(folder, ClusterOptions(node=None))
    (copy := folder.with_name("copy")).mkdir()
    shutil.copy(folder / "cluster.json", copy)
    (copy / "run").symlink_to(folder / "run")
    down = subprocess.run(command("down", "--dir", copy), capture_output=True, text=True)
    assert (down.returncode, "copied or moved" in down.stderr) == (1, True)
    assert (copy / "cluster.json").exists()
    assert (await cluster.status()).api_ready


async def test_down_does_not_delete_across_a_mount(folder, tmp_path):
    cluster = await Cluster.up(folder, ClusterOptions(node=None))
    members = family(supervisor := supervisor_pid(cluster))
    os.kill(supervisor, signal.SIGKILL)
    await until(lambda: not alive(members))
    (tmp_path / "data").write_text("precious")
    # The mount is made in a namespace of this script's own, so the host never has it.
    script = """
import sys
from pathlib import Path
from kubeletkit.cli import main
from kubeletkit.internal.linux.namespaces import bind, unshare
from kubeletkit.internal.linux import Namespace
unshare(Namespace.MOUNT)
bind(sys.argv[1], Path(sys.argv[2], "kubelet/volume"))
main(["cluster", "down", "--dir", sys.argv[2]])
"""
    down = subprocess.run(
        [sys.executable, "-c", script, tmp_path, folder], capture_output=True, text=True
    )
    assert (down.returncode, "something is mounted there" in down.stderr) == (1, True)
    assert (tmp_path / "data").read_text() == "precious"


def test_a_kept_file_can_still_be_mounted_after_the_host_has_replaced_it(tmp_path):
    (file := tmp_path / "etc/ld.so.cache").parent.mkdir()
    file.write_text("old")
    script = """
import sys
from pathlib import Path
from kubeletkit.internal.linux.namespaces import bind, make_private, unshare
from kubeletkit.internal.linux import Namespace
unshare(Namespace.MOUNT)
make_private(Path("etc/cdi").absolute())
print(flush=True)
sys.stdin.read()
bind("etc/ld.so.cache", Path("etc/cdi/container"))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **pipes) as node:
        node.stdout.readline()
        (tmp_path / "new").write_text("new")
        (tmp_path / "new").replace(file)
    assert node.returncode == 0
    assert list(file.parent.iterdir()) == [file]


@ROOT_ONLY
async def test_a_pod_can_neither_write_through_the_host_image_nor_leave_too_deep_a_tree(
    folder, tmp_path
):
    (disk := tmp_path / "project/disk").mkdir(parents=True)
    script = """
import sys
from pathlib import Path
from kubeletkit.cli import main
from kubeletkit.internal.linux.namespaces import bind, unshare
from kubeletkit.internal.linux import Namespace
unshare(Namespace.MOUNT)
bind(sys.argv[1], Path(sys.argv[1]))
sys.path.append(str(Path(sys.argv[1]).parent))
main(["cluster", "up", "--dir", sys.argv[2]])
"""
    subprocess.run([sys.executable, "-c", script, disk, folder], check=True)
    cluster = Cluster.open(folder)
    run_pod(cluster)
    write = f"touch {disk}/file 2>&1 || true"
    assert "Read-only file system" in kubectl(cluster, "exec", "p", "--", "sh", "-c", write)

    dig = "import os\nfor _ in range(2500): os.mkdir('d'); os.chdir('d')"
    kubectl(cluster, "exec", "p", "--", "python", "-c", dig)
    (cluster.paths.cdi / "spec.json").touch()
    await cluster.restart_node(reboot=True)
    assert not any(cluster.paths.cdi.iterdir())
    kubectl(cluster, "delete", "pod", "p")
    await until(lambda: not any((cluster.paths.root / "pods").iterdir()))
