"""`kubeletkit resize`: change the CPU or memory of a container or pod, and follow the outcome."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from kubeletkit.cli._output import document, table
from kubeletkit.core import KubeletKitError, Quantity, UsageError
from kubeletkit.internal.model import Json
from kubeletkit.internal.text import positive_duration_flag, printable

if TYPE_CHECKING:
    from kubeletkit.resize import CgroupReading, Client, Resources, Verdict, Views

_RESOURCES = ("cpu", "memory")
_AMOUNTS = ("cpu", "memory", "pod_cpu", "pod_memory")
_POD = "(pod)"  # No container can have this name.
_DOCUMENTS = ("json", "yaml")
_KEPT = "The pod's spec keeps the new values until you change them."
_HUNDREDS = r"([1-9][0-9]{2,})(?:/|$)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "With no amounts, it shows the pod's desired, allocated and actual sizes. "
        "The exit status is 0 if the resize is done, 1 if it is not, and 2 for a wrong call."
    )
    add = parser.add_argument
    add("pod", metavar="POD")
    add("-n", "--namespace")
    add("-c", "--container", help="needed if the pod has several and no default")
    add("--cpu", metavar="REQ[/LIMIT]", help="500m also moves a limit that equals the request")
    add("--memory", metavar="REQ[/LIMIT]", help="likewise; /1Gi sets only the limit")
    add("--pod-cpu", metavar="REQ[/LIMIT]", help="like --cpu, for the pod as a whole (from 1.36)")
    add("--pod-memory", metavar="REQ[/LIMIT]", help="like --memory, for the pod as a whole")
    add("--dry-run", action="store_true", help="change nothing; say whether it would be done")
    add(
        "--timeout",
        type=positive_duration_flag,
        default=300.0,
        metavar="T",
        help="such as 90s (default: 5m)",
    )
    add("--keep-waiting", action="store_true", help="wait on while the node defers it or retries")
    add("--cgroups", action="store_true", help="when showing, read cgroups by running grep inside")
    add("-o", "--output", choices=["table", *_DOCUMENTS], default="table")
    add("--kubeconfig", metavar="FILE")
    add("--context")
    parser.set_defaults(on_wrong_call=_report_wrong_call)


def run(args: argparse.Namespace) -> int:
    from kubeletkit.internal.tasks.program import exit_on_stop_signal

    # It is filled in step by step, so that a failure's document says how far the resize got.
    report: Json = {"pod": re.sub(r"^(pods?|po)/", "", args.pod), "namespace": args.namespace}
    try:
        with exit_on_stop_signal():
            return _run(args, report)
    except BrokenPipeError:
        raise
    except BaseException as error:
        accepted = "generation" in report
        if accepted and not args.dry_run:
            print(_KEPT, file=sys.stderr)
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
    from kubeletkit.resize import Client
    from kubeletkit.resize.changes import find_container, parse_amounts

    asked = {key: text for key in _AMOUNTS if (text := getattr(args, key)) is not None}
    for key, text in asked.items():  # A typing mistake should not have to wait for a cluster.
        parse_amounts(key.removeprefix("pod_"), text)
    if asked and args.container is not None and asked.keys().isdisjoint(_RESOURCES):
        raise UsageError("-c goes with --cpu and --memory; --pod-cpu and --pod-memory need none")
    if not asked and (args.dry_run or args.keep_waiting):
        raise UsageError("there is nothing to change: give --cpu or --memory, or a --pod- form")
    if "/" in report["pod"]:
        raise UsageError(f"{args.pod!r} is not a pod's name: only pods are resized in place")

    with Client(kubeconfig=args.kubeconfig, context=args.context) as client:
        pod = client.get(report["pod"], args.namespace)
        report["namespace"] = pod["metadata"].get("namespace")
        if asked:
            return _resize(client, pod, asked, args, report)
        only = None if args.container is None else find_container(pod, args.container)["name"]
        views = client.views(pod, cgroups=args.cgroups, pod_level=True)
        _show({name: view for name, view in views.items() if only in (None, name)}, args.output)
        return 0


def _resize(client: Client, pod: Json, asked: Json, args: argparse.Namespace, report: Json) -> int:
    from kubeletkit import resize

    desired = resize.resized(pod, args.container, **asked)
    applied = _apply(client, pod, desired, args)
    report |= {"generation": applied["metadata"].get("generation"), "dryRun": args.dry_run}

    plan = client.plan(pod, applied) if args.dry_run else resize.plan(pod, applied)
    before, after = (resize.views(each, pod_level=True) for each in (pod, applied))
    changes = list(_changes(before, after, plan.restarts))
    report["changes"] = changes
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
                print(printable(latest), file=sys.stderr)

        verdict = client.wait(applied, timeout=args.timeout, through=through, on_change=progress)
        if verdict.outcome in (*retried, resize.Outcome.INFEASIBLE, resize.Outcome.TIMED_OUT):
            print(_KEPT, file=sys.stderr)

    if verdict.outcome is resize.Outcome.INFEASIBLE:
        _suggest_millicores(args)
    if args.output == "table":
        print(printable(f"pod/{report['pod']} {'(dry run) ' * args.dry_run}{verdict}"))
    else:
        report |= {"outcome": str(verdict.outcome), "message": verdict.message}
        document(report, args.output)
    return 0 if verdict else 1


def _apply(client: Client, pod: Json, desired: Json, args: argparse.Namespace) -> Json:
    from kubeletkit.resize import ApiError, refusals

    try:
        return client.apply(pod, desired, dry_run=args.dry_run)
    except ApiError as error:
        if "enough allocatable resources: cpu" in error.message:
            _suggest_millicores(args)
        if (cause := refusals.cause(pod, error.message)) is None:
            raise
        raise ApiError(error.status, f"{error.message} ({cause})", error.body) from error


def _suggest_millicores(args: argparse.Namespace) -> None:
    """Some nodes do have hundreds of CPUs, so this slip cannot be refused beforehand."""
    for flag, text in (("--cpu", args.cpu), ("--pod-cpu", args.pod_cpu)):
        if n := re.match(_HUNDREDS, text or ""):
            print(f"{flag} {n[1]} is {n[1]} whole CPUs: did you mean {n[1]}m?", file=sys.stderr)


def _forecast(applied: Json, fit: Verdict | None) -> Verdict:
    from kubeletkit.resize import Outcome, Verdict, verdict
    from kubeletkit.resize.status import not_running

    now = verdict(applied, applied["metadata"].get("generation", 0))
    if now.outcome is Outcome.GONE or not applied["spec"].get("nodeName"):
        return now
    if fit is None:
        return Verdict(Outcome.DONE, "it is valid; without rights to read the node, fit is unknown")
    if fit and (stopped := not_running(applied)):
        return Verdict(Outcome.DONE, stopped)
    return fit


def _changes(
    before: dict[str, Views], after: dict[str, Views], restarts: tuple[str, ...]
) -> Iterator[Json]:
    from kubeletkit.resize import POD

    def amounts(name: str, resource: str) -> list[str | None]:
        return [_pair(s[name].desired, resource) if name in s else "-/-" for s in (before, after)]

    def changed(name: str) -> list[str]:
        return [resource for resource in _RESOURCES if len({*amounts(name, resource)}) > 1]

    for name in after:
        # A container with no change of its own restarts for a limit that it inherits.
        for resource in changed(name) or (changed(POD) if name in restarts else ()):
            old, new = amounts(name, resource)
            row = {"container": name or _POD, "resource": resource, "before": old, "after": new}
            yield row | {"restart": name in restarts}


def _show(views: dict[str, Views], output: str) -> None:
    rows = [
        {
            "container": name or _POD,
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
