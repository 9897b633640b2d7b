import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kubeletkit.core import Rejection
from kubeletkit.internal.model.hints import Hint
from kubeletkit.machine._merge import merge

POLICIES = ["best-effort", "restricted", "single-numa-node"]
REFUSED = "refused"


def hints(text):
    """`01` is NUMA nodes 0 and 1, and a star marks a preferred hint."""
    return [Hint(frozenset(map(int, w.rstrip("*"))), w.endswith("*")) for w in text.split()]


def outcome(*arguments):
    try:
        return merge(*arguments)
    except Rejection:
        return Hint(REFUSED, False)


@pytest.mark.parametrize(
    ("offers", "expected"),
    [
        ([], [{0, 1, 2}, {0, 1, 2}, None]),
        ([None, "1* 01"], [{1}, {1}, {1}]),
        (["0* 1* 01", "1* 01"], [{1}, {1}, {1}]),
        (["2* 1*"], [{1}, {1}, {1}]),
        (["0*", "1*"], [{0, 1, 2}, REFUSED, REFUSED]),
        (["0* 01", "1* 01"], [{0}, REFUSED, REFUSED]),
        (["01* 012"], [{0, 1}, {0, 1}, REFUSED]),
        (["0* 01", "01*"], [{0, 1}, REFUSED, REFUSED]),
        (["", "1*"], [{1}, REFUSED, REFUSED]),
    ],
)
def test_each_policy_merges_hints_as_the_kubelet_does(offers, expected):
    offers = [offer if offer is None else hints(offer) for offer in offers]
    assert [outcome(policy, [0, 1, 2], offers).numa for policy in POLICIES] == expected


def test_the_closer_of_two_equally_wide_sets_wins_if_distances_are_given():
    distances = {0: {0: 10, 1: 30, 2: 12}, 1: {0: 30, 1: 10, 2: 20}, 2: {0: 12, 1: 20, 2: 10}}
    offers = [hints("01* 02* 12* 012")]
    assert merge("restricted", [0, 1, 2], offers).numa == {0, 1}
    assert merge("restricted", [0, 1, 2], offers, distances).numa == {0, 2}


def test_many_resources_on_eight_numa_nodes_do_not_multiply():
    sets = [frozenset(s) for n in range(2, 9) for s in itertools.combinations(range(8), n)]
    offer = [Hint(nodes, False) for nodes in sets]
    assert merge("best-effort", range(8), [offer] * 20).numa == {0, 1}


def by_every_combination(policy, nodes, offers, distances):
    """The rule as Kubernetes states it."""
    single, everywhere = policy == "single-numa-node", frozenset(nodes)
    lists = [[Hint(None, True)] if o is None else o or [Hint(None, False)] for o in offers]
    if single:
        lists = [[h for h in each if h.preferred and len(h.numa or "-") == 1] for each in lists]
    target = max([0, *(min([len(h.numa or ()) for h in each], default=0) for each in lists)])
    results = []
    for parts in itertools.product(*lists):
        sets = {part.numa for part in parts if part.numa}
        if common := everywhere.intersection(*sets):
            results.append(Hint(common, len(sets) <= 1 and all(part.preferred for part in parts)))
    preferred = [hint for hint in results if hint.preferred]
    if not preferred and policy != "best-effort":
        return Hint(REFUSED, False)
    results = preferred or results or [Hint(everywhere, False)]
    widths = {len(hint.numa) for hint in results}
    narrow_enough = [] if preferred else [width for width in widths if width <= target]
    width = max(narrow_enough, default=min(widths))

    def order(hint):
        pairs = itertools.product(hint.numa if distances and not single else (), repeat=2)
        return sum(distances[a][b] for a, b in pairs), sum(2**node for node in hint.numa)

    best = min((hint for hint in results if len(hint.numa) == width), key=order)
    return Hint(None, True) if single and best.numa == everywhere else best


@st.composite
def cases(draw):
    nodes = draw(st.sampled_from([[0], [0, 1], [0, 1, 2, 3], [0, 2, 3, 5, 8]]))
    hint = st.builds(Hint, st.frozensets(st.sampled_from(nodes), min_size=1), st.booleans())
    offers = draw(st.lists(st.none() | st.lists(hint, max_size=7), max_size=4))
    row = st.fixed_dictionaries(dict.fromkeys(nodes, st.integers(10, 12)))
    return nodes, offers, draw(st.none() | st.fixed_dictionaries(dict.fromkeys(nodes, row)))


@settings(max_examples=400)
@given(cases())
def test_the_result_is_that_of_trying_every_combination(case):
    for policy in POLICIES:
        assert outcome(policy, *case) == by_every_combination(policy, *case)
