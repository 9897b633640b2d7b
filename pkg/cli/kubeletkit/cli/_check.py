"""`kubeletkit check`: test a device plugin or DRA driver, in any language."""

import argparse
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kubeletkit.cli._output import table
from kubeletkit.core import UsageError
from kubeletkit.internal.text import positive_duration_flag, printable

if TYPE_CHECKING:
    from kubeletkit.check.host import Settings
    from kubeletkit.check.runner import Check, Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", metavar="KIND", required=True)
    _add_kind(kinds.add_parser("device-plugin", help="play the kubelet to a device plugin"), 20)
    driver = kinds.add_parser("dra-driver", help="play the kubelet to a DRA driver")
    # Kubernetes' own driver library takes up to 60 s to replace a deleted slice.
    _add_kind(driver, 90)
    for flag, text in (
        ("--claim", "use these claims or templates, not one for any device"),
        ("--apply", "create these objects first, such as CRDs and DeviceClasses"),
    ):
        driver.add_argument(flag, metavar="FILE", type=Path, action="append", default=[], help=text)
    driver.add_argument(
        "--driver", metavar="NAME", help="of several, the one to check (default: the first)"
    )
    driver.add_argument(
        "--feature-gates", metavar="A=true,B=false", default="", help="for the control plane"
    )
    driver.add_argument(
        "--kubernetes", metavar="VERSION", help="such as 1.37 or 1.37.3 (default: 1.34.3)"
    )
    driver.add_argument(
        "--kubernetes-bin", type=Path, metavar="DIR", help="run the programs in this folder"
    )


def _add_kind(parser: argparse.ArgumentParser, timeout: float) -> None:
    add = parser.add_argument
    add("command", metavar="-- COMMAND", nargs="*", help="the program to test, and its arguments")
    add("--only", metavar="IDS", type=_ids, action="extend", default=[], help="run just these")
    add("--skip", metavar="IDS", type=_ids, action="extend", default=[], help="leave these out")
    add(
        "--timeout",
        metavar="T",
        type=positive_duration_flag,
        default=timeout,
        help=f"for each check (default: {timeout}s)",
    )
    add("--junit", metavar="FILE", type=Path, help="also write the results as JUnit XML")
    add("--machine", help="hardware for the program to find in /sys, as for `cluster up`")
    add("--list", action="store_true", help="list the checks, and exit")
    add(
        "--no-namespaces",
        action="store_true",
        help="do not isolate the program, which must then honour KUBELET_ROOT and CDI_ROOT",
    )


def _checks(args: argparse.Namespace) -> "Sequence[Check[Any]]":
    if args.kind == "dra-driver":
        from kubeletkit.check import dra

        return dra.CHECKS
    from kubeletkit.check import deviceplugin

    return deviceplugin.CHECKS


def _fixture(args: argparse.Namespace, settings: "Settings") -> AbstractAsyncContextManager[Any]:
    if args.kind == "dra-driver":
        from kubeletkit.check import dra
        from kubeletkit.internal.releases import parse_gates

        inputs = dra.Inputs.load(
            args.claim, args.apply, parse_gates(args.feature_gates), args.driver
        )
        return dra.open_fixture(
            settings, inputs, kubernetes=args.kubernetes, kubernetes_bin=args.kubernetes_bin
        )
    from kubeletkit.check import deviceplugin

    return deviceplugin.open_fixture(settings)


def run(args: argparse.Namespace) -> int:
    import logging

    from kubeletkit.check.host import Settings
    from kubeletkit.check.junit import junit
    from kubeletkit.check.runner import Outcome, select
    from kubeletkit.internal.tasks.program import run_until_terminated
    from kubeletkit.machine import file

    checks = select(_checks(args), args.only, args.skip)
    if args.list:
        rows = ((c.id, "requirement" if c.required else "advice", c.title) for c in checks)
        table(("check", "kind", "the program"), rows)
        return 0
    if not args.command:
        raise UsageError(f"name the program to test: kubeletkit check {args.kind} -- COMMAND...")
    machine = None if args.machine is None else file.load(args.machine)
    settings = Settings(args.command, args.timeout, not args.no_namespaces, machine=machine)
    _write(args.junit, b"")  # Find out now, and leave no earlier run's results.
    # gRPC logs a traceback for each message that it cannot parse. The checks report those.
    logging.getLogger("grpc").setLevel(logging.CRITICAL)
    results = run_until_terminated(_follow(checks, _fixture(args, settings), args.timeout))
    _summarize(results)
    _write(args.junit, junit(args.kind, results))
    return int(any(result.outcome is Outcome.FAIL for result in results))


async def _follow(
    checks: "Sequence[Check[Any]]", opening: AbstractAsyncContextManager[Any], timeout: float
) -> "list[Result]":
    from kubeletkit.check.runner import Outcome, run_checks

    width = max(len(check.id) for check in checks)
    results = []
    async with opening as fixture:
        async for result in run_checks(checks, fixture, timeout):
            brief = result.seen and result.outcome in (Outcome.PASS, Outcome.SKIP)
            note = f" ({printable(result.seen)})" if brief else ""
            print(f"{result.outcome}  {result.id:<{width}}  {result.title}{note}", flush=True)
            results.append(result)
    return results


def _summarize(results: "Sequence[Result]") -> None:
    from kubeletkit.check.runner import Outcome

    for result in results:
        if result.outcome in (Outcome.FAIL, Outcome.WARN):
            print(f"\n{result.outcome}  {result.id}: {result.title}")
            for line in result.explanation():
                print(f"  {printable(line)}")
    count = Counter(result.outcome for result in results)
    print(
        f"\n{count[Outcome.PASS]} passed, {count[Outcome.FAIL]} failed, "
        f"{count[Outcome.WARN]} warned, {count[Outcome.SKIP]} skipped "
        f"in {sum(result.seconds for result in results):.1f} s"
    )


def _write(path: Path | None, data: bytes) -> None:
    if path:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from error


def _ids(text: str) -> list[str]:
    return text.replace(",", " ").split()
