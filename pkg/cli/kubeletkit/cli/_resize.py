"""`kubeletkit resize`: change a container's CPU or memory, and follow the outcome."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kubeletkit.cli._output import document, safe, table
from kubeletkit.core import Quantity, UsageError

if TYPE_CHECKING:
    from kubeletkit.core._model import Json
    from kubeletkit.resize import CgroupReading, Client, Resources, Verdict, Views

_RESOURCES = ("cpu", "memory")
_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}
_SPAN = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(ms|h|m|s)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "With neither --cpu nor --memory, it shows the pod's desired, allocated and actual sizes. "
        "The exit status is 0 if the resize is done, 1 if it is not, and 2 for a wrong call."
    )
    add = parser.add_argument
    add("pod", metavar="POD")
    add("-n", "--namespace")
    add("-c", "--container", help="needed if the pod has several and no default")
    add("--cpu", metavar="REQ[/LIMIT]", help="500m also moves a limit that equals the request")
    add("--memory", metavar="REQ[/LIMIT]", help="likewise; /1Gi sets only the limit")
    add("--dry-run", action="store_true", help="change nothing; say whether it would be done")
    add("--timeout", type=_duration, default=300.0, metavar="T", help="such as 90s (default: 5m)")
    add("--keep-waiting", action="store_true", help="wait on while the node defers it or retries")
    add("--cgroups", action="store_true", help="when showing, read cgroups by running grep inside")
    add("-o", "--output", choices=["table", "json", "yaml"], default="table")
    add("--kubeconfig", metavar="FILE")
    add("--context")


def run(args: argparse.Namespace) -> int:
    from kubeletkit.resize import Client
    from kubeletkit.resize._changes import find_container, parse_amounts

    asked = {r: text for r in _RESOURCES if (text := getattr(args, r)) is not None}
    for resource, text in asked.items():
        parse_amounts(resource, text)  # A typing mistake should not have to wait for a cluster.
    if not asked and (args.dry_run or args.keep_waiting):
        raise UsageError("there is nothing to change: give --cpu or --memory")
    name = re.sub(r"^(pods?|po)/", "", args.pod)
    if "/" in name:
        raise UsageError(f"{args.pod!r} is not a pod's name: only pods are resized in place")

    with Client(kubeconfig=args.kubeconfig, context=args.context) as client:
        pod = client.get(name, args.namespace)
        if asked:
            return _resize(client, pod, args)
        only = None if args.container is None else find_container(pod, args.container)["name"]
        views = client.views(pod, cgroups=args.cgroups)
        _show({name: view for name, view in views.items() if only in (None, name)}, args.output)
        return 0


def _resize(client: Client, pod: Json, args: argparse.Namespace) -> int:
    from kubeletkit import resize

    desired = resize.resized(pod, args.container, cpu=args.cpu, memory=args.memory)
    report: Json = {"pod": pod["metadata"]["name"], "namespace": pod["metadata"]["namespace"]}
    try:
        applied = client.apply(pod, desired, dry_run=args.dry_run)
    except resize.ApiError as error:
        if args.output == "table" or error.transient:
            raise
        document(report | {"outcome": "refused", "message": error.message}, args.output)
        return 1

    plan = client.plan(pod, applied) if args.dry_run else resize.plan(pod, applied)
    changes = list(_changes(resize.views(pod), resize.views(applied), plan.restarts))
    if args.output == "table" and changes:
        rows = (row | {"restart": "yes" if row["restart"] else "no"} for row in changes)
        table(list(changes[0]), (list(row.values()) for row in rows))
        sys.stdout.flush()

    if args.dry_run:
        verdict = _forecast(applied, plan.fit)
    else:
        retried = (resize.Outcome.DEFERRED, resize.Outcome.ERROR)
        through = retried if args.keep_waiting else ()

        def progress(latest: Verdict) -> None:
            if latest.outcome in (resize.Outcome.WAITING, *through):
                print(safe(latest), file=sys.stderr)

        verdict = client.wait(applied, timeout=args.timeout, through=through, on_change=progress)
        if verdict.outcome in (*retried, resize.Outcome.INFEASIBLE, resize.Outcome.TIMED_OUT):
            print("The pod's spec keeps the new values until you change them.", file=sys.stderr)

    if args.output == "table":
        print(safe(f"pod/{report['pod']} {'(dry run) ' * args.dry_run}{verdict}"))
    else:
        report |= {"generation": applied["metadata"].get("generation"), "dryRun": args.dry_run}
        report |= {"outcome": str(verdict.outcome), "message": verdict.message, "changes": changes}
        document(report, args.output)
    return 0 if verdict else 1


def _forecast(applied: Json, fit: Verdict | None) -> Verdict:
    from kubeletkit.resize import Outcome, Verdict, verdict

    now = verdict(applied, applied["metadata"].get("generation", 0))
    if now.outcome is Outcome.GONE or not applied["spec"].get("nodeName"):
        return now
    if fit is None:
        return Verdict(Outcome.DONE, "it is valid; without rights to read the node, fit is unknown")
    return fit


def _changes(
    before: dict[str, Views], after: dict[str, Views], restarts: tuple[str, ...]
) -> Iterator[Json]:
    for name in before:
        for resource in _RESOURCES:
            old, new = (_pair(side[name].desired, resource) for side in (before, after))
            if old != new:
                row = {"container": name, "resource": resource, "before": old, "after": new}
                yield row | {"restart": name in restarts}


def _show(views: dict[str, Views], output: str) -> None:
    rows = [
        {
            "container": name,
            "resource": resource,
            "desired": _pair(view.desired, resource),
            "allocated": _pair(view.allocated, resource),
            "actual": _pair(view.actual, resource),
            "cgroup": _cgroup(view.cgroup, resource),
        }
        for name, view in views.items()
        for resource in _RESOURCES
    ]
    if output == "table":
        table(list(rows[0]), ([cell or "?" for cell in row.values()] for row in rows))
    else:
        document(rows, output)


def _pair(resources: Resources | None, resource: str) -> str | None:
    if resources is None:
        return None
    limit = "?" if resources.limits is None else resources.limits.get(resource, "-")
    return f"{resources.requests.get(resource, '-')}/{limit}"


def _cgroup(reading: CgroupReading | None, resource: str) -> str | None:
    if reading is None:
        return None
    if resource == "memory":
        return f"max={'-' if reading.memory is None else Quantity.from_bytes(reading.memory)}"
    share = f"shares={reading.cpu_shares}" if reading.cpu_shares else f"weight={reading.cpu_weight}"
    return f"{share},quota={reading.cpu_quota or '-'}"


def _duration(text: str) -> float:
    spans = f"{text}s" if re.fullmatch(r"[0-9.]+", text) else text
    seconds = sum(float(n) * _SECONDS[unit] for n, unit in re.findall(_SPAN, spans))
    if seconds and re.fullmatch(f"(?:{_SPAN})+", spans):
        return seconds
    raise argparse.ArgumentTypeError(f"{text!r} is not a time above zero, such as 90s or 1m30s")
