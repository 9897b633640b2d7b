"""`kubeletkit resources` from afar: it reads the API server, and the nodes through it."""

import argparse
import asyncio
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from kubeletkit.cli import _resources_rows as rows
from kubeletkit.cli._output import document, table
from kubeletkit.cli._resources_rows import NONE, Row
from kubeletkit.core import Quantity, UsageError
from kubeletkit.internal.kube import connect
from kubeletkit.internal.model import Json, name, namespace
from kubeletkit.internal.model.devices import Device, Hold
from kubeletkit.internal.text import printable
from kubeletkit.podresources import Container, Pod
from kubeletkit.podresources.overview import Gap, Overview, Use, read_overview

_NODES_NAMED = 5
_WHY_NOT_FREE = {
    "overlapped": "overlapping a held partition",
    "tainted": "tainted",
    "incomplete": "in an incomplete pool",
}


def run(args: argparse.Namespace) -> None:
    if not 0 < args.timeout <= 86400:
        raise UsageError(f"the timeout must be above 0 and at most a day, not {args.timeout}")

    async def read() -> Overview:
        async with connect(args.kubeconfig, args.context) as client:
            return await read_overview(client, args.node or (), args.namespace, args.timeout)

    overview = asyncio.run(read())
    {"list": _list, "free": _free, "map": _map}[args.action](args, overview)
    for gap in overview.gaps:
        _note(f"Could not see {gap.what}{_where(gap)}: {gap.why}.")


def _list(args: argparse.Namespace, overview: Overview) -> None:
    uses = list(overview.uses())
    pods = [
        (node, pod, cpu_nodes)
        for node, report in overview.reports.items()
        for cpu_nodes in [report.cpu_nodes]
        for pod in report.pods
        if args.namespace in (None, pod.namespace)
    ]
    if args.output != "table":
        listed = [{"node": node} | rows.held_json(pod, cpu_nodes) for node, pod, cpu_nodes in pods]
        found = {"pods": listed, "claims": _claims_json(overview, uses)}
        document(found | _gaps_json(overview), args.output)
        return
    in_api = {use.hold.claim_name for use in uses}
    held = [
        (node, *row)
        for node, pod, cpu_nodes in pods
        for row in rows.pod_rows(_without_claims(pod, in_api), cpu_nodes)
    ]
    if held := sorted([*held, *_claim_rows(overview, uses)], key=lambda row: row[:3]):
        table(["node", *rows.LIST_COLUMNS], held)
    else:
        _note("Nothing that could be seen is held." if overview.gaps else rows.NOTHING_HELD)


def _free(args: argparse.Namespace, overview: Overview) -> None:
    nodes = {
        node: (report.allocatable, free, report.cpu_nodes)
        for node, report in overview.reports.items()
        if report.allocatable and (free := report.free)
    }
    devices = [device for devices in overview.devices.values() for device in devices]
    if args.output != "table":
        found = {
            "nodes": [{"name": node} | rows.held_json(*each[1:]) for node, each in nodes.items()],
            "draDevices": [_device_json(overview, device) for device in devices],
        }
        document(found | _gaps_json(overview), args.output)
        return
    left = [(node, *row) for node, each in nodes.items() for row in rows.free_rows(*each)]
    if left := sorted([*left, *_device_rows(overview, devices)], key=lambda row: row[:2]):
        table(["node", *rows.FREE_COLUMNS], left)
    else:
        but = " that could be seen" if overview.gaps else ""
        _note(f"There are no devices, exclusive CPUs or pinned memory{but} to hand out.")
    states = [overview.state(device) for device in devices]
    if idle := [f"{states.count(s)} {why}" for s, why in _WHY_NOT_FREE.items() if s in states]:
        _note(f"Besides the held ones, some DRA devices are not free: {', '.join(idle)}.")


def _map(_args: argparse.Namespace, overview: Overview) -> None:
    from kubeletkit.cli._resources_map import Slot, draw, prepared_devices

    def slot(device: Device) -> Slot:
        holders = (
            f"{namespace(hold.claim)}/{consumer}"
            for hold in overview.index.holders(device)
            for consumer in hold.consumers or [f"claim:{name(hold.claim)}"]
        )
        place = device.numa_nodes if device.node else None
        state = overview.state(device)
        return Slot(place, device.id.driver, _short_name(device), state, (*dict.fromkeys(holders),))

    for count, (node, node_object) in enumerate(overview.nodes.items()):
        report = overview.reports.get(node)
        remote = (device for device in overview.devices.get("", ()) if device.reaches(node_object))
        slots = [*map(slot, [*overview.devices.get(node, ()), *remote])]
        if report and not (slots and overview.knows_claims):
            slots = prepared_devices(report) or slots
        print(end="\n" * bool(count))
        draw(f"Node {node}", report, slots)
    if not overview.nodes:
        _note("There is no node to draw.")


def _without_claims(pod: Pod, known: set[str]) -> Pod:
    """The API says more of a claim. The kubelet's word stays for one that the API does not show."""

    def without(container: Container) -> Container:
        claims = (c for c in container.claims if f"{pod.namespace}/{c.name}" not in known)
        return replace(container, claims=tuple(claims))

    return replace(pod, containers=tuple(map(without, pod.containers)))


def _claim_rows(overview: Overview, uses: Iterable[Use]) -> Iterator[Row]:
    ids: dict[tuple[str, ...], list[str]] = {}
    for node, pod, container, hold in uses:
        numa = rows.numa_cell(_numa_nodes(overview, hold))
        key = node, namespace(hold.claim), pod, container, f"claim:{name(hold.claim)}", numa
        part = "(admin)" if hold.admin else _amounts(hold.consumed)
        ids.setdefault(key, []).append(f"{hold.device}{part}")
    for each in sorted(ids):
        yield *(cell or NONE for cell in each), ",".join(ids[each])


def _device_rows(overview: Overview, devices: Iterable[Device]) -> Iterator[Row]:
    groups: dict[tuple[str, tuple[int, ...], str], list[Device]] = {}
    for device in devices:
        key = device.node or NONE, device.numa_nodes, device.id.driver
        groups.setdefault(key, []).append(device)
    for (node, numa, driver), group in sorted(groups.items()):
        free = [
            _short_name(device) + _amounts(overview.index.capacity_left(device)) * device.shareable
            for device in group
            if overview.state(device) in ("free", "shared")
        ]
        count = len(free) if overview.knows_claims else "?"
        yield node, rows.numa_cell(numa), driver, count, len(group), ",".join(free) or NONE


def _claims_json(overview: Overview, uses: Iterable[Use]) -> list[Json]:
    claims: dict[str, Json] = {}
    for hold, node in {use.hold: use.node for use in uses}.items():
        claim = claims.setdefault(
            hold.claim_name,
            {
                "namespace": namespace(hold.claim),
                "name": name(hold.claim),
                "reservedFor": hold.claim["status"].get("reservedFor", [])[:],
                "devices": [],
            },
        )
        device = overview.index.devices.get(hold.device)
        claim["devices"].append(
            dict(zip(("driver", "pool", "device"), hold.device, strict=True))
            | {
                "node": device.node if device else node or None,
                "numaNodes": [*_numa_nodes(overview, hold)],
                "adminAccess": hold.admin,
                "shareId": hold.result.get("shareID"),
                "consumedCapacity": _texts(hold.consumed),
            }
        )
    return [claims[key] for key in sorted(claims)]


def _device_json(overview: Overview, device: Device) -> Json:
    left = overview.index.capacity_left(device)
    return dict(zip(("driver", "pool", "device"), device.id, strict=True)) | {
        "node": device.node,
        "numaNodes": [*device.numa_nodes],
        "state": overview.state(device),
        "capacityLeft": _texts(left) if device.shareable and overview.knows_claims else None,
    }


def _gaps_json(overview: Overview) -> Json:
    return {"unseen": [gap._asdict() | {"nodes": [*gap.nodes]} for gap in overview.gaps]}


def _numa_nodes(overview: Overview, hold: Hold) -> tuple[int, ...]:
    device = overview.index.devices.get(hold.device)
    return device.numa_nodes if device else ()


def _short_name(device: Device) -> str:
    """Most pools are named after their node, which is shown anyway."""
    return device.id.name if device.id.pool == device.node else "/".join(device.id[1:])


def _amounts(amounts: Mapping[str, Quantity]) -> str:
    return f"({';'.join(f'{key}={amounts[key]}' for key in sorted(amounts))})" if amounts else ""


def _texts(amounts: Mapping[str, Quantity]) -> dict[str, str]:
    return {key: str(amount) for key, amount in amounts.items()}


def _where(gap: Gap) -> str:
    more = len(gap.nodes) - _NODES_NAMED
    names = ", ".join(gap.nodes[:_NODES_NAMED]) + (f" and {more} more" if more > 0 else "")
    return names and f" on {names}"


def _note(text: str) -> None:
    sys.stdout.flush()
    print(printable(text), file=sys.stderr)
