"""`kubeletkit resources`: who holds which device, CPU or claim on this node."""

import argparse
import contextlib
import dataclasses
import functools
import json
import logging
import sys
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from kubeletkit.cli._output import document, table
from kubeletkit.core import KubeletPaths, Quantity
from kubeletkit.internal.convert import camel
from kubeletkit.internal.model.cpuset import format_cpus
from kubeletkit.internal.text import duration_flag, printable

if TYPE_CHECKING:
    from kubeletkit.podresources import Container, Event, Pod, Resources

_NONE = "-"
_WATCH_COLUMNS = {
    "TIME": 20,
    "EVENT": 8,
    "NAMESPACE": 12,
    "POD": 20,
    "CONTAINER": 12,
    "RESOURCE": 24,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, action, summary in (
        ("list", _list, "show what each container holds"),
        ("free", _free, "show what is left, by NUMA node"),
        ("watch", _watch, "print assignments and releases as they are seen"),
        ("export", _export, "serve the assignments as Prometheus metrics"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(action=action)
        flag = command.add_argument
        flag("--kubelet-root", metavar="DIR", help="default: $KUBELET_ROOT or /var/lib/kubelet")
        duration = functools.partial(flag, type=duration_flag, metavar="T")
        duration("--timeout", default=10.0, help="per call (default: 10s)")
        if name != "export":
            flag("-o", "--output", choices=["table", "json", "yaml"], default="table")
        if name in ("list", "watch"):
            flag("-n", "--namespace", help="only this namespace (default: all)")
        if name in ("watch", "export"):
            seconds = 1.0 if name == "watch" else 5.0
            duration("--interval", default=seconds, help="between polls (default: %(default)gs)")
        if name == "export":
            flag(
                "--listen",
                default="127.0.0.1:9402",
                metavar="[HOST:]PORT",
                help="default: %(default)s; write :PORT for every interface",
            )


def run(args: argparse.Namespace) -> int:
    args.action(args, KubeletPaths(args.kubelet_root))
    return 0


def _list(args: argparse.Namespace, paths: KubeletPaths) -> None:
    from kubeletkit.podresources import Client
    from kubeletkit.podresources.numa import numa_node_of_cpus

    with Client(paths, timeout=args.timeout) as kubelet:
        pods = [pod for pod in kubelet.list() if args.namespace in (None, pod.namespace)]
    if args.output != "table":
        document({"pods": _plain(pods)}, args.output)
        return
    cpu_nodes = numa_node_of_cpus(paths.root)
    if rows := [row for pod in pods for row in _pod_rows(pod, cpu_nodes)]:
        table(["namespace", "pod", "container", "resource", "numa", "assigned"], rows)
    else:
        print("No pod holds a device, an exclusive CPU or a claim.", file=sys.stderr)


def _free(args: argparse.Namespace, paths: KubeletPaths) -> None:
    from kubeletkit.podresources import Client
    from kubeletkit.podresources.numa import numa_node_of_cpus

    with Client(paths, timeout=args.timeout) as kubelet:
        allocatable = kubelet.allocatable()
        free = allocatable.without(kubelet.list())
    if args.output != "table":
        document(_plain(free), args.output)
        return
    cpu_nodes = numa_node_of_cpus(paths.root)
    left = _shares(free, cpu_nodes)
    rows = []
    for (numa, resource), whole in sorted(_shares(allocatable, cpu_nodes).items()):
        part = left.get((numa, resource), _Share(0, None))
        rows.append((_nodes(numa), resource, part.amount, whole.amount, part.ids or _NONE))
    if rows:
        table(["numa", "resource", "free", "allocatable", "free-ids"], rows)
    else:
        print("The node has no devices or exclusive CPUs to hand out.", file=sys.stderr)


def _watch(args: argparse.Namespace, paths: KubeletPaths) -> None:
    from kubeletkit.internal.tasks.program import log_to_stderr
    from kubeletkit.podresources import Client

    log_to_stderr("kubeletkit")
    with Client(paths, timeout=args.timeout) as kubelet:
        events = (e for e in kubelet.watch(args.interval) if args.namespace in (None, e.namespace))
        for count, event in enumerate(events):
            if count == 0 and args.output == "table":
                _print_columns([*_WATCH_COLUMNS, "IDS"])
            _print_event(event, args.output)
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


class _Share(NamedTuple):
    """How much of one resource lies on one set of NUMA nodes."""

    amount: int | Quantity
    ids: str | None


def _shares(
    held: "Container | Resources", cpu_nodes: Mapping[int, int]
) -> dict[tuple[tuple[int, ...], str], _Share]:
    cpus: dict[tuple[int, ...], list[int]] = {}
    for cpu in held.cpus:
        cpus.setdefault((cpu_nodes[cpu],) if cpu in cpu_nodes else (), []).append(cpu)
    devices: dict[tuple[tuple[int, ...], str], list[str]] = {}
    for device in held.devices:
        devices.setdefault((device.numa_nodes, device.resource), []).append(device.id)
    sizes: Counter[tuple[tuple[int, ...], str]] = Counter()
    for block in held.memory:
        sizes[block.numa_nodes, block.type] += block.size
    return (
        {(numa, "cpu"): _Share(len(ids), format_cpus(ids)) for numa, ids in cpus.items()}
        | {key: _Share(len(ids), ",".join(ids)) for key, ids in devices.items()}
        | {key: _Share(Quantity.from_bytes(size), None) for key, size in sizes.items()}
    )


def _pod_rows(pod: "Pod", cpu_nodes: Mapping[int, int]) -> Iterator[tuple[object, ...]]:
    from kubeletkit.podresources import Container

    for container in (Container("(pod)", cpus=pod.cpus, memory=pod.memory), *pod.containers):
        holder = pod.namespace, pod.name, container.name
        for (numa, resource), share in sorted(_shares(container, cpu_nodes).items()):
            yield *holder, resource, _nodes(numa), share.ids or share.amount
        for claim in container.claims:
            ids = ",".join(dict.fromkeys(device.id for device in claim.devices))
            yield *holder, f"claim:{claim.name}", _NONE, ids or _NONE


def _nodes(numa: Iterable[int]) -> str:
    return ",".join(map(str, numa)) or _NONE


def _print_event(event: "Event", output: str) -> None:
    seen = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    record = {"time": seen, "type": event.type} | _plain(event)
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


def _plain(value: object) -> Any:
    """A value as JSON data, with keys in Kubernetes' camel case."""
    if dataclasses.is_dataclass(value):
        return {camel(f.name): _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, frozenset):
        return sorted(value)
    return [_plain(item) for item in value] if isinstance(value, tuple | list) else value
