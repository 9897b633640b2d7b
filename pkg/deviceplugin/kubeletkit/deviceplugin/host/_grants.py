"""Decides whether a container would get the device that it was allocated.

A kubelet asks for an allocation once, and replays the answer at every restart of the container,
when its paths may lead to other hardware. So each answer is kept as a `Grant`, under the device's
ID, until that ID is allocated again: nothing tells a plugin that a pod has ended. Before each
start, the grant is compared with a fresh scan.

A device that its holder can still reach stays on offer under the ID of its grant, whatever it is
called by now. Under a new ID, the kubelet would give it to a second pod.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kubeletkit.deviceplugin.host.scan import TOGETHER, File, Unit, shorten

_FIX = "delete the pod to allocate afresh"


@dataclass(frozen=True)
class Grant:
    """The files that an ID stood for when it was allocated, and their CDI name if they have one."""

    files: tuple[File, ...]
    cdi: str | None = None


def device_id(name: str, share: int) -> str:
    # The first share has no suffix, so that raising the count keeps the IDs in use.
    return f"{name}::{share}" if share else name


def split_id(id_: str) -> tuple[str, int]:
    name, _, share = id_.partition("::")
    return name, int(share or 0)


class Host:
    """The result of one scan, by a plugin that does or does not use CDI."""

    def __init__(self, units: Sequence[Unit], *, cdi: bool = False) -> None:
        self.units = units
        self._cdi = cdi
        self._unit_of = {file: unit for unit in units for file in unit.files}
        self._by_key: defaultdict[tuple[str, ...], list[File]] = defaultdict(list)
        for file in self._unit_of:
            for length in range(1, len(file.marks) + 1):
                self._by_key[file.marks[:length]].append(file)

    def locate(self, granted: File) -> File | None:
        """Where that device is now. None if it is gone, or cannot be told from a twin."""
        for length in range(len(granted.key), len(granted.marks) + 1):
            if len(found := self._by_key.get(granted.marks[:length], [])) == 1:
                return found[0]
        return None

    def reach(self, grant: Grant) -> list[File] | None:
        """The grant's files as they are now, if its container would get exactly those."""
        files = []
        for granted in grant.files:
            file = self.locate(granted)
            if not file or not (self._cdi if grant.cdi else set(granted.paths) <= set(file.paths)):
                return None
            files.append(file)
        return files

    def renamed(self, grants: Mapping[str, Grant]) -> dict[int, dict[str, str]]:
        """By share, the units to offer under other names. `grants` has the oldest first."""
        reached = {grant: self.reach(grant) for grant in set(grants.values())}
        claims = [(id_, g.files[0], now[0]) for id_, g in grants.items() if (now := reached[g])]
        # If two grants match a device, prefer one that saw it where it is now, then the newer.
        claims.sort(key=lambda claim: claim[1].marks[:2] == claim[2].marks[:2])
        kept: defaultdict[int, dict[str, str]] = defaultdict(dict)
        for id_, _, file in claims:
            name, share = split_id(id_)
            own = self._unit_of[file].name
            kept[share][own] = own if TOGETHER in (own, name) else name
        changes = {share: self._changes(names) for share, names in kept.items()}
        return {share: names for share, names in changes.items() if names}

    def offers(self, grants: Mapping[str, Grant]) -> Mapping[int, Mapping[str, Unit]]:
        """For any share, each unit by the name in its device ID."""
        usual = {unit.name: unit for unit in self.units}
        special = {
            share: {names.get(name, name): unit for name, unit in usual.items()}
            for share, names in self.renamed(grants).items()
        }
        return defaultdict(lambda: usual, special)

    def problem(
        self, id_: str, grant: Grant | None, offers: Mapping[int, Mapping[str, Unit]]
    ) -> str | None:
        """Why the container that holds `id_` must not start, as the rest of a sentence."""
        if grant is None:
            return f"may have moved: there is no record of its allocation; {_FIX}"
        if grant.cdi and not self._cdi:
            return f"was allocated with --cdi: run the plugin with it, or {_FIX}"
        name, share = split_id(id_)
        offered = offers[share].get(name)
        for granted in grant.files:
            was = ", ".join(granted.paths)
            if not (file := self.locate(granted)):
                return (
                    f"has moved or was unplugged: {was} is no longer {granted.marks[0]}; "
                    f"put it back, or {_FIX}"
                )
            moved = f"has moved from {was} to {', '.join(file.paths)}"
            if not grant.cdi and not set(granted.paths) <= set(file.paths):
                return f"{moved}; {_FIX}. Devices allocated with --cdi are followed"
            if offered is not self._unit_of[file]:
                return f"{moved}, where it was allocated again; {_FIX}"
        return None

    def follow(self, grants: Mapping[str, Grant]) -> dict[str, Grant]:
        """The grants whose containers may start, brought up to date on moves and on twins."""

        def moved(granted: File, now: File) -> File:
            key = now.marks[: max(len(granted.key), len(now.key))]
            return replace(granted, marks=now.marks, key=key)

        offers = self.offers(grants)
        followed = {
            grant: replace(grant, files=tuple(map(moved, grant.files, files)))
            for grant in set(grants.values())
            if (files := self.reach(grant))
        }
        return {id_: followed[g] for id_, g in grants.items() if not self.problem(id_, g, offers)}

    def _changes(self, kept: Mapping[str, str]) -> dict[str, str]:
        changes = {own: name for own, name in kept.items() if own != name}
        if changes:
            usual, held = {unit.name for unit in self.units}, set(kept.values())
            # A unit whose own name went with another device needs a new one.
            for own in sorted(usual.difference(kept) & held):
                name = own
                while name in usual or name in held:
                    name = shorten(f"{name}+")
                changes[own] = name
        return changes
