"""What the tests of local clusters share: a user's commands, and a look at the host."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from kubeletkit.internal.cgroups import Cgroup

PATIENCE = 120

ROOT_ONLY = pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")
NODES = ["builtin", pytest.param("kubelet", marks=ROOT_ONLY)]

# Put before a command, this takes root's privileges from it, and leaves it root's files.
AS_ORDINARY_USER = ["unshare", "--map-user=1000", "--map-group=1000"] * (os.geteuid() == 0)

_USUAL_PLACES = (
    *("/etc/cdi", "/etc/cni", "/opt/containerd", "/run/cdi", "/run/containerd", "/run/netns"),
    *("/run/kubeletkit", "/usr/libexec/kubernetes", "/var/lib/cni", "/var/lib/kubelet"),
    *("/var/log/containers", "/var/log/pods"),
)


def command(*arguments):
    return [sys.executable, "-c", "from kubeletkit.cli import main; main()", "cluster", *arguments]


def kubectl_command(cluster, *arguments):
    flags = [f"--kubeconfig={cluster.kubeconfig}", f"--cache-dir={cluster.directory}/run/kubectl"]
    return [cluster.kubectl, *flags, *arguments]


def kubectl(cluster, *arguments, stdin=None):
    words = kubectl_command(cluster, *arguments)
    done = subprocess.run(words, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def helm_env(home, kubeconfig):
    """Keeps helm away from the user's own files and clusters."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("HELM_")}
    folders = ("HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME", "KUBECACHEDIR")
    return env | dict.fromkeys(folders, str(home)) | {"KUBECONFIG": str(kubeconfig)}


def helm(cluster, *arguments, stdin=None):
    env = helm_env(cluster.directory / "run/helm", cluster.kubeconfig)
    words = ["helm", *arguments]
    done = subprocess.run(words, env=env, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr + kubectl(cluster, "get", "events", "-A")
    return done.stdout


def run_pod(cluster, name="p", spec=None, **container):
    container = {
        "name": "c",
        "image": "kubeletkit.invalid/host",
        "imagePullPolicy": "Never",
        "command": ["sh", "-c", "echo started; exec sleep 3600"],
        **container,
    }
    spec = {"containers": [container], "terminationGracePeriodSeconds": 0, **(spec or {})}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
    kubectl(cluster, "create", "--validate=false", "-f-", stdin=json.dumps(pod))
    kubectl(cluster, "wait", "--for=condition=Ready", f"pod/{name}", f"--timeout={PATIENCE}s")


def container_status(cluster, name="p"):
    return json.loads(kubectl(cluster, "get", "pod", name, "-ojson"))["status"][
        "containerStatuses"
    ][0]


async def until(check):
    async with asyncio.timeout(PATIENCE):
        while not (result := check()):
            await asyncio.sleep(0.02)
    return result


def processes():
    """Returns each live process's parent, by (pid, start time)."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            fields = (entry / "stat").read_text().rpartition(")")[2].split()
            if fields[0] != "Z":
                found[int(entry.name), fields[19]] = int(fields[1])
    return found


def supervisor_pid(cluster):
    etcd = cluster.pid("etcd")
    return next(parent for (pid, _), parent in processes().items() if pid == etcd)


def family(ancestor):
    """Returns a process and its descendants, containers included."""
    everyone, pids = processes(), {ancestor}
    while more := {pid for (pid, _), parent in everyone.items() if parent in pids} - pids:
        pids |= more
    return {key for key in everyone if key[0] in pids}


def alive(members):
    return members & set(processes())


def listeners(members):
    """Returns the TCP addresses on the host's network that these processes listen on."""
    sockets = set()
    for pid, _ in members:
        for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
            with contextlib.suppress(OSError):
                sockets.add(os.readlink(descriptor))
    found = set()
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == "0A" and f"socket:[{row[9]}]" in sockets:
                address, port = row[1].split(":")
                host = ".".join(map(str, reversed(bytes.fromhex(address))))
                found.add((host, int(port, 16)))
    return found


def host_state():
    """What a cluster must leave as it was. Other clusters may come and go meanwhile."""
    sysctls = {}
    for folder in ("fs", "kernel", "net", "vm"):
        for path in Path("/proc/sys", folder).rglob("*"):
            with contextlib.suppress(OSError):
                if path.stat().st_mode & 0o200 and path.name not in ("ns_last_pid", "stat_refresh"):
                    sysctls[str(path)] = path.read_bytes()
    parents = {*Cgroup.of().directories.values(), *Cgroup.at("/").directories.values()}
    nft = shutil.which("nft")
    return {
        "sysctls": sysctls,
        "mounts": Path("/proc/self/mountinfo").read_text().splitlines(),
        "links": socket.if_nameindex(),
        "routes": Path("/proc/net/route").read_text(),
        "rules": nft and subprocess.run([nft, "list", "tables"], capture_output=True).stdout,
        "hostname": socket.gethostname(),
        "files": [path for path in _USUAL_PLACES if os.path.lexists(path)],
        "cgroups": {
            child
            for parent in parents
            for child in parent.iterdir()
            if child.is_dir() and not child.name.startswith("kubeletkit-")
        },
    }
