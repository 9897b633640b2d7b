"""Draws a node: a box for each NUMA node, with its cores, memory and devices.

Each holder has a letter, and a colour that only repeats what the letter says. A core is its
threads' marks side by side. The more devices of a kind there are, the less room each gets: a name,
then a mark, then a part of a bar.
"""

import itertools
import math
import re
import string
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from kubeletkit.internal.text import printable
from kubeletkit.podresources import Resources
from kubeletkit.podresources.numa import Cpu
from kubeletkit.podresources.report import Report

Place = tuple[int, ...] | None
"""NUMA nodes, or None for the network."""

_NARROWEST, _WIDEST = 40, 58  # of a box
_MOST_NAMED, _MOST_MARKED = 24, 128  # of one kind of device in a box
_MOST_SHARERS = 6
_COLOURS = 75, 215, 114, 211, 141, 221, 80, 203, 149, 111, 180, 176
_STATES = {
    "free": ("·", "dim", "free"),
    "reserved": ("#", "dim", "reserved"),
    "overlapped": ("~", "dim", "overlaps a held partition"),
    "tainted": ("!", "bold red", "tainted"),
    "incomplete": ("%", "yellow", "pool incomplete"),
    "unknown": ("?", "yellow", "not known"),
}


class Slot(NamedTuple):
    """A CPU or a device.

    `state` is in `_STATES`, or is `held`, `shared` (held, with some left) or `prepared` (held,
    among others that are not known).
    """

    place: Place
    resource: str
    name: str
    state: str
    holders: tuple[str, ...] = ()


class _Pool(NamedTuple):
    """One type of memory on one NUMA node, and the bytes that each holder has of it."""

    place: Place
    resource: str
    size: int
    held: Counter[str]


def prepared_devices(report: Report) -> list[Slot]:
    """The DRA devices as a kubelet knows them: only those in use, and with no NUMA node."""
    holders: dict[tuple[str, str, str], dict[str, None]] = defaultdict(dict)
    for pod in report.pods:
        for claim in (claim for container in pod.containers for claim in container.claims):
            for d in claim.devices:
                holders[d.driver, d.pool, d.device][f"{pod.namespace}/{pod.name}"] = None
    return [Slot((), key[0], key[2], "prepared", (*holders[key],)) for key in sorted(holders)]


def draw(title: str, report: Report | None, dra_devices: Sequence[Slot]) -> None:
    console = Console(highlight=False)
    report = report or Report(())
    cpus, devices, pools = _cpus(report), [*_devices(report), *dra_devices], _pools(report)
    holdings = _holdings([*cpus.values(), *devices], pools)
    pen = _Pen(sorted(holdings, key=_natural), console.options.ascii_only)
    places = sorted(
        {each.place for group in (cpus.values(), devices, pools) for each in group},
        key=lambda place: (place is None, not place, len(place or ()), place),
    )
    most_across = max(1, console.width // _NARROWEST)
    across = math.ceil(len(places) / math.ceil(len(places) / most_across)) if places else 1
    width = min(_WIDEST if across > 1 else 2 * _NARROWEST, console.width // across)
    inner = max(8, width - 4)

    def lines(place: Place) -> Iterator[Text]:
        if here := {cpu: slot for cpu, slot in cpus.items() if slot.place == place}:
            yield from pen.cores(here, inner, bool(report.allocatable and report.allocatable.cpus))
        for pool in pools:
            if pool.place == place:
                yield from pen.memory(pool, inner)
        for resource in sorted({slot.resource for slot in devices if slot.place == place}):
            yield from pen.devices([s for s in devices if s[:2] == (place, resource)], inner)

    console.print(Text.assemble((printable(title), "bold"), (_summary(report), "dim")))
    for start in range(0, len(places), across):
        boxes = {place: [*lines(place)] for place in places[start : start + across]}
        height = max(map(len, boxes.values())) + 2
        row = Table.grid()
        row.add_row(
            *(
                Panel(
                    Text("\n", no_wrap=True, overflow="crop").join(body),
                    title=_title(place, report.cpus),
                    title_align="left",
                    border_style="bright_black",
                    width=width,
                    height=height,
                )
                for place, body in boxes.items()
            )
        )
        console.print(row)
    if places:
        for line in pen.legend(holdings, min(console.width, max(width * across, 2 * _NARROWEST))):
            console.print(line, overflow="fold")


def _cpus(report: Report) -> dict[Cpu, Slot]:
    holders = {
        cpu: (f"{pod.namespace}/{pod.name}",)
        for pod in report.pods
        for cpu in pod.cpus.union(*(container.cpus for container in pod.containers))
    }
    offered = report.allocatable.cpus if report.allocatable else frozenset()
    known = {cpu: Cpu(cpu) for cpu in offered.union(holders)} | {c.id: c for c in report.cpus}

    def slot(cpu: Cpu) -> Slot:
        idle = "reserved" if offered and cpu.id not in offered else "free"
        place = () if cpu.numa_node is None else (cpu.numa_node,)
        state = "held" if cpu.id in holders else idle
        return Slot(place, "cpu", str(cpu.id), state, holders.get(cpu.id, ()))

    return {known[cpu]: slot(known[cpu]) for cpu in sorted(known)}


def _devices(report: Report) -> list[Slot]:
    offered = report.allocatable.devices if report.allocatable else ()
    slots = {(d.resource, d.id): Slot(d.numa_nodes, d.resource, d.id, "free") for d in offered}
    for pod in report.pods:
        for d in (device for container in pod.containers for device in container.devices):
            holder = f"{pod.namespace}/{pod.name}"
            slots[d.resource, d.id] = Slot(d.numa_nodes, d.resource, d.id, "held", (holder,))
    return sorted(slots.values(), key=lambda slot: _natural(slot.name))


def _pools(report: Report) -> list[_Pool]:
    left = Resources(memory=report.allocatable.memory if report.allocatable else ())
    pools = [_Pool(block.numa_nodes, block.type, block.size, Counter()) for block in left.memory]
    for pod in report.pods:
        before, left = left, left.without([pod])
        for pool, was, now in zip(pools, before.memory, left.memory, strict=True):
            if was.size > now.size:
                pool.held[f"{pod.namespace}/{pod.name}"] = was.size - now.size
    return sorted(pools, key=lambda pool: pool.resource != "memory")


def _holdings(slots: Iterable[Slot], pools: Iterable[_Pool]) -> dict[str, list[str]]:
    """By holder, phrases such as `4 cpu`."""
    counts = Counter((holder, slot.resource) for slot in slots for holder in slot.holders)
    sizes: Counter[tuple[str, str]] = Counter()
    for pool in pools:
        sizes.update({(holder, pool.resource): size for holder, size in pool.held.items()})
    phrases = defaultdict(list)
    for (holder, resource), amount in (counts | sizes).items():
        shown = _bytes(amount) if (holder, resource) in sizes else amount
        phrases[holder].append(f"{shown} {printable(resource)}")
    return phrases


class _Pen:
    """Draws with one mark for each holder, and remembers which other marks need explaining."""

    def __init__(self, holders: Sequence[str], ascii_only: bool) -> None:
        self._size = 1
        names = [*string.ascii_uppercase, *string.ascii_lowercase]
        while len(names) < len(holders):  # A capital starts each, so that neighbours stay apart.
            self._size += 1
            tails = [string.ascii_lowercase] * (self._size - 1)
            names = [*map("".join, itertools.product(string.ascii_uppercase, *tails))]
        self._marks = {
            holder: Text(name, f"bold color(16) on color({colour})")
            for holder, name, colour in zip(holders, names, itertools.cycle(_COLOURS))
        }
        self._ascii_only = ascii_only
        self._wall = Text("|" if ascii_only else "│", "dim")
        self._explained: dict[str, Text] = {}

    def cores(self, cpus: Mapping[Cpu, Slot], width: int, exclusive: bool) -> Iterator[Text]:
        yield _heading(
            "cpu", _free_of(cpus.values()) if exclusive else f"{len(cpus)} shared", width
        )
        siblings: dict[object, list[Cpu]] = defaultdict(list)
        for cpu in cpus:
            siblings[cpu if cpu.core is None else cpu.core].append(cpu)
        cores = sorted(
            siblings.values(), key=lambda core: (core[0].socket or 0, core[0].cache or 0)
        )
        caches = [(core[0].socket, core[0].cache) for core in cores]
        walled = len({cache for _, cache in caches}) > 1
        if walled:
            self._explained["end of a cache"] = self._wall
        fit = max(1, (width - 5) // (max(map(len, cores)) * self._size + 1))
        # Lines of equal length look best, as long as they are not too short.
        per_line = next((n for n in range(fit, fit // 2, -1) if len(cores) % n == 0), fit)
        for start in range(0, len(cores), per_line):
            line = Text.assemble((f"{cores[start][0].id:>4} ", "dim"))
            for index, core in enumerate(cores[start : start + per_line], start):
                line += Text().join(self._slot(cpus[cpu]) for cpu in core)
                line += self._wall if walled and caches[index + 1 :][:1] != [caches[index]] else " "
            yield line

    def memory(self, pool: _Pool, width: int) -> Iterator[Text]:
        free = pool.size - pool.held.total()
        yield _heading(pool.resource, f"{_bytes(free)} of {_bytes(pool.size)} free", width)
        parts = [(mark, pool.held[holder]) for holder, mark in self._marks.items()]
        yield self._bar([*parts, (self._state("free"), free)], width)

    def devices(self, slots: Sequence[Slot], width: int) -> Iterator[Text]:
        yield _heading(slots[0].resource, _free_of(slots), width)
        marks = [self._slot(slot) for slot in slots]
        if len(slots) > _MOST_MARKED:
            counts, by_text = Counter(mark.plain for mark in marks), {m.plain: m for m in marks}
            yield self._bar([(by_text[text], counts[text]) for text in counts], width)
            return
        if named := len(slots) <= _MOST_NAMED:
            marks = [
                Text.assemble(mark, " ", (printable(slot.name), "" if slot.holders else "dim"))
                for mark, slot in zip(marks, slots, strict=True)
            ]
        gap = 2 if named else 1
        cell = max(mark.cell_len for mark in marks) + gap
        per_line = max(1, (width - 2 + gap) // cell)
        for start in range(0, len(marks), per_line):
            line = Text("  ")
            for mark in marks[start : start + per_line]:
                line += mark + " " * (cell - mark.cell_len)
            line.rstrip()
            line.truncate(width, overflow="crop" if self._ascii_only else "ellipsis")
            yield line

    def legend(self, holdings: Mapping[str, Sequence[str]], width: int) -> Iterator[Text]:
        names = {holder: Text(printable(holder)) for holder in self._marks}
        column = min(max((name.cell_len for name in names.values()), default=0), width // 3)
        for holder, name in names.items():
            name.pad_right(column - name.cell_len if name.cell_len < column else 0)
            first = Text.assemble(" ", self._marks[holder], " ", name, " ")
            phrases = [Text(f"{phrase},", "dim") for phrase in holdings[holder]]
            phrases[-1].right_crop()
            yield from _flow([first, *phrases], width, indent=column + self._size + 4)
        keys = [Text.assemble(" ", m, (f" {text}", "dim")) for text, m in self._explained.items()]
        yield from _flow(keys, width, indent=0)

    def _slot(self, slot: Slot) -> Text:
        marks = [self._marks[holder] for holder in slot.holders[:_MOST_SHARERS]]
        if len(slot.holders) > _MOST_SHARERS:
            marks.append(Text(f"+{len(slot.holders) - _MOST_SHARERS}"))
        if slot.state not in ("held", "prepared"):
            marks.append(self._state("free" if slot.state == "shared" else slot.state))
        return Text().join(marks)

    def _state(self, state: str) -> Text:
        sign, style, meaning = _STATES[state]
        mark = Text(("." if self._ascii_only and state == "free" else sign) * self._size, style)
        return self._explained.setdefault(meaning, mark)

    def _bar(self, parts: Sequence[tuple[Text, int]], width: int) -> Text:
        """Every part gets a cell while there is room, so that a small holder still shows."""
        parts = [(mark, amount) for mark, amount in parts if amount]
        cells, whole = (width - 2) // self._size, sum(amount for _, amount in parts)
        least = int(len(parts) <= cells)
        spare, line, so_far = cells - least * len(parts), Text("  "), 0
        for mark, amount in parts:
            share = round((so_far + amount) * spare / whole) - round(so_far * spare / whole)
            line += Text().join([mark[: self._size]] * (least + share))
            so_far += amount
        return line


def _flow(words: Iterable[Text], width: int, indent: int) -> Iterator[Text]:
    """Lines that break only between the words."""
    line = Text()
    for word in words:
        if line and line.cell_len + 1 + word.cell_len > width:
            yield line
            line = Text(" " * indent) + word
        else:
            line = Text(" ").join([line, word]) if line else Text() + word
    yield line


def _heading(resource: str, figure: str, width: int) -> Text:
    label, room = Text(printable(resource), "bold"), max(1, width - len(figure) - 1)
    if label.cell_len > room:  # A resource's name tells more at its end than its domain does.
        label = Text(f"..{label.plain[-max(1, room - 2) :]}", "bold")
    label.truncate(room, pad=True)
    return Text.assemble(label, " ", (figure, "yellow" if figure.startswith("0 of") else "dim"))


def _free_of(slots: Iterable[Slot]) -> str:
    states = Counter(slot.state for slot in slots)
    if states["prepared"]:
        return f"{states.total()} held"
    free = "?" if states["unknown"] else states["free"] + states["shared"]
    return f"{free} of {states.total() - states['reserved']} free"


def _title(place: Place, cpus: Iterable[Cpu]) -> Text:
    if not place:
        return Text("Network" if place is None else "No known NUMA node", "bold default")
    sockets = sorted({c.socket for c in cpus if (c.numa_node,) == place and c.socket is not None})
    beside = f" socket {','.join(map(str, sockets))}" if sockets else ""
    return Text.assemble((f"NUMA {','.join(map(str, place))}", "bold default"), (beside, "dim"))


def _summary(report: Report) -> str:
    cores = len({cpu.core for cpu in report.cpus if cpu.core is not None})
    facts = [f"{len(report.cpus)} CPUs" + f" on {cores} cores" * bool(cores)] * bool(report.cpus)
    if report.topology_policy:
        facts.append(f"topology policy {report.topology_policy}")
        facts += ["pod scope"] * (report.topology_scope == "pod")
    return printable(f": {', '.join(facts)}") if facts else ""


def _natural(name: str) -> str:
    """A key by which gpu10 follows gpu9."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name)


def _bytes(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 5)
    return f"{round(size / 1024**power, 1):g}{['', 'Ki', 'Mi', 'Gi', 'Ti', 'Pi'][power]}"
