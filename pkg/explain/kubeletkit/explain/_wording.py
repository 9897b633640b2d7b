"""Puts into words why claims cannot be allocated: one sentence, and the few nearest nodes."""

import difflib
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from kubeletkit.explain._cel import Selector
from kubeletkit.explain._findings import SHOWN, Cause, Finding, cannot_tell, count, some
from kubeletkit.explain._requests import MAX_DEVICES, Ask, Constraint, field_of, fields_of
from kubeletkit.explain._search import Search
from kubeletkit.explain._sieve import Failed, Obstacle, Sieve, Sifted, holders
from kubeletkit.internal.model.devices import Device

FIXES = {
    Cause.NO_DRIVER: "install or restart the class's driver, or correct the class's selector",
    Cause.NO_MATCH: "change the selector to values that devices have, or add such a device",
    Cause.TOO_FEW: "ask for fewer devices, or add a node that has enough",
    Cause.TOO_MANY: "ask for fewer devices, or divide them among several claims",
    Cause.INCOMPLETE_POOL: "wait for the driver to publish the rest, or see its log and restart it",
    Cause.INVALID_POOL: "the driver must correct its ResourceSlices; see its log and restart it",
    Cause.TAINT: "repair the device or delete the taint, or add a toleration to the request",
    Cause.CAPACITY: "ask for less capacity, or end a pod that has a share",
    Cause.IN_USE: "wait for a holder to end, delete one, or add devices",
    Cause.COUNTER: "ask for a smaller partition, or end a pod that draws on the counter",
    Cause.CONSTRAINT: "drop or relax the constraint, or free devices that meet it",
}
_BLOCKED = {
    Cause.INCOMPLETE_POOL: "in an incomplete pool",
    Cause.INVALID_POOL: "in an invalid pool",
    Cause.TAINT: "tainted",
    Cause.CAPACITY: "short of capacity",
    Cause.IN_USE: "in use",
    Cause.COUNTER: "short of a shared counter",
}


@dataclass(frozen=True)
class Miss:
    """Why one node will not do.

    Attributes:
        ask: the request that fails even alone. Without one, `summary` says what fails.
        unmet: how many requests fail alone.
        others: the request's other alternatives, which fail too.
    """

    cause: Cause
    text: str
    ask: Ask | None = None
    usable: int = 0
    summary: str = ""
    unmet: int = 0
    others: Sequence["Miss"] = ()

    @property
    def nearness(self) -> tuple[bool, int, int, int]:
        return self.cause is Cause.UNKNOWN, -self.unmet, self.cause.step, self.usable


def refusal(misses: Mapping[str, Miss], overall: Mapping[Ask, Sifted], sieve: Sieve) -> Finding:
    ranked = sorted(misses.items(), key=lambda item: item[1].nearness, reverse=True)
    node, best = ranked[0]
    if best.cause is Cause.UNKNOWN:
        return cannot_tell(f"on {node} {best.text}")
    cause, summary, lines = best.cause, best.summary, list(_nearest(ranked))
    if ask := best.ask:
        found = overall[ask]
        pools = sieve.index.pools.values()
        own = {device.id.driver for device in found.in_class}
        flaws = [f for p in pools if (p.driver in own or not p.devices) and (f := sieve.flaw(p))]
        if cause is Cause.NO_DRIVER:
            summary, lines = _no_driver(ask, sieve)
        elif cause is Cause.NO_MATCH and not found.matching:
            size = len(found.in_class)
            none = (
                f"matches none of the {size} devices" if size > 1 else "does not match the device"
            )
            summary = f"{ask} {none} of class {ask.device_class}"
            lines = list(_what_devices_have(sieve.selectors(ask.spec), found.in_class))
        else:
            summary = _too_few(ask, found, cause)
        if cause in (Cause.NO_DRIVER, Cause.NO_MATCH, Cause.TOO_FEW) and flaws:
            lines.append(f"devices may be missing: {some((flaw.text for flaw in flaws), 1)}")
        lines += [
            f"{node}, for the alternative {miss.ask and miss.ask.name}: {miss.text}"
            for miss in best.others
        ]
    return Finding(cause, summary, lines, FIXES[cause])


def _nearest(ranked: Sequence[tuple[str, Miss]]) -> Iterator[str]:
    """A node that has no such device at all is only counted."""
    first = ranked[0][1]
    named = [each for each in ranked[:SHOWN] if each[1].cause is not Cause.NO_DRIVER]
    for node, miss in named:
        other = f"for {miss.ask}, " if miss.ask not in (None, first.ask) else ""
        yield f"{node}: {other}{miss.text}"
    words = _BLOCKED | {
        Cause.NO_DRIVER: "without such devices",
        Cause.NO_MATCH: "without a match",
        Cause.CONSTRAINT: "against the constraint",
        Cause.TOO_MANY: "with too many devices",
    }
    shown = {node for node, _ in named}
    rest = Counter(words.get(m.cause, "with too few") for node, m in ranked if node not in shown)
    if rest:
        tally = ", ".join(f"{number} {word}" for word, number in rest.most_common())
        yield f"{count(rest.total(), 'other node')}: {tally}"


def _too_few(ask: Ask, found: Sifted, cause: Cause) -> str:
    if cause is Cause.TOO_MANY:
        return f"{ask} wants more than the {MAX_DEVICES} devices that a claim can have"
    if ask.count is None and cause in (Cause.INCOMPLETE_POOL, Cause.INVALID_POOL):
        return f"{ask} wants all devices, which is refused while any is {_BLOCKED[cause]}"
    needs = "all of a node's matching devices" if ask.count is None else count(ask.count, "device")
    if cause.step <= Cause.TOO_FEW.step:
        return f"{ask} needs {needs} on one node, and too few match there"
    tally = Counter(_BLOCKED[obstacle.cause] for obstacle in found.blocked)
    if _BLOCKED[cause] not in tally:
        return f"{ask} needs {needs}, and some may be missing {_BLOCKED[cause]}"
    if len(tally) == 1 and not found.usable:
        who = "the only match is" if found.matching == 1 else f"all {found.matching} that match are"
        return f"{ask} needs {needs}, and {who} {_BLOCKED[cause]}"
    parts = [f"{n} {'is' if n == 1 else 'are'} {word}" for word, n in tally.most_common()]
    where = " on one node" if found.usable and ask.count else ""
    return f"{ask} needs {needs}{where}; of {found.matching} matching, {', '.join(parts)}"


def shortfall(found: Sifted, blocked: Sequence[Obstacle], needed: int, cause: Cause) -> str:
    if not found.matching:
        return "no device matches" if found.in_class else "no device is of the class"
    first = sorted(blocked, key=lambda each: each.cause is not cause)
    why = f": {some((each.text for each in first), 2, '; ')}" if blocked else ""
    return f"{len(found.usable)} of {found.matching} available, {needed} needed{why}"


def _no_driver(ask: Ask, sieve: Sieve) -> tuple[str, list[str]]:
    devices = list(sieve.index.devices.values())
    if elsewhere := sieve.sift(ask, devices).in_class:
        places = some(device.node or f"pool {device.id.pool}" for device in elsewhere)
        summary = f"{ask} needs class {ask.device_class}, which no usable node has"
        return summary, [f"{count(len(elsewhere), 'such device')} published for {places}"]
    drivers = Counter(device.id.driver for device in devices).most_common()
    selectors = sieve.selectors(sieve.classes[ask.device_class])
    return f"no driver publishes a device of class {ask.device_class}, which {ask} needs", [
        *(f"the class selects: {_code(selector)}" for selector in selectors),
        f"drivers that publish devices: {some((f'{name} ({n})' for name, n in drivers), 5)}",
    ]


def _what_devices_have(selectors: Iterable[Selector], devices: Sequence[Device]) -> Iterator[str]:
    read = []
    for selector in selectors:
        yield f"selector: {_code(selector)}"
        read += selector.names
    lacking = not read
    for kind, name in dict.fromkeys(read):
        fields = [field_of(device, kind, name) for device in devices]
        lacking |= not any(fields)
        yield f"{name} is {_tally(map(_shown, fields))}" if any(fields) else f"no device has {name}"
    if lacking and devices:
        names = (n for d in devices for k in ("attributes", "capacity") for n in fields_of(d, k))
        yield f"the devices have {some(names, 12)}"


def _shown(field: Mapping[str, object] | None) -> str:
    kind, value = next(((k, v) for k, v in (field or {}).items() if k != "requestPolicy"), ("", ""))
    spelt = {"": "missing", "value": str(value), "version": f"semver({json.dumps(value)})"}
    return spelt.get(kind) or json.dumps(value, ensure_ascii=False)


def _tally(values: Iterable[str]) -> str:
    counts = Counter(values).most_common()
    return some((f"{value} ({count(n, 'device')})" for value, n in counts), 5)


def _code(selector: Selector) -> str:
    text = " ".join(selector.expression.split())
    return text if len(text) <= 300 else f"{text[:300]}..."


def no_class(ask: Ask, classes: Collection[str]) -> Finding:
    near = difflib.get_close_matches(ask.device_class, classes)
    return Finding(
        Cause.NO_CLASS,
        f"there is no DeviceClass {ask.device_class}, which {ask} needs",
        [f"the classes are: {some([*near, *sorted(classes)], 5)}"],
        "create the class, which usually comes with its driver, or name another in the claim",
    )


def unevaluated(ask: Ask, failed: Failed) -> Finding:
    return cannot_tell(
        f"a selector for {ask} uses CEL that this command cannot evaluate",
        f"selector: {_code(failed.selector)}",
        f"it stops at: {failed.error.message}",
    )


def selector_error(ask: Ask, failed: Sequence[Failed], in_class: Sequence[Device]) -> Finding:
    device, selector, error = failed[0]
    devices = [each.device for each in failed if each.selector is selector]
    guard = 'guard the lookup, as in has(device.attributes["DOMAIN"].NAME) && ..., or correct it'
    return Finding(
        Cause.SELECTOR_ERROR,
        f'a selector for {ask} fails with "{error.message}" on {count(len(devices), "device")}, '
        f"such as {device.id}",
        [
            *_what_devices_have([selector], [*{d.id: d for d in (*devices, *in_class)}.values()]),
            "one such error stops the scheduler on all nodes",
        ],
        guard if "key" in error.message else 'compare like with like, as with semver("1.2.3")',
    )


def bad_pool(flaw: Obstacle, wants_all: Ask | None) -> Finding:
    why = f"{wants_all} wants all devices, so this" if wants_all else "this"
    return Finding(
        flaw.cause, flaw.text, [f"{why} stops the scheduler on all nodes"], FIXES[flaw.cause]
    )


def fatal(miss: Miss) -> Finding:
    summary = f"{miss.text} on some node, and a claim can have {MAX_DEVICES}"
    return Finding(miss.cause, summary, fix=FIXES[miss.cause])


def unmet_constraints(constraints: Sequence[Constraint], search: Search) -> Miss:
    parts = [
        f"{ask.name} needs {ask.count or 'all'}, and {constraint.attribute.rpartition('/')[2]} is "
        + _tally(_shown(field_of(d, "attributes", constraint.attribute)) for d in devices)
        for constraint in constraints
        for ask, devices in search.usable.items()
        if constraint.binds(ask)
    ]
    rules = " together with ".join(map(str, constraints))
    summary = f"no available devices meet {rules} of claim {constraints[0].claim}"
    return Miss(Cause.CONSTRAINT, some(parts, 4, "; "), summary=summary)


def shared_counters(search: Search) -> Miss:
    index, parts = search.index, []
    for device in (device for devices in search.usable.values() for device in devices):
        pool = index.pool_of(device)
        for counter, size in device.consumes.items():
            left = index.counters_left(pool).get(counter, size)
            taken = index.counter_holders(pool, counter)
            beside = f" beside {holders(taken)}" if taken else ""
            parts.append(
                f"{device.id.name} needs {size} of {'/'.join(counter)}, with {left} left{beside}"
            )
    summary = f"{_needs(search)}, and together those would overdraw a shared counter"
    return Miss(Cause.COUNTER, some(parts, between="; "), summary=summary)


def shared_capacity(search: Search) -> Miss:
    parts = [
        f"{ask.name} needs {size} of {key} on {device.id.name}, "
        f"with {search.index.capacity_left(device)[key]} left"
        for ask, devices in search.usable.items()
        for device in devices
        if device.shareable
        for key, size in ask.share(device).items()
    ]
    summary = f"{_needs(search)}, and together those would overdraw a device's capacity"
    return Miss(Cause.CAPACITY, some(parts, between="; "), summary=summary)


def competition(search: Search) -> Miss:
    asked = Counter[str]()
    for request in search.requests:
        sizes = (ask.count or len(search.usable[ask]) for ask in request if ask in search.usable)
        asked[request[0].claim] += min(sizes)
    if (most := asked.most_common(1)[0])[1] > MAX_DEVICES:
        summary = f"claim {most[0]} wants more than the {MAX_DEVICES} devices that a claim can have"
        return Miss(Cause.TOO_MANY, f"{most[1]} devices are asked for", summary=summary)
    parts = (f"{a.name} can use {some(d.id.name for d in ds)}" for a, ds in search.usable.items())
    summary = f"{_needs(search)}, but they compete for the same ones"
    return Miss(Cause.TOO_FEW, some(parts, between="; "), summary=summary)


def _needs(search: Search) -> str:
    firsts = (next(ask for ask in request if ask in search.usable) for request in search.requests)
    needs = (f"{a} needs {count(a.count, 'device') if a.count else 'all devices'}" for a in firsts)
    return some(needs, between=" and ")
