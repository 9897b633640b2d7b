"""Why claims cannot be allocated, or on which nodes they could be.

Each node is judged in two steps. First each request alone: are enough devices usable? Then all
together, by a short search; if that fails, the rule whose removal lets it succeed is the cause.
The node that came nearest speaks for the cluster.

Where a quirk of the scheduler could change the outcome, the answer carries a doubt, and only the
scheduler's own word settles it.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from kubeletkit.explain import _quirks as quirks
from kubeletkit.explain import _wording as wording
from kubeletkit.explain._findings import Cause, Finding
from kubeletkit.explain._nodes import group_devices, reach
from kubeletkit.explain._plugins import has_plugin
from kubeletkit.explain._requests import MAX_DEVICES, Ask, Constraint, Request
from kubeletkit.explain._search import Budget, Search, TooManyWays
from kubeletkit.explain._sieve import SKIPS_BAD_POOLS, Obstacle, Sieve, Sifted
from kubeletkit.explain._snapshot import Snapshot
from kubeletkit.explain._wording import Miss
from kubeletkit.internal.model import Json, name

_STEPS, _STEPS_A_NODE = 20_000, 200
_UNREAD = "not everything could be read"


@dataclass(frozen=True)
class Outlook:
    """The nodes on which the claims fit, or else a `refusal`.

    Attributes:
        hazard: an error that ends the scheduler's attempt on all nodes, if it comes across it.
        doubt: why the scheduler may decide otherwise.
    """

    fits: Sequence[str] = ()
    refusal: Finding | None = None
    hazard: Finding | None = None
    doubt: str = ""


class Allocation:
    """The requests of a pod's claims. What it learns of a device it keeps for other nodes."""

    def __init__(
        self, cluster: Snapshot, requests: Sequence[Request], constraints: Sequence[Constraint]
    ) -> None:
        self._cluster, self._requests, self._constraints = cluster, requests, constraints
        self._asks = [ask for request in requests for ask in request]
        self._sieve = Sieve(cluster)
        self._groups = group_devices(cluster.index)
        self._sift = functools.cache(lambda ask, key: self._sieve.sift(ask, self._groups[key]))

    def on(self, nodes: Sequence[Json]) -> Outlook:
        reached = reach(nodes, self._groups)
        keys = list(dict.fromkeys(key for own in reached.values() for key in own))
        overall = {ask: self._sifted(ask, keys) for ask in self._asks}
        for ask, sifted in overall.items():
            if failed := next((each for each in sifted.failed if not each.error.certain), None):
                return Outlook(refusal=wording.unevaluated(ask, failed))
        budget = Budget(_STEPS + _STEPS_A_NODE * len(nodes))

        @functools.cache  # Nodes that reach the same devices are judged once.
        def judge(own: tuple[str, ...], served: frozenset[Ask]) -> Miss | None:
            return self._judge([r for r in self._requests if r[0] not in served], own, budget)

        misses = {
            name(node): judge(
                tuple(key for key in reached[name(node)] if self._matters(key)),
                frozenset(
                    ask for ask in self._asks if not ask.claim and has_plugin(node, ask.name)
                ),
            )
            for node in nodes
        }
        hazard, minor = self._hazard(overall, keys, misses.values()), self._cluster.minor
        if fits := [node for node, miss in misses.items() if not miss]:
            doubt = quirks.against_fit(minor, overall, self._constraints)
            return Outlook(fits, None, hazard, _UNREAD if self._cluster.unread else doubt)
        missed = {node: miss for node, miss in misses.items() if miss}
        refusal = wording.refusal(missed, overall, self._sieve)
        if hazard and (hazard.cause is Cause.SELECTOR_ERROR or refusal.cause is Cause.UNKNOWN):
            return Outlook(refusal=hazard)
        by_constraint = any(miss.cause is Cause.CONSTRAINT for miss in missed.values())
        doubt = quirks.against_refusal(minor, overall, self._constraints, by_constraint)
        return Outlook((), refusal, hazard, doubt)

    def _sifted(self, ask: Ask, keys: Sequence[str]) -> Sifted:
        return Sifted.joined(self._sift(ask, key) for key in keys)

    def _matters(self, key: str) -> bool:
        return any(ask.count is None or self._sift(ask, key).in_class for ask in self._asks)

    def _judge(
        self, requests: Sequence[Request], keys: Sequence[str], budget: Budget
    ) -> Miss | None:
        sifted = {ask: self._sifted(ask, keys) for request in requests for ask in request}
        alone = {ask: self._alone(ask, found, keys) for ask, found in sifted.items()}
        if unmet := [
            [miss for ask in request if (miss := alone[ask])]
            for request in requests
            if all(alone[ask] for ask in request)
        ]:
            worst = min(unmet, key=lambda misses: max(miss.nearness for miss in misses))
            best = max(worst, key=lambda miss: miss.nearness)
            return replace(best, unmet=len(unmet), others=[m for m in worst if m is not best])
        usable = {ask: found.usable for ask, found in sifted.items() if not alone[ask]}
        search = Search(self._cluster.index, budget, requests, usable, self._constraints)
        try:
            return self._together(search)
        except TooManyWays:
            return Miss(Cause.UNKNOWN, "there are too many ways to combine its devices")

    def _alone(self, ask: Ask, found: Sifted, keys: Sequence[str]) -> Miss | None:
        blocked, needed = found.blocked, ask.count
        if needed is None:
            if flaws := self._flaws(keys):
                return Miss(flaws[0].cause, flaws[0].text, ask, len(found.usable))
            blocked = [each for each in blocked if each.cause is not Cause.CAPACITY]
            needed = len(found.usable) + len(blocked)
            if not needed:
                blocked, needed = found.blocked, 1
        if needed > MAX_DEVICES:
            return Miss(Cause.TOO_MANY, f"{needed} devices are asked for", ask)
        if len(found.usable) >= needed:
            return None
        spare = len(found.usable) + len(blocked) - needed
        blocked = sorted(blocked, key=lambda each: each.cause.step)
        if spare >= 0:  # The obstacle at which too few remain.
            cause = blocked[spare].cause
        elif found.matching:
            # The rest may be in slices that are yet to come.
            pools = map(self._sieve.index.pool_of, found.in_class)
            flaw = next(filter(None, map(self._sieve.flaw, pools)), None)
            cause, blocked = (flaw.cause, [flaw, *blocked]) if flaw else (Cause.TOO_FEW, blocked)
        else:
            cause = Cause.NO_MATCH if found.in_class else Cause.NO_DRIVER
        return Miss(cause, wording.shortfall(found, blocked, needed, cause), ask, len(found.usable))

    def _together(self, search: Search) -> Miss | None:
        if search.succeeds():
            return None
        if search.constraints and replace(search, constraints=()).succeeds():
            alone = (
                c for c in search.constraints if not replace(search, constraints=[c]).succeeds()
            )
            return wording.unmet_constraints([*alone][:1] or search.constraints, search)
        search = replace(search, constraints=())
        if replace(search, counters=False).succeeds():
            return wording.shared_counters(search)
        if replace(search, counters=False, capacity=False).succeeds():
            return wording.shared_capacity(search)
        return wording.competition(search)

    def _flaws(self, keys: Sequence[str]) -> list[Obstacle]:
        pools = dict.fromkeys(self._sieve.index.pool_of(d) for k in keys for d in self._groups[k])
        return [flaw for pool in pools if (flaw := self._sieve.flaw(pool))]

    def _hazard(
        self, overall: dict[Ask, Sifted], keys: Sequence[str], misses: Collection[Miss | None]
    ) -> Finding | None:
        for ask, sifted in overall.items():
            # The scheduler does not evaluate a device that it knows to be taken.
            looks_at_all = ask.admin or ask.count is None or not sifted.matching
            holders = self._cluster.index.holders
            failed = [
                each
                for each in sifted.failed
                if looks_at_all or not any(hold.exclusive for hold in holders(each.device))
            ]
            if failed:
                return wording.selector_error(ask, failed, sifted.in_class)
        wants_all = next((ask for ask in self._asks if ask.count is None), None)
        skips = self._cluster.minor >= SKIPS_BAD_POOLS
        for flaw in self._flaws(keys):
            if wants_all or (flaw.cause is Cause.INVALID_POOL and not skips):
                return wording.bad_pool(flaw, wants_all)
        for miss in filter(None, misses):
            if miss.cause is Cause.TOO_MANY:
                return wording.fatal(miss)
        if wants_all and (bound := [c for c in self._constraints if c.binds(wants_all)]):
            summary = f"{wants_all} wants all devices, and one of them breaks {bound[0]}"
            return Finding(Cause.CONSTRAINT, summary, fix=wording.FIXES[Cause.CONSTRAINT])
        return None
