"""Which amounts `kubeletkit resize` was given, and for which containers."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kubeletkit.core import UsageError
from kubeletkit.internal.model import Json, app_containers

_HUNDREDS = r"([1-9][0-9]{2,})(?:/|$)"


class InOrder(argparse.Action):
    """Keeps -c, --cpu and --memory in their order, since amounts go with the -c before them."""

    def __call__(self, _: object, args: argparse.Namespace, value: Any, *__: object) -> None:
        args.in_order = [*args.in_order, (self.dest, value)]


@dataclass
class _Group:
    containers: list[str] = field(default_factory=list)
    amounts: dict[str, str] = field(default_factory=dict)


class Request:
    """True if it changes anything. A typing mistake raises here, without waiting for a cluster."""

    def __init__(self, args: argparse.Namespace) -> None:
        from kubeletkit.resize.changes import parse_amounts

        self._groups = _grouped(args.in_order)
        self._whole = {k: v for k in ("pod_cpu", "pod_memory") if (v := vars(args)[k]) is not None}
        self._amounts = [
            *(p for g in self._groups for p in g.amounts.items()),
            *self._whole.items(),
        ]
        for key, text in self._amounts:
            parse_amounts(key.removeprefix("pod_"), text)
        if self._whole and self._groups[0].containers and not self._groups[0].amounts:
            raise UsageError(
                "-c goes with --cpu and --memory; --pod-cpu and --pod-memory need none"
            )

    def __bool__(self) -> bool:
        return bool(self._amounts)

    def containers(self, pod: Json) -> list[str]:
        """Those of this pod that -c names."""
        return [name for group in self._groups for name in _names(pod, group.containers)]

    def desired(self, pod: Json) -> Json:
        from kubeletkit.resize import resized

        steps: list[Json] = [
            {"container": name, **group.amounts}
            for group in self._groups
            for name in _names(pod, group.containers)
        ] or [dict(self._groups[0].amounts)]
        steps[-1] |= self._whole  # Last, since it may start from the containers' totals.
        for step in steps:
            pod = resized(pod, **step)
        return pod

    def suggest_millicores(self) -> None:
        """Some nodes do have hundreds of CPUs, so this slip cannot be refused beforehand."""
        for key, text in self._amounts:
            if key.endswith("cpu") and (n := re.match(_HUNDREDS, text)):
                flag = f"--{key.replace('_', '-')}"
                print(f"{flag} {n[1]} is {n[1]} whole CPUs: did you mean {n[1]}m?", file=sys.stderr)


def _grouped(options: Sequence[tuple[str, str]]) -> list[_Group]:
    groups, names = [_Group()], [value for key, value in options if key == "container"]
    for key, value in options:
        if key != "container":
            groups[-1].amounts[key] = value
            continue
        if groups[-1].amounts and len(names) > 1:
            groups.append(_Group())
        groups[-1].containers += value.split(",")
    if len(groups) > 1 and not all(group.containers and group.amounts for group in groups):
        raise UsageError("put each -c before its amounts, as in -c app --cpu 1 -c log --cpu 100m")
    return groups


def _names(pod: Json, given: Sequence[str]) -> list[str]:
    from kubeletkit.resize.changes import find_container

    found = (app_containers(pod) if name == "*" else [find_container(pod, name)] for name in given)
    return [container["name"] for containers in found for container in containers]
