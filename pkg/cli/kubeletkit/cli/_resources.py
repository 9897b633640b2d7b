"""`kubeletkit resources`: who holds which device, CPU, memory or claim, on a node or a cluster."""

import argparse
import functools

from kubeletkit.core import UsageError
from kubeletkit.internal.text import duration_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in (
        ("list", "show what each container holds"),
        ("free", "show what is left, by NUMA node"),
        ("map", "draw a node's cores, memory and devices, and who holds them"),
        ("watch", "print assignments and releases as they are seen"),
        ("export", "serve the assignments as Prometheus metrics"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(action=name, kubeconfig=None, context=None, node=None, namespace=None)
        flag = command.add_argument
        flag("--kubelet-root", metavar="DIR", help="default: $KUBELET_ROOT or /var/lib/kubelet")
        duration = functools.partial(flag, type=duration_flag, metavar="T")
        duration("--timeout", default=10.0, help="for a node's answer (default: 10s)")
        if name in ("list", "free", "watch"):
            flag("-o", "--output", choices=["table", "json", "yaml"], default="table")
        if name in ("list", "watch"):
            flag("-n", "--namespace", help="only this namespace (default: all)")
        if name in ("watch", "export"):
            seconds = 1.0 if name == "watch" else 5.0
            duration("--interval", default=seconds, help="between polls (default: %(default)gs)")
        else:
            about = "With any of these it asks the API server, and not this machine's kubelet."
            remote = command.add_argument_group("a cluster", about).add_argument
            remote("--kubeconfig", metavar="FILE", help="default: $KUBECONFIG or ~/.kube/config")
            remote("--context", help="default: the kubeconfig's current one")
            remote("--node", action="append", metavar="NAME", help="may repeat (default: all)")
        if name == "export":
            flag(
                "--listen",
                default="127.0.0.1:9402",
                metavar="[HOST:]PORT",
                help="default: %(default)s; write :PORT for every interface",
            )


def run(args: argparse.Namespace) -> int:
    if (args.kubeconfig, args.context, args.node) == (None, None, None):
        from kubeletkit.cli import _resources_node

        _resources_node.run(args)
    elif args.kubelet_root is None:
        from kubeletkit.cli import _resources_cluster

        _resources_cluster.run(args)
    else:
        raise UsageError(
            "--kubelet-root reads this machine's kubelet, while --kubeconfig, --context and "
            "--node read a cluster: give one or the other"
        )
    return 0
