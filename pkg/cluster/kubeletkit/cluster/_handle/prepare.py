"""Everything that happens before a cluster's first process starts."""

import contextlib
import os
import random
import socket
import sys
from collections.abc import Mapping
from pathlib import Path

from kubeletkit.cluster import _cgroups, _gates, _machines, _user_environment, programs
from kubeletkit.cluster._components.nodes import back_ends, nodes
from kubeletkit.cluster._errors import ClusterError
from kubeletkit.cluster._handle.adapt import adapt_options
from kubeletkit.cluster._handle.devices import with_their_gates
from kubeletkit.cluster._options import ClusterOptions, node_names, numbered, of_node
from kubeletkit.cluster.folder import Folder
from kubeletkit.cluster.record import PORTS, Setup
from kubeletkit.core import UsageError
from kubeletkit.internal import releases
from kubeletkit.internal.linux import is_overlay


async def new_setup(
    folder: Folder, options: ClusterOptions, machines: Mapping[Path, bytes], *, keep_folder: bool
) -> Setup:
    """Gathers the facts for a new cluster, and refuses one that could not run."""
    if sys.platform != "linux":
        raise ClusterError("a local cluster needs Linux")
    folder.check_path(options.nodes)
    _user_environment.check()
    cgroups = _cgroups.choose() if options.node else {}
    version = options.kubernetes or programs.KUBERNETES
    if not options.kubernetes_bin:  # Sooner than after a download.
        _gates.check(options.feature_gates, releases.parse_release(version), options.node)
    if options.adapt_config:
        needed = await programs.find_programs(options) if options.node == "kubelet" else {}
        options = await adapt_options(options, needed)
    check_nodes(options, cgroups)
    ports = [*PORTS, *(numbered("node", number) for number in range(2, options.nodes + 1))]
    found = await programs.find_programs(options)
    if options.kubernetes_bin:
        version = await programs.kubernetes_version(found["kube-apiserver"])
    options = with_their_gates(options, releases.parse_release(version), machines)
    setup = Setup(
        id=os.urandom(8).hex(),
        folder=folder,
        options=options,
        kubernetes_version=version,
        programs=found,
        ports=dict(zip(ports, _free_ports(len(ports)), strict=True)),
        cgroups=cgroups,
        on_overlay=is_overlay(folder.path),
        keep_folder=keep_folder,
    )
    if setup.release < releases.OLDEST:
        raise UsageError(f"Kubernetes {version} is too old; the oldest is 1.{releases.OLDEST[1]}")
    await check_gates(setup)
    return setup


def check_nodes(options: ClusterOptions, cgroups: Mapping[str, str]) -> None:
    """Refuses what a node could not run with, before anything is started or stopped."""
    for back_end in back_ends(options):
        for name in node_names(options):
            back_end.check(of_node(options, name), cgroups)


async def check_gates(setup: Setup) -> None:
    """Refuses gates that a component would refuse, before anything is started or stopped."""
    chosen = setup.options.feature_gates
    _gates.check(chosen, setup.release, setup.options.node)
    if chosen.keys() & setup.kubernetes_gates.keys():
        flag = releases.gates_flag(setup.kubernetes_gates)
        await programs.kubernetes_version(setup.programs["kube-scheduler"], flag)


def take_folder(setup: Setup, machines: Mapping[Path, bytes] | None = None) -> int:
    """Takes the folder, in place of a cluster that was killed if need be. Returns its lock."""
    folder = setup.folder
    try:
        folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = folder.try_lock()
    except OSError as error:
        raise UsageError(f"cannot use {folder.path} as a folder: {folder.cause(error)}") from None
    if lock is None:
        raise ClusterError(
            f"a cluster is already running in {folder.path}; take it down with "
            "`kubeletkit cluster down`, or choose another folder"
        )
    try:
        if os.path.lexists(folder.record):
            killed = Setup.read(folder)
            killed.thaw()
            killed.remove_cgroups()
        folder.claim(setup.to_json())
        _machines.write(machines or {})
        for node in nodes(setup):
            node.folder.create()
        if kubectl := setup.programs.get("kubectl"):
            (folder.path / "bin/kubectl").symlink_to(kubectl)
    except BaseException as error:
        os.close(lock)
        setup.clean_up()
        if isinstance(error, OSError):
            raise ClusterError(f"cannot write to {folder.path}: {error.strerror}") from None
        raise
    return lock


def _free_ports(count: int) -> list[int]:
    """Avoids the kernel's own range, where any connection could take a port during a restart."""
    ports: set[int] = set()
    while len(ports) < count:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", random.SystemRandom().randrange(11_000, 30_000)))
            ports.add(probe.getsockname()[1])
    return list(ports)
