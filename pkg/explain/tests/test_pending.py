import pytest

from kubeletkit.explain import Snapshot, explain_claim

from .objects import (
    ask,
    claim,
    cluster,
    container,
    device,
    holding,
    obj,
    offer,
    part,
    pod,
    waiting,
    why,
)

MATCH = [{"matchAttribute": "gpu.io/numa"}]
DISTINCT = [{"distinctAttribute": "gpu.io/numa"}]
RULE = obj("r", {"deviceSelector": {"pool": "n"}, "taint": {"key": "k", "effect": "NoExecute"}})
ONE = [offer("n", device("a"))]


def link(policy=None):
    capacity = {"speed": {"value": "10G", "requestPolicy": policy}}
    return [offer("n", device("link", {"allowMultipleAllocations": True, "capacity": capacity}))]


def speed(amount, **fields):
    return ask(capacity={"requests": {"speed": amount}}, **fields)


def test_a_thousand_nodes_take_six_lines_with_the_nearest_first():
    nodes = [f"n{n}" for n in range(1000)]
    slices = [offer(node, *(device(f"g{n}") for n in range(4))) for node in nodes]
    held = [holding(n, "g0", "g1", "g2", *["g3"] * (n != "n500")) for n in nodes]
    _, text = why(waiting(), cluster(slices, claim(ask(count=2)), *held))
    first, nearest, _, _, rest, fix = text.splitlines()
    assert first == (
        "pod ns/p is pending: request r0 of claim claim needs 2 devices on one node; "
        "of 4000 matching, 3999 are in use"
    )
    assert nearest.startswith(
        "  n500: 1 of 4 available, 2 needed: g0 is held by claim ns/of-n500 (pod"
    )
    assert (rest, fix[:4]) == ("  997 other nodes: 997 in use", "Fix:")


@pytest.mark.parametrize(
    ("snapshot", "cause", "words"),
    [
        (cluster(ONE, claim(ask(count=33))), "TooManyDevices", "more than the 32"),
        (cluster(ONE, claim(ask(newField=1))), "CannotTell", "sets newField"),
        (cluster(ONE, claim(ask('url("a") == 1'))), "CannotTell", "stops at: url()"),
        (cluster(ONE, claim(ask()), classes=None), "CannotTell", "DeviceClasses could not be read"),
        (Snapshot(), "CannotTell", "its claim claim could not be read"),
        (cluster(ONE, claim(ask()), unread=["x"]), "CannotTell", "not everything could be read"),
        (cluster(ONE, claim(ask())), "StateChanged", "available on n now"),
        (cluster(ONE, claim(ask(adminAccess=True)), holding("n", "a")), "StateChanged", "on n"),
        (cluster(ONE, claim(ask()), holding("n", "a", adminAccess=True)), "StateChanged", "on n"),
        (
            cluster([offer("n", device("a"), slices=2)], claim(ask())),
            "IncompletePool",
            "1 of its 2",
        ),
        (
            cluster([offer("n", device("a"), slices=2)], claim(ask(count=2)), minor=34),
            "IncompletePool",
            "2 needed: pool n of gpu.io has 1 of its 2",
        ),
        (cluster([offer("n", slices=2)], claim(ask())), "NoDriver", "may be missing: pool n of"),
        (cluster([offer("n", part("a", "1"))], claim(ask())), "InvalidPool", "lacks the counter"),
        (cluster(ONE, claim(ask()), nodes=[obj("m")]), "NoDriver", "published for n"),
        (
            cluster([offer("n", part("a", "3"), part("b", "2"), counter="4")], claim(ask(count=2))),
            "Counter",
            "a needs 3 of card/memory, with 4 left; b needs 2",
        ),
        (cluster(link(), claim(speed("6G"), speed("5G"))), "Capacity", "r1 needs 5G of speed"),
        (
            cluster(link({"validValues": ["1G", "2G"]}), claim(speed("3G"))),
            "Capacity",
            "at most 2G of speed, 3G needed",
        ),
        (
            cluster(
                link({"validRange": {"min": "1G", "step": "3G"}}),
                claim(speed("2G")),
                holding("n", "link", shareID="s", consumedCapacity={"speed": "7G"}),
            ),
            "Capacity",
            "give 4G of speed, and has 3G of 10G left beside claim ns/of-n",
        ),
        (cluster(ONE, claim(ask()), taint_rules=[RULE]), "Taint", "k:NoExecute from a DeviceTaint"),
        (cluster(ONE, claim(speed("1G"))), "Capacity", "has no capacity speed"),
        (cluster(ONE, claim(ask(), constraints=MATCH)), "Constraint", "numa is missing"),
    ],
)
def test_it_names_the_cause(snapshot, cause, words):
    found, text = why(waiting(), snapshot)
    assert (found, words in text) == (cause, True), text


def test_a_later_request_makes_an_earlier_one_choose_again():
    slices = [offer("n", device("a", numa=0), device("b", numa=1), device("c", numa=1))]
    wanted = claim(ask(), ask('device.attributes["gpu.io"].numa >= 0'), constraints=MATCH)
    assert why(waiting(None), cluster(slices, wanted))[0] == "None"


@pytest.mark.parametrize(("rule", "cause"), [(MATCH, "None"), (DISTINCT, "Constraint")])
def test_lists_meet_a_constraint_by_what_they_have_in_common(rule, cause):
    slices = [offer("n", device("a", numa=[0, 1]), device("b", numa=1))]
    assert why(waiting(None), cluster(slices, claim(ask(), ask(), constraints=rule)))[0] == cause


def test_devices_that_are_alike_are_not_tried_in_every_order():
    slices = [offer("n", *(device(f"g{n}") for n in range(30)))]
    cause, text = why(waiting(), cluster(slices, claim(ask(count=15), ask(count=16))))
    assert (cause, "compete" in text) == ("TooFewDevices", True)


def test_it_gives_up_on_a_search_that_is_too_long():
    slices = [offer("n", *(part(f"g{n}", str(100 + n)) for n in range(30)), counter="1500")]
    cause, text = why(waiting(), cluster(slices, claim(ask(count=15))))
    assert (cause, "too many ways" in text) == ("CannotTell", True)


def test_an_error_beside_a_fit_is_settled_by_the_scheduler():
    slices = [offer("n", device("a", numa=0)), offer("m", device("a"))]
    snapshot = cluster(slices, claim(ask('device.attributes["gpu.io"].numa == 0')))
    assert why(waiting(None), snapshot)[0] == "CannotTell"
    cause, text = why(waiting("CEL runtime error", "SchedulerError"), snapshot)
    assert (cause, "such as gpu.io/m/a" in text) == ("SelectorError", True)


def test_devices_on_the_network_count_on_the_nodes_that_reach_them():
    rack = {"key": "rack", "operator": "In", "values": ["1"]}
    selector = {"nodeSelectorTerms": [{"matchExpressions": [rack]}]}
    slices = [
        *ONE,
        offer("m", device("a")),
        offer("net", device("b"), nodeName="", nodeSelector=selector),
    ]
    nodes = [obj("n"), obj("m", labels={"rack": "1"})]
    _, text = why(waiting(None), cluster(slices, claim(ask(count=2)), nodes=nodes))
    assert "its devices are available on m, and" in text


def test_a_cordoned_node_with_a_free_device_is_mentioned():
    nodes = [obj("n"), obj("m", {"unschedulable": True})]
    snapshot = cluster(
        [*ONE, offer("m", device("a"))], claim(ask()), holding("n", "a"), nodes=nodes
    )
    cause, text = why(waiting(), snapshot)
    assert (cause, "m has the devices, but is cordoned" in text) == ("InUse", True)


def test_an_allocated_claim_ties_the_pod_to_its_node():
    shared = holding("m", "a", name="claim")
    field = {"key": "metadata.name", "operator": "In", "values": ["m"]}
    shared["status"]["allocation"]["nodeSelector"] = {
        "nodeSelectorTerms": [{"matchFields": [field]}]
    }
    cause, text = why(waiting(), cluster(ONE, shared))
    assert (cause, "where claim claim is already allocated" in text) == ("NodeExcluded", True)


def test_a_failed_binding_condition_is_quoted():
    held = holding(
        "n", "a", name="claim", bindingConditions=["Up"], bindingFailureConditions=["No"]
    )
    failed = [{"type": "No", "status": "True", "message": "no cable"}]
    held["status"]["devices"] = [
        {"driver": "gpu.io", "pool": "n", "device": "a", "conditions": failed}
    ]
    cause, text = why(waiting(None), cluster(ONE, held))
    assert (cause, "binding failure No\n  no cable" in text) == ("BindingCondition", True)


def test_a_claim_that_the_controller_cannot_make():
    subject = waiting(None, resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": "t"}])
    event = {"reason": "FailedResourceClaimCreation", "message": "exceeded quota"}
    cause, text = why(subject, Snapshot(templates=[obj("t")], events=[event]))
    assert (cause, "exceeded quota" in text) == ("NoClaim", True)


def test_a_node_with_a_plugin_serves_an_extended_resource_without_dra():
    subject = pod("p", container(gpu="1"), status={"phase": "Pending"})
    classes = [obj("gpu", {"extendedResourceName": "example.com/gpu"})]
    nodes = [obj("n", status={"allocatable": {"example.com/gpu": "1"}})]
    assert why(subject, cluster([], nodes=nodes, classes=classes, pods=[]))[0] == "None"
    user = pod("user", container(gpu="1"), nodeName="n")
    cause, text = why(subject, cluster([], nodes=nodes, classes=classes, pods=[user]))
    assert (cause, "held by ns/user (1)" in text) == ("InUse", True)


def test_a_mistyped_resource_is_shown_beside_those_on_offer():
    nodes = [obj("n", status={"capacity": {"example.com/gpus": "1"}})]
    cause, text = why(pod("p", container(gpu="1")), cluster([], nodes=nodes))
    assert (cause, "nodes offer: example.com/gpus" in text) == ("NoDriver", True)


def test_a_pod_without_devices_gets_the_schedulers_words():
    cause, text = why(waiting("1 Insufficient cpu. preemption: no", resourceClaims=[]))
    first = "pod ns/p is pending: the scheduler says: 1 Insufficient cpu."
    assert (cause, text.splitlines()[0]) == ("Other", first)


@pytest.mark.parametrize("spec", [{}, {"resourceClaims": []}])
def test_a_pod_that_was_never_judged_points_at_the_scheduler(spec):
    _, text = why(waiting(None, **spec), cluster(ONE, claim(ask())))
    assert "has not judged it yet\nFix: if this lasts, check that the scheduler runs" in text


def test_a_search_that_the_scheduler_gave_up_is_no_change_of_state():
    said = "0/1 nodes are available: 1 timed out trying to allocate devices."
    cause, text = why(waiting(said), cluster(ONE, claim(ask())))
    assert (cause, "filterTimeout" in text) == ("Other", True)


def test_a_selector_that_fails_on_some_devices_shows_the_values_of_the_others():
    slices = [offer("n", device("whole"), device("a", slices=3), device("b", slices=3))]
    cause, text = why(
        waiting(), cluster(slices, claim(ask('device.attributes["gpu.io"].slices == 1')))
    )
    assert cause == "SelectorError"
    assert "gpu.io/slices is 3 (2 devices), missing (1 device)" in text


def test_a_claim_without_a_pod_says_whether_it_would_fit():
    wanted = claim(ask())
    assert explain_claim(wanted, cluster(ONE, pods=[])).finding.cause == "NoConsumer"
    assert explain_claim(wanted, cluster(ONE, holding("n", "a"), pods=[])).finding.cause == "InUse"
    assert str(explain_claim(holding("n", "a"), Snapshot())) == (
        "claim ns/of-n is allocated: it has gpu.io/n/a, and is reserved for pod on-n"
    )
