import pytest

from kubeletkit.internal.model import pod_limits, pod_requests, qos_class, quantities, shortage
from kubeletkit.internal.model.hints import Hint, numa_hints


def container(requests=None, limits=None, **fields):
    return {"resources": {"requests": requests, "limits": limits}, **fields}


def cpu(amount, **fields):
    return container({"cpu": amount}, **fields)


def pod(*containers, init=(), **spec):
    return {"spec": {"containers": list(containers), "initContainers": list(init), **spec}}


SIDECAR = cpu("1", restartPolicy="Always")
BOTH = {"cpu": "1", "memory": "1Gi"}


@pytest.mark.parametrize(
    ("subject", "expected"),
    [
        (pod(cpu("1"), cpu("500m")), "1500m"),
        (pod(container(limits={"cpu": "2"})), "2"),
        (pod(cpu("1"), init=[cpu("3"), cpu("2")]), "3"),
        (pod(cpu("1"), init=[SIDECAR]), "2"),
        (pod(cpu("1"), init=[SIDECAR, cpu("3")]), "4"),
        (pod(cpu("1"), init=[cpu("3"), SIDECAR]), "3"),
        (pod(cpu("1"), resources={"requests": {"cpu": "5"}}, overhead={"cpu": "1"}), "6"),
    ],
)
def test_a_pod_is_charged_its_peak(subject, expected):
    assert str(pod_requests(subject)["cpu"]) == expected


def test_overhead_is_added_only_to_limits_that_exist():
    subject = pod(container(limits={"cpu": "1"}), overhead=BOTH)
    assert pod_limits(subject) == quantities({"cpu": "2"})


@pytest.mark.parametrize(
    ("subject", "expected"),
    [
        (pod(container()), "BestEffort"),
        (pod(cpu("0"), container(limits={"a.b/c": 1})), "BestEffort"),
        (pod(container(limits=BOTH)), "Guaranteed"),
        (pod(container(BOTH, {"cpu": "1000m", "memory": "1024Mi"})), "Guaranteed"),
        (pod(container(limits=BOTH), init=[container()]), "Burstable"),
        (pod(container(limits={"cpu": "1"})), "Burstable"),
        (pod(container(), resources={"requests": BOTH, "limits": BOTH}), "Guaranteed"),
    ],
)
def test_qos_class(subject, expected):
    assert qos_class(subject) == expected


def test_a_shortage_is_worded_as_the_kubelet_does():
    short = shortage(*(quantities({"cpu": amount}) for amount in ("2", "100m", "2")))
    assert (short.reason, short.message) == (
        "OutOfcpu",
        "Node didn't have enough resource: cpu, requested: 2000, used: 100, capacity: 2000",
    )


def test_an_extended_resource_counts_only_once_the_node_lists_it():
    asked = quantities({"a.b/c": 1})
    assert shortage(asked, {}, {}) is None
    assert shortage(asked, {}, quantities({"a.b/c": 0})).reason == "OutOfa.b/c"


def test_a_hint_is_preferred_only_if_an_empty_machine_could_do_no_better():
    hints = numa_hints([0, 1], fits_when_empty=lambda _: True, fits_now=lambda nodes: 1 in nodes)
    assert hints == [Hint(frozenset({1}), True), Hint(frozenset({0, 1}), False)]
