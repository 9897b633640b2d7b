"""`kubeletkit cluster`: start, change and stop a local cluster."""

import argparse
import dataclasses
import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kubeletkit.cli._output import document, table
from kubeletkit.core import UsageError
from kubeletkit.internal.releases import parse_gates
from kubeletkit.internal.text import printable

if TYPE_CHECKING:
    from kubeletkit.cluster import Cluster


_MACHINE_HELP = "hardware to simulate: gpu-server, telco, chiplets, a file or a shape like 2x4x2"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")

    def action(
        name: str, perform: object, summary: str, among: Any = actions
    ) -> argparse.ArgumentParser:
        added: argparse.ArgumentParser = among.add_parser(name, help=summary, description=summary)
        added.set_defaults(perform=perform)
        added.add_argument(
            "--dir",
            type=Path,
            default=Path(state, "kubeletkit/cluster"),
            metavar="D",
            help="the cluster's folder (default: kubeletkit/cluster in $XDG_STATE_HOME)",
        )
        return added

    up = action("up", _up, "start a cluster, and return once its nodes are Ready")
    up.add_argument("--node", choices=("builtin", "kubelet"), default="builtin")
    up.add_argument("--nodes", type=int, default=1, metavar="N", help="how many, up to 16")
    _add_config(up)
    up.add_argument(
        "--machine",
        action="append",
        default=[],
        metavar="[NODE=]MACHINE",
        help=f"{_MACHINE_HELP}; for every node, or for the one named; can be repeated",
    )
    up.add_argument("--feature-gates", action="append", default=[], metavar="A=true,B=false")
    up.add_argument(
        "--kubernetes", metavar="VERSION", help="such as 1.37 or 1.37.3 (default: 1.34.3)"
    )
    up.add_argument(
        "--kubernetes-bin", type=Path, metavar="DIR", help="run the programs in this folder"
    )

    status = action("status", _status, "show the components; exit 1 unless all is ready")
    status.add_argument("-o", "--output", choices=("table", "json", "yaml"), default="table")

    action("down", _down, "stop the cluster and delete its state")

    restart = action("restart-node", _restart_node, "restart a node; containers keep running")
    _add_node_name(restart)
    restart.add_argument(
        "--reboot", action="store_true", help="also end the containers and empty /run"
    )
    _add_config(restart)
    restart.add_argument("--machine", help=f"{_MACHINE_HELP}; '' for the real one")

    summary = "list, break or mend the devices of a machine file"
    device = actions.add_parser("device", help=summary, description=summary)
    verbs = device.add_subparsers(metavar="VERB", required=True)
    listing = action("list", _list_devices, "show a node's simulated devices", verbs)
    listing.add_argument("-o", "--output", choices=("table", "json", "yaml"), default="table")
    _add_node_name(listing)
    for verb, does in (("fail", "break"), ("heal", "mend")):
        change = action(verb, _set_health, f"{does} a device, and wait until that shows", verbs)
        change.set_defaults(healthy=verb == "heal")
        change.add_argument("device", metavar="NAME", help="such as gpu-0")
        _add_node_name(change)

    gates = action("feature-gates", _feature_gates, "show feature gates, or switch some")
    gates.add_argument("gates", nargs="*", metavar="A=true,B=false")

    load = action("load", _load, "add the images of an OCI or `docker save` archive")
    load.add_argument("archive", type=Path, metavar="IMAGE.tar")
    load.add_argument("--as", dest="name", metavar="NAME", help="name the image, or rename it")


def run(args: argparse.Namespace) -> int:
    from kubeletkit.internal.tasks.program import run_until_terminated

    status: int | None = run_until_terminated(args.perform(args))
    return status or 0


def _add_node_name(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--name", default="kubeletkit", metavar="NODE", help="which node (default: %(default)s)"
    )


def _add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="a KubeletConfiguration")
    parser.add_argument(
        "--adapt-config",
        action="store_true",
        help="FILE is a real node's: set aside the keys that the cluster must own, and name them",
    )


async def _up(args: argparse.Namespace) -> None:
    from kubeletkit.cluster import Cluster, ClusterOptions

    machines = dict(map(_node_and_machine, args.machine))
    options = ClusterOptions(
        node=args.node,
        nodes=args.nodes,
        config=_read_config(args) or {},
        adapt_config=args.adapt_config,
        machine=machines.pop("", None),
        machines={name: machine or None for name, machine in machines.items()},
        feature_gates=parse_gates(",".join(args.feature_gates)),
        kubernetes=args.kubernetes,
        kubernetes_bin=args.kubernetes_bin,
    )
    cluster = await Cluster.up(args.dir, options)
    if cluster.cgroup is None:
        _say(
            "CPU and memory limits are not enforced: to have them, run as root, or on cgroup v2 "
            "start the command with `systemd-run --user --scope -p Delegate=yes`."
        )
    _say(f"Kubernetes {cluster.version} is ready in {cluster.directory}. To use it:")
    exports = {
        "KUBECONFIG": cluster.kubeconfig,
        "KUBELET_ROOT": cluster.paths.root,
        "CDI_ROOT": cluster.paths.cdi,
    }
    for name, path in exports.items():
        print(f"export {name}={shlex.quote(str(path))}")
    if cluster.kubectl:
        print(f'export PATH={shlex.quote(str(cluster.kubectl.parent))}:"$PATH"  # kubectl')


def _node_and_machine(text: str) -> tuple[str, str]:
    node, equals, machine = text.partition("=")
    return (node, machine) if equals and not os.path.exists(text) else ("", text)


async def _status(args: argparse.Namespace) -> int:
    cluster = _open(args)
    status = await cluster.status()
    if args.output != "table":
        facts = {
            "directory": str(cluster.directory),
            "kubeconfig": str(cluster.kubeconfig),
            "version": cluster.version,
            "node": cluster.options.node,
            "limits_enforced": cluster.cgroup is not None,
            "nodes": [
                {
                    "name": node.name,
                    "address": node.address,
                    "kubelet_root": str(node.paths.root),
                    "cdi_root": str(node.paths.cdi),
                }
                for node in cluster.nodes.values()
            ],
        }
        document(facts | dataclasses.asdict(status), args.output)
    elif status.running:
        api = "ready" if status.api_ready else "not ready"
        node = f"{cluster.options.node}, {'Ready' if status.node_ready else 'NotReady'}"
        print(f"Kubernetes {cluster.version} in {printable(cluster.directory)}")
        count = f"Nodes: {len(cluster.nodes)}" if len(cluster.nodes) > 1 else "Node:"
        print(f"API server: {api}\n{count} {node if cluster.options.node else 'none'}\n")
        table(
            ("component", "pid", "restarts", "log"),
            (
                (each.name, each.pid or "stopped", each.restarts, cluster.log(each.name))
                for each in status.components
            ),
        )
    else:
        _say(f"The cluster in {cluster.directory} was killed; `up` or `down` clears what is left.")
    ready = status.api_ready and (status.node_ready or not cluster.options.node)
    return 0 if ready and all(each.pid for each in status.components) else 1


async def _down(args: argparse.Namespace) -> None:
    # As with `rm -f`, what is already gone is no failure: scripts end with this.
    if _holds_nothing(args.dir):
        _say(f"There is no cluster in {args.dir}.")
        return
    cluster = _open(args)
    await cluster.down()
    _say(f"The cluster in {cluster.directory} is down.")


def _holds_nothing(folder: Path) -> bool:
    try:
        return not os.listdir(folder)
    except OSError as error:  # A folder that we may not look into can hold a cluster.
        return isinstance(error, FileNotFoundError)


async def _restart_node(args: argparse.Namespace) -> None:
    config, cluster = _read_config(args), _open(args)
    await cluster.restart_node(
        args.name,
        reboot=args.reboot,
        config=config,
        adapt_config=args.adapt_config,
        machine=args.machine,
    )
    node = args.name if len(cluster.nodes) > 1 else "The node"
    _say(f"{node} has {'rebooted' if args.reboot else 'restarted'}.")


async def _list_devices(args: argparse.Namespace) -> None:
    devices = (await _open(args).devices(args.name)).values()
    if args.output != "table":
        document([dataclasses.asdict(device) for device in devices], args.output)
    elif devices:
        table(
            ("name", "kind", "served-as", "address", "numa", "health"),
            (
                (
                    each.name,
                    *(("plugin", each.resource) if each.resource else ("dra", each.driver)),
                    each.address,
                    "<none>" if each.numa_node is None else each.numa_node,
                    "Healthy" if each.healthy else "Unhealthy",
                )
                for each in devices
            ),
        )
    else:
        _say(f"The node {args.name} has no simulated devices; a machine file lists them.")


async def _set_health(args: argparse.Namespace) -> None:
    cluster = _open(args)
    await (cluster.heal_device if args.healthy else cluster.fail_device)(args.device, args.name)
    _say(f"{args.device} is {'healthy' if args.healthy else 'unhealthy'}.")


async def _feature_gates(args: argparse.Namespace) -> None:
    changes, cluster = parse_gates(",".join(args.gates)), _open(args)
    if changes:
        await cluster.set_feature_gates({**cluster.options.feature_gates, **changes})
    gates = cluster.feature_gates
    table(("gate", "enabled"), ((name, str(on).lower()) for name, on in sorted(gates.items())))


async def _load(args: argparse.Namespace) -> None:
    for name in await _open(args).load(args.archive, args.name):
        print(printable(name))


def _open(args: argparse.Namespace) -> "Cluster":
    from kubeletkit.cluster import Cluster

    return Cluster.open(args.dir)


def _read_config(args: argparse.Namespace) -> Mapping[str, Any] | None:
    if not args.config:
        if args.adapt_config:
            raise UsageError("--adapt-config goes with --config FILE")
        return None
    from kubeletkit.internal.documents import load_documents

    found = load_documents(args.config)
    if len(found) > 1:  # As in the file that `kubeadm init` reads.
        found = [
            d for d in found if isinstance(d, dict) and d.get("kind") == "KubeletConfiguration"
        ]
    if len(found) != 1 or not isinstance(config := found[0], Mapping):
        raise UsageError(f"{args.config} must hold one KubeletConfiguration, which is a mapping")
    return config


def _say(sentence: str) -> None:
    print(printable(sentence), file=sys.stderr)
