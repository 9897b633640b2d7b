import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.core import Quantity, UsageError
from kubeletkit.resize import resized
from kubeletkit.resize.changes import parse_amounts, strategic_patch

from .fakes import container, pod


@pytest.mark.parametrize(
    ("before", "asked", "after"),
    [
        ("1", "500m", "500m"),
        ("1/1000m", 0.5, "500m"),
        ("1/2", Quantity("500m"), "500m/2"),
        ("1/", "2", "2/"),
        (None, "2", "2/"),
        ("1", "/2", "1/2"),
        ("1", "500m/", "500m/1"),
        ("1", "2/3", "2/3"),
    ],
)
def test_one_amount_moves_the_limit_only_where_it_equalled_the_request(before, asked, after):
    original = pod(container(cpu=before))
    untouched = copy.deepcopy(original)
    assert resized(original, cpu=asked) == pod(container(cpu=after))
    assert original == untouched


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"memory": "512m"}, r"0\.512 bytes.*did you mean 512Mi\?"),
        ({"memory": "1Gi/2000m"}, "did you mean 2000Mi"),
        ({"memory": "1gb"}, "did you mean 1Gi or 1G"),
        ({"memory": "Gi"}, "has no number"),
        ({"cpu": "500M"}, "did you mean 500m"),
        ({"memory": "128"}, r"128 bytes.*did you mean 128Mi\?"),
        ({"memory": 4096}, r"did you mean 4096Mi\?"),
        ({"memory": "1.5"}, "did you mean 1.5Gi or 1.5Mi"),
        ({"memory": "1/2Gi"}, "did you mean 1Gi"),
        ({"memory": "/256"}, "did you mean 256Mi"),
        ({"memory": "5e2"}, "500 bytes: give a unit"),
        ({"memory": "+1Gi"}, "would set 1Gi, not add it"),
        ({"cpu": "+100m"}, "would set 100m, not add it"),
        ({"cpu": "1/+1"}, "the present one plus 1"),
        ({"cpu": "1Gi"}, r"did you mean 1\? Or was 1Gi meant for memory"),
        ({"cpu": "2G"}, r"did you mean 2\?"),
        ({"cpu": "250Mi"}, "did you mean 250m"),
        ({"cpu": "0.5m"}, r"did you mean 0.5\?"),
        ({"cpu": "500n"}, "did you mean 500m"),
        ({"cpu": "0.0001"}, "less than 1m"),
        ({"cpu": "-1"}, "is negative"),
        ({"cpu": "1/2/3"}, "REQUEST/LIMIT"),
        ({"cpu": "/"}, "REQUEST/LIMIT"),
        ({"cpu": ""}, "REQUEST/LIMIT"),
        ({"container": "nope", "cpu": "1"}, "no container 'nope': choose one of c1"),
    ],
)
def test_a_slip_is_refused_with_advice(change, advice):
    with pytest.raises(UsageError, match=advice):
        resized(pod(container()), **change)


@pytest.mark.parametrize(
    ("resource", "amount"),
    [("memory", a) for a in (0, 2**27, "129e6", "129M", "512Ki", Quantity("1.1Gi"))]
    + [("cpu", a) for a in (0, "1m", 0.001, 96, "123456789n", "250.5m")],
)
def test_what_a_program_would_write_is_no_slip(resource, amount):
    assert parse_amounts(resource, amount) == {"requests": Quantity(amount)}


def test_of_several_containers_one_must_be_named_or_be_the_default():
    two = pod(container("a"), container("b"))
    with pytest.raises(UsageError, match="choose one of a, b"):
        resized(two, cpu="1")
    two["metadata"]["annotations"] = {"kubectl.kubernetes.io/default-container": "b"}
    assert resized(two, cpu="1")["spec"]["containers"] == [container("a"), container("b", "1/")]


def test_a_patch_holds_only_the_difference_and_keeps_the_order():
    before = pod(container("a", "1"), container("b", "1/2", "1Mi/"))
    after = pod(container("a", "1"), container("b", "1/3"))
    assert strategic_patch(before, after)["spec"] == {
        "$setElementOrder/containers": [{"name": "a"}, {"name": "b"}],
        "containers": [
            {"name": "b", "resources": {"requests": {"memory": None}, "limits": {"cpu": "3"}}}
        ],
    }


@given(st.sampled_from(["cpu", "memory"]), st.text() | st.text("0123456789/.mMiGe- "))
def test_any_text_gives_amounts_or_a_usage_error(resource, text):
    try:
        amounts = parse_amounts(resource, text)
    except UsageError:
        return
    assert min(amounts.values()) >= Quantity(0)
