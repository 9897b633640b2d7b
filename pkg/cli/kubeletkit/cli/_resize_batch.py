"""`kubeletkit resize` of many pods, or with a revert: a progress bar, and then one summary."""

import argparse
import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from kubeletkit.cli._resize_pod import KEPT, RETRIED
from kubeletkit.cli._resize_request import Request
from kubeletkit.cli._resize_rows import changes, print_rows
from kubeletkit.core import UsageError
from kubeletkit.internal.model import Json, controller_of, name, namespace, uid
from kubeletkit.internal.text import printable
from kubeletkit.resize import Client, Outcome, Result, Verdict, plan, refusals

_DONE = Verdict(Outcome.DONE)
_NOT_BEGUN = Verdict(Outcome.INTERRUPTED, "its turn had not come")
_UNRESTORED = (Outcome.REFUSED, Outcome.FAILED, Outcome.SUPERSEDED, Outcome.GONE)
_UNFINISHED = (*RETRIED, Outcome.INFEASIBLE, Outcome.TIMED_OUT, Outcome.INTERRUPTED)
_TEMPLATE = "The workload's template is unchanged, so new pods will have the template's amounts."


class Batch:
    """Gathers results as they come, so that it has a summary after an interruption too."""

    def __init__(self, pods: Sequence[Json], request: Request, args: argparse.Namespace) -> None:
        _check_fits_any(request, pods)
        self._pods = pods
        self._request = request
        self._args = args
        self._results = {uid(pod): Result(pod, _NOT_BEGUN) for pod in pods}

    def run(self, client: Client) -> None:
        args = self._args
        with _progress(len(self._pods)) as advance:

            def note(result: Result) -> None:
                self._results[uid(result.pod)] = result
                advance(result)

            try:
                client.resize_all(
                    self._pods,
                    self._request.desired,
                    parallel=args.parallel,
                    timeout=args.timeout,
                    through=RETRIED if args.keep_waiting else (),
                    revert_on_failure=args.revert_on_failure,
                    dry_run=args.dry_run,
                    on_result=note,
                )
            except (KeyboardInterrupt, SystemExit):
                if args.revert_on_failure and not args.dry_run:
                    print("Reverting the pods under way; Ctrl-C gives that up.", file=sys.stderr)
                raise

    @property
    def succeeded(self) -> bool:
        results = self._results.values()
        return all(results) and any(result.verdict for result in results)

    def summarize(self, report: Json) -> None:
        """Fills in `report`, and prints all but a document."""
        results, dry_run = list(self._results.values()), self._args.dry_run
        entries = [_entry(result, dry_run) for result in results]
        if "pod" in report:
            report |= entries[0]
            rows, lines = entries[0].get("changes", []), [_line(results[0], dry_run)]
        else:
            counts = Counter(entry["outcome"] for entry in entries)
            reverts = Counter(_reverted(r.revert) for r in results if r.revert is not None)
            tally = "; ".join(
                ", ".join(f"{count} {word}" for word, count in each.items())
                for each in (counts, reverts)
                if each
            )
            report |= {
                "dryRun": dry_run,
                "outcome": "done" if self.succeeded else "incomplete",
                "message": f"{len(results)} pod{'s' * (len(results) > 1)}: {tally}",
                "counts": dict(counts),
                "templateChanged": False,
                "pods": entries,
            }
            rows = _merged(entries)
            lines = [_line(r, dry_run) for r in results if r.verdict not in (_DONE, _NOT_BEGUN)]
            title = report["target"] or report["selector"]
            lines.append(f"{title} {'(dry run) ' * dry_run}{report['message']}")
        if self._args.output == "table":
            print_rows(rows)
            print(*map(printable, lines), sep="\n", flush=True)
        self._advise(results)

    def _advise(self, results: Sequence[Result]) -> None:
        verdicts = [result.verdict for result in results]
        if any(
            v.outcome is Outcome.INFEASIBLE or refusals.TOO_MANY_CPUS in v.message for v in verdicts
        ):
            self._request.suggest_millicores()
        unfinished = (r for r in results if r.applied and r.verdict.outcome in _UNFINISHED)
        if not self._args.dry_run and any(result.revert is None for result in unfinished):
            kept = "Pods that did not complete keep the new values in their specs."
            print(kept if len(results) > 1 else KEPT, file=sys.stderr)
        if any(map(controller_of, self._pods)):
            print(_TEMPLATE, file=sys.stderr)


def _check_fits_any(request: Request, pods: Sequence[Json]) -> None:
    """A container that no pod has is a wrong call, and not as many failures."""
    for pod in pods[1:]:
        with contextlib.suppress(UsageError):
            request.desired(pod)
            return
    request.desired(pods[0])


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[Result], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = "resizing", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    failures = []
    with Progress(
        *columns, "{task.description}", console=Console(stderr=True), transient=True
    ) as bar:
        task = bar.add_task("", total=total)

        def advance(result: Result) -> None:
            if not result:
                failures.append(result)
                bar.update(task, description=f"{len(failures)} not done")
            bar.advance(task)

        yield advance


def _entry(result: Result, dry_run: bool) -> Json:
    """The document of a single pod's resize."""
    entry: Json = {"pod": name(result.pod), "namespace": namespace(result.pod)}
    if applied := result.applied:
        rows = list(changes(result.pod, applied, plan(result.pod, applied).restarts))
        generation = applied["metadata"].get("generation")
        entry |= {"generation": generation, "dryRun": dry_run, "changes": rows}
    entry |= _fields(result.verdict)
    if result.revert is not None:
        entry["revert"] = _fields(result.revert) | {"restored": _restored(result.revert)}
    return entry


def _fields(verdict: Verdict) -> Json:
    return {"outcome": str(verdict.outcome), "message": verdict.message}


def _restored(revert: Verdict) -> bool:
    return revert.outcome not in _UNRESTORED


def _reverted(revert: Verdict) -> str:
    return "reverted" if _restored(revert) else "not reverted"


def _line(result: Result, dry_run: bool) -> str:
    line = f"pod/{name(result.pod)} {'(dry run) ' * dry_run}{result.verdict}"
    if (revert := result.revert) is None:
        return line
    if revert:
        return f"{line}; reverted"
    return f"{line}; {'reverted in the spec' if _restored(revert) else 'not reverted'} ({revert})"


def _merged(entries: Sequence[Json]) -> list[Json]:
    """One row for each change, with the number of pods that were asked for it."""
    counts = Counter(
        tuple(item for item in row.items() if item[0] != "amounts")
        for entry in entries
        for row in entry.get("changes", ())
    )
    return [{"pods": str(count), **dict(row)} for row, count in counts.items()]
