"""`kubeletkit resources` on a node: it reads the kubelet's socket."""

import argparse
import asyncio
import contextlib
import json
import logging
import sys
from collections.abc import AsyncIterator, Mapping
from datetime import UTC, datetime

from kubeletkit.cli import _resources_rows as rows
from kubeletkit.cli._output import document, table
from kubeletkit.core import KubeletPaths
from kubeletkit.internal.model.cpuset import format_cpus
from kubeletkit.internal.text import printable
from kubeletkit.podresources import AsyncClient, Client, Event, Unavailable
from kubeletkit.podresources.numa import cpu_topology, numa_node_of_cpus
from kubeletkit.podresources.report import Report, plain, take_report

_DRA_IS_ELSEWHERE = (
    "The kubelet does not know which DRA devices are free: add --node NAME for them."
)
_WATCH_COLUMNS = {
    "TIME": 20,
    "EVENT": 8,
    "NAMESPACE": 12,
    "POD": 20,
    "CONTAINER": 12,
    "RESOURCE": 24,
}


def run(args: argparse.Namespace) -> None:
    actions = {"list": _list, "free": _free, "map": _map, "watch": _watch, "export": _export}
    paths = KubeletPaths(args.kubelet_root)
    try:
        actions[args.action](args, paths)
    except Unavailable as error:
        if args.action in ("watch", "export") or paths.root.exists():
            raise
        raise Unavailable(
            f"{error}; for a cluster, give --context, --kubeconfig or --node"
        ) from error


def _list(args: argparse.Namespace, paths: KubeletPaths) -> None:
    with Client(paths, timeout=args.timeout) as kubelet:
        pods = [pod for pod in kubelet.list() if args.namespace in (None, pod.namespace)]
    cpu_nodes = numa_node_of_cpus(paths.root)
    if args.output != "table":
        document({"pods": [rows.held_json(pod, cpu_nodes) for pod in pods]}, args.output)
    elif held := [row for pod in pods for row in rows.pod_rows(pod, cpu_nodes)]:
        table(rows.LIST_COLUMNS, held)
    else:
        print(rows.NOTHING_HELD, file=sys.stderr)


def _free(args: argparse.Namespace, paths: KubeletPaths) -> None:
    with Client(paths, timeout=args.timeout) as kubelet:
        allocatable, pods = kubelet.allocatable(), kubelet.list()
    free, cpu_nodes = allocatable.without(pods), numa_node_of_cpus(paths.root)
    left = list(rows.free_rows(allocatable, free, cpu_nodes))
    if args.output != "table":
        document(rows.held_json(free, cpu_nodes), args.output)
    elif left:
        table(rows.FREE_COLUMNS, left)
    else:
        print("No device plugin, CPU manager or memory manager offers anything.", file=sys.stderr)
    if not left or any(container.claims for pod in pods for container in pod.containers):
        print(_DRA_IS_ELSEWHERE, file=sys.stderr)


def _map(args: argparse.Namespace, paths: KubeletPaths) -> None:
    from kubeletkit.cli._resources_map import draw, prepared_devices

    async def ask() -> Report:
        async with AsyncClient(paths, timeout=args.timeout) as kubelet:
            return await take_report(kubelet, cpu_topology(paths.root))

    report = asyncio.run(ask())
    claimed = prepared_devices(report)
    draw("This node", report, claimed)
    if claimed or not (report.allocatable and report.allocatable.devices):
        print(_DRA_IS_ELSEWHERE, file=sys.stderr)


def _watch(args: argparse.Namespace, paths: KubeletPaths) -> None:
    from kubeletkit.internal.tasks.program import log_to_stderr

    log_to_stderr("kubeletkit")
    cpu_nodes = numa_node_of_cpus(paths.root)
    with Client(paths, timeout=args.timeout) as kubelet:
        events = (e for e in kubelet.watch(args.interval) if args.namespace in (None, e.namespace))
        for count, event in enumerate(events):
            if count == 0 and args.output == "table":
                _print_columns([*_WATCH_COLUMNS, "IDS"])
            _print_event(event, args.output, cpu_nodes)
            sys.stdout.flush()


def _export(args: argparse.Namespace, paths: KubeletPaths) -> None:
    from kubeletkit.internal.tasks import service
    from kubeletkit.podresources.exporter import export

    @contextlib.asynccontextmanager
    async def announced() -> AsyncIterator[None]:
        async with export(paths, args.listen, interval=args.interval, timeout=args.timeout) as at:
            logging.getLogger("kubeletkit").info("serving http://%s/metrics", at)
            yield

    service.run(announced())


def _print_event(event: Event, output: str, cpu_nodes: Mapping[int, int]) -> None:
    seen = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    record = {"time": seen, "type": event.type} | plain(event)
    if event.kind == "cpu":
        record["cpuNumaNodes"] = rows.cpus_json(map(int, event.ids), cpu_nodes)
    if output == "json":
        print(json.dumps(record))
    elif output == "yaml":
        print("---")
        document(record, output)
    else:
        resource = f"claim:{event.resource}" if event.kind == "claim" else event.resource
        ids = format_cpus(map(int, event.ids)) if event.kind == "cpu" else ",".join(event.ids)
        holder = event.namespace, event.pod, event.container or "(pod)"
        _print_columns([seen, event.type, *holder, resource, ids])


def _print_columns(cells: list[str]) -> None:
    """A stream cannot know its widest cell, so the columns are fixed."""
    columns = zip(cells, [*_WATCH_COLUMNS.values(), 0], strict=True)
    print("   ".join(printable(cell).ljust(width) for cell, width in columns))
