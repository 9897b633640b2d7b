"""`kubeletkit resize`: change the CPU or memory of running pods, and follow the outcome.

The modules that do the work are imported late, which keeps `--help` quick.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kubeletkit.cli._output import document
from kubeletkit.cli._resize_request import InOrder, Request
from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.internal.model import Json, name
from kubeletkit.internal.text import positive_duration_flag

if TYPE_CHECKING:
    from kubeletkit.resize import Client

_DOCUMENTS = ("json", "yaml")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "With no amounts, it shows the desired, allocated and actual sizes. For different amounts, "
        "put each container before its own: -c app --cpu 1 -c log --cpu 100m. "
        "The exit status is 0 if the resize is done, 1 if it is not, and 2 for a wrong call."
    )
    add = parser.add_argument
    add("pod", nargs="?", metavar="POD | KIND/NAME", help="KIND is deploy, sts, ds, rs or job")
    add("-l", "--selector", help="the pods with these labels, such as app=web")
    add("-n", "--namespace")
    add("-c", "--container", action=InOrder, help="one, several as a,b, or '*' for all")
    amount = functools.partial(add, action=InOrder, metavar="REQ[/LIMIT]")
    amount("--cpu", help="500m also moves a limit that equals the request")
    amount("--memory", help="likewise; /1Gi sets only the limit")
    add("--pod-cpu", metavar="REQ[/LIMIT]", help="like --cpu, for the pod as a whole (from 1.36)")
    add("--pod-memory", metavar="REQ[/LIMIT]", help="like --memory, for the pod as a whole")
    add("--dry-run", action="store_true", help="change nothing; say whether it would be done")
    add(
        "--timeout",
        type=positive_duration_flag,
        default=300.0,
        metavar="T",
        help="for each pod, such as 90s (default: 5m)",
    )
    add("--keep-waiting", action="store_true", help="wait on while the node defers it or retries")
    add("--parallel", type=int, default=10, metavar="N", help="pods at a time (default: 10)")
    add("--revert-on-failure", action="store_true", help="restore a pod that did not complete")
    add("--cgroups", action="store_true", help="when showing, read cgroups by running grep inside")
    add("-o", "--output", choices=["table", *_DOCUMENTS], default="table")
    add("--kubeconfig", metavar="FILE")
    add("--context")
    parser.set_defaults(on_wrong_call=_report_wrong_call, in_order=())


def run(args: argparse.Namespace) -> int:
    from kubeletkit.cli._resize_pod import KEPT
    from kubeletkit.internal.tasks.program import exit_on_stop_signal

    # It is filled in step by step, so that a failure's document says how far the resize got.
    report: Json = {"pod": args.pod, "namespace": args.namespace}
    try:
        with exit_on_stop_signal():
            return _run(args, report)
    except BrokenPipeError:
        raise
    except BaseException as error:
        accepted = "generation" in report or any("generation" in p for p in report.get("pods", ()))
        if accepted and not args.dry_run and "outcome" not in report:
            print(KEPT, file=sys.stderr)
        if args.output in _DOCUMENTS:
            document(report | _failure(error, accepted=accepted), args.output)
        raise


def _failure(error: BaseException, *, accepted: bool) -> Json:
    from kubeletkit.resize import ApiError

    if isinstance(error, KeyboardInterrupt | SystemExit):
        return {"outcome": "interrupted", "message": "a signal ended the command"}
    outcome = "failed"
    if isinstance(error, UsageError):
        outcome = "invalid"
    elif isinstance(error, ApiError) and not error.transient and not accepted:
        outcome = "refused"
    expected = isinstance(error, KubeletKitError)
    return {"outcome": outcome, "message": str(error) if expected else repr(error)}


def _report_wrong_call(given: Sequence[str], message: str) -> None:
    """The parser may have stopped before `-o`, so this looks for that option alone."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("-o", "--output", nargs="?")
    if (output := parser.parse_known_args(given)[0].output) in _DOCUMENTS:
        document({"pod": None, "namespace": None, "outcome": "invalid", "message": message}, output)


def _run(args: argparse.Namespace, report: Json) -> int:
    from kubeletkit.cli._resize_batch import Batch
    from kubeletkit.cli._resize_pod import resize_pod
    from kubeletkit.resize import Client

    _name_target(args, report)
    request = Request(args)
    if not request and (args.dry_run or args.keep_waiting or args.revert_on_failure):
        raise UsageError("there is nothing to change: give --cpu or --memory, or a --pod- form")
    if args.parallel < 1:
        raise UsageError(f"--parallel must be at least 1, not {args.parallel}")

    # The summary comes after the client has closed, which waits for the reverts after Ctrl-C.
    with (
        contextlib.ExitStack() as last,
        Client(kubeconfig=args.kubeconfig, context=args.context) as client,
    ):
        pods = _find(client, args, report)
        if not request:
            _show(client, pods, request, args, several="pod" not in report)
            return 0
        if "pod" in report and not args.revert_on_failure:
            return resize_pod(client, pods[0], request, args, report)
        batch = Batch(pods, request, args)
        last.callback(batch.summarize, report)
        batch.run(client)
    if args.output in _DOCUMENTS:
        document(report, args.output)
    return 0 if batch.succeeded else 1


def _name_target(args: argparse.Namespace, report: Json) -> None:
    """Only the report on a single pod keeps the key `pod`."""
    from kubeletkit.resize.workloads import PODS, parse_target

    if (args.pod is None) == (args.selector is None):
        raise UsageError("give one of POD, KIND/NAME and -l SELECTOR")
    target = None
    if args.pod is not None:
        kind, called = parse_target(args.pod)
        if kind is PODS:
            report["pod"] = called
            return
        target = f"{kind.name}/{called}"
    del report["pod"]
    report |= {"target": target, "selector": args.selector}


def _find(client: Client, args: argparse.Namespace, report: Json) -> list[Json]:
    if "pod" in report:
        pods = [client.get(report["pod"], args.namespace)]
    elif not (pods := client.pods(args.pod, args.namespace, selector=args.selector)):
        target = report["target"]
        raise KubeletKitError(f"{target} has no pods" if target else f"no pod has {args.selector}")
    report["namespace"] = pods[0]["metadata"].get("namespace")
    return pods


def _show(
    client: Client, pods: Sequence[Json], request: Request, args: argparse.Namespace, several: bool
) -> None:
    from kubeletkit.cli._resize_rows import print_rows, sizes
    from kubeletkit.resize import views

    rows: list[Json] = []
    for pod in pods:
        only = request.containers(pod)
        if several and not args.cgroups:  # Asking each pod's kubelet would take long.
            found = views(pod, pod_level=True)
        else:
            found = client.views(pod, cgroups=args.cgroups, pod_level=True)
        chosen = {key: view for key, view in found.items() if not only or key in only}
        rows += ({"pod": name(pod)} | row if several else row for row in sizes(chosen))
    if args.output == "table":
        print_rows(rows)
    else:
        document(rows, args.output)
