"""What `kubeletkit resize` prints of a pod's sizes: as text, and as numbers for documents."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from kubeletkit.cli._output import table
from kubeletkit.core import Quantity
from kubeletkit.internal.model import Json
from kubeletkit.resize import POD, CgroupReading, Resources, Views, views

_UNITS = {"cpu": "millicores", "memory": "bytes"}
_POD = "(pod)"  # No container can have this name.
_UNSET = Resources({}, {})


def changes(pod: Json, applied: Json, restarts: Sequence[str]) -> Iterator[Json]:
    before, after = (views(each, pod_level=True) for each in (pod, applied))

    def sides(name: str) -> dict[str, Resources]:
        both = {"before": before, "after": after}
        return {key: s[name].desired if name in s else _UNSET for key, s in both.items()}

    def changed(name: str) -> list[str]:
        return [r for r in _UNITS if len({_pair(side, r) for side in sides(name).values()}) > 1]

    for name in after:
        # A container with no change of its own restarts for a limit that it inherits.
        for resource in changed(name) or (changed(POD) if name in restarts else ()):
            yield _row(name, resource, sides(name), restart=name in restarts)


def sizes(shown: Mapping[str, Views]) -> Iterator[Json]:
    for name, view in shown.items():
        sides = {"desired": view.desired, "allocated": view.allocated, "actual": view.actual}
        for resource in _UNITS:
            row = _row(name, resource, sides, cgroup=_cgroup(view.cgroup, resource))
            row["amounts"]["cgroup"] = view.cgroup and {
                key: value
                for key, value in dataclasses.asdict(view.cgroup).items()
                if key.startswith(resource)
            }
            yield row


def print_rows(rows: Sequence[Json]) -> None:
    words = {True: "yes", False: "no", None: "?"}
    if rows:
        columns = [key for key in rows[0] if key != "amounts"]
        table(columns, ([words.get(row[key], row[key]) for key in columns] for row in rows))


def _row(name: str, resource: str, sides: Mapping[str, Resources | None], **more: object) -> Json:
    texts = {key: _pair(side, resource) for key, side in sides.items()}
    numbers = {key: side and _numbers(side, resource) for key, side in sides.items()}
    amounts = {"unit": _UNITS[resource], **numbers}
    return {"container": name or _POD, "resource": resource, **texts, **more, "amounts": amounts}


def _numbers(resources: Resources, resource: str) -> Json:
    """An amount that is unset is None, and one that is unknown is left out."""
    known = {"request": resources.requests, "limit": resources.limits}
    found = {key: side.get(resource) for key, side in known.items() if side is not None}
    return {
        key: None if amount is None else amount.milli if resource == "cpu" else amount.value
        for key, amount in found.items()
    }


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
