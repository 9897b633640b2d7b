"""`kubeletkit explain`: why a pod or a claim is not running, and what would fix it."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from kubeletkit.cli._output import document
from kubeletkit.core import UsageError

if TYPE_CHECKING:
    from kubeletkit.explain import Explanation

_PODS = ("pod", "pods", "po")
_CLAIMS = ("claim", "claims", "resourceclaim", "resourceclaims")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It only reads. The exit status is 0 for any answer, even that it cannot tell."
    add = parser.add_argument
    add("subject", metavar="POD | claim/NAME")
    add("name", nargs="?", help=argparse.SUPPRESS)  # As in `kubectl get pod NAME`.
    add("-n", "--namespace")
    add("-o", "--output", choices=["text", "json", "yaml"], default="text")
    add("--kubeconfig", metavar="FILE")
    add("--context")


def run(args: argparse.Namespace) -> int:
    import asyncio

    subject = args.subject if args.name is None else f"{args.subject}/{args.name}"
    kind, name = subject.split("/", 1) if "/" in subject else ("pod", subject)
    kind = kind.lower().removesuffix(".resource.k8s.io")  # As `kubectl get -o name` prints it.
    if kind not in (*_PODS, *_CLAIMS) or not name or "/" in name:
        raise UsageError(f"{subject!r} is not a pod or a claim: give POD or claim/NAME")
    explanation = asyncio.run(_explain(args, kind, name))
    if args.output == "text":
        print(explanation)
    else:
        document(explanation.to_json(), args.output)
    return 0


async def _explain(args: argparse.Namespace, kind: str, name: str) -> Explanation:
    from kubeletkit.explain.reader import read_claim, read_pod
    from kubeletkit.internal.kube import connect

    async with connect(args.kubeconfig, args.context) as client:
        read = read_pod if kind in _PODS else read_claim
        return await read(client, args.namespace or client.namespace, name)
