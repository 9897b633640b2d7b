"""`kubeletkit resize POD`: one pod, with each step of its progress."""

import argparse
import sys

from kubeletkit import resize
from kubeletkit.cli._output import document
from kubeletkit.cli._resize_request import Request
from kubeletkit.cli._resize_rows import changes, print_rows
from kubeletkit.internal.model import Json
from kubeletkit.internal.text import printable
from kubeletkit.resize import ApiError, Client, Outcome, Verdict, refusals
from kubeletkit.resize.dry_run import forecast

KEPT = "The pod's spec keeps the new values until you change them."
RETRIED = (Outcome.DEFERRED, Outcome.ERROR)


def resize_pod(
    client: Client, pod: Json, request: Request, args: argparse.Namespace, report: Json
) -> int:
    applied = _apply(client, pod, request, dry_run=args.dry_run)
    report |= {"generation": applied["metadata"].get("generation"), "dryRun": args.dry_run}

    plan = client.plan(pod, applied) if args.dry_run else resize.plan(pod, applied)
    report["changes"] = list(changes(pod, applied, plan.restarts))
    if args.output == "table":
        print_rows(report["changes"])
        sys.stdout.flush()

    if args.dry_run:
        verdict = forecast(applied, plan.fit)
    else:
        through = RETRIED if args.keep_waiting else ()

        def progress(latest: Verdict) -> None:
            if latest.outcome in (Outcome.WAITING, *through):
                print(printable(latest), file=sys.stderr)

        verdict = client.wait(applied, timeout=args.timeout, through=through, on_change=progress)
        if verdict.outcome in (*RETRIED, Outcome.INFEASIBLE, Outcome.TIMED_OUT):
            print(KEPT, file=sys.stderr)

    if verdict.outcome is Outcome.INFEASIBLE:
        request.suggest_millicores()
    if args.output == "table":
        print(printable(f"pod/{report['pod']} {'(dry run) ' * args.dry_run}{verdict}"))
    else:
        report |= {"outcome": str(verdict.outcome), "message": verdict.message}
        document(report, args.output)
    return 0 if verdict else 1


def _apply(client: Client, pod: Json, request: Request, *, dry_run: bool) -> Json:
    try:
        return client.apply(pod, request.desired(pod), dry_run=dry_run)
    except ApiError as error:
        if refusals.TOO_MANY_CPUS in error.message:
            request.suggest_millicores()
        if (cause := refusals.cause(pod, error.message)) is None:
            raise
        raise ApiError(error.status, f"{error.message} ({cause})", error.body) from error
