import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.core import UsageError
from kubeletkit.podgroups import admission, translate
from kubeletkit.podgroups.names import API, STORED_API

ENTRY = {"name": "gpu", "resourceClaimTemplateName": "t"}
GROUP = {
    "kind": "PodGroup",
    "metadata": {"name": "g", "uid": "g-uid"},
    "spec": {"resourceClaims": [ENTRY]},
}
FOR_GROUP = {"apiGroup": "scheduling.k8s.io", "resource": "podgroups", "name": "g", "uid": "g-uid"}


def test_only_an_objects_own_version_is_translated():
    def obj(api):
        metadata = {
            "annotations": {"note": STORED_API},
            "ownerReferences": [{"apiVersion": API}],
            "managedFields": [{"apiVersion": api}],
        }
        return {"apiVersion": api, "metadata": metadata}

    assert translate.inward(obj(API)) == obj(STORED_API)
    for wrap in (
        lambda api: {"apiVersion": api, "items": [obj(api)]},
        lambda api: {"type": "ADDED", "object": obj(api)},
        lambda api: {"kind": "Table", "rows": [{"object": obj(api)}]},
    ):
        assert translate.outward(wrap(STORED_API)) == wrap(API)


CURRENT = {
    "metadata": {"finalizers": ["a"]},
    "status": {"conditions": [{"type": "A", "status": "True", "reason": "r"}]},
}


@pytest.mark.parametrize(
    ("section", "strategic", "merge"),
    [
        ("metadata", {"finalizers": ["b", "a"]}, {"finalizers": ["a", "b"]}),
        ("metadata", {"$deleteFromPrimitiveList/finalizers": ["a"]}, {"finalizers": []}),
        ("metadata", {"$setElementOrder/finalizers": ["a"]}, {}),
        ("metadata", {"finalizers": None}, {"finalizers": None}),
        ("status", {"conditions": [{"type": "A", "$patch": "delete"}]}, {"conditions": []}),
        (
            "status",
            {"conditions": [{"type": "B"}, {"type": "A", "reason": None}]},
            {"conditions": [{"type": "A", "status": "True"}, {"type": "B"}]},
        ),
    ],
)
def test_a_strategic_patch_merges_lists(section, strategic, merge):
    assert translate.needs_current({section: strategic})
    assert translate.as_merge_patch({section: strategic}, CURRENT) == {section: merge}


KEYS = st.sampled_from(
    [
        *("metadata", "status", "finalizers", "conditions", "type", "managedFields", "apiVersion"),
        *("$patch", "$deleteFromPrimitiveList/finalizers"),
    ]
)
VALUES = st.recursive(
    st.sampled_from([None, 1, "A", "delete"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(st.sampled_from(["metadata", "status"]), st.dictionaries(KEYS, VALUES)))
def test_any_patch_is_translated_without_directives_or_refused_clearly(patch):
    with contextlib.suppress(UsageError):
        merge = translate.as_merge_patch(patch, CURRENT)
        translate.refuse_directives(merge)
        assert "'$" not in repr(translate.inward(merge))


def member(*entries, **spec):
    labels = {"kubeletkit.dev/pod-group": "g"}
    return {"metadata": {"labels": labels}, "spec": {"resourceClaims": list(entries), **spec}}


def test_only_the_entry_that_a_member_shares_is_rewritten():
    own = {**ENTRY, "name": "own"}
    (change,) = admission.admit_member(member(own, ENTRY), GROUP, group_claims=True)
    assert (change["op"], change["path"]) == ("replace", "/spec/resourceClaims/1")
    assert admission.shares(member(change["value"]), GROUP, change["value"]["resourceClaimName"])
    assert not admission.admit_member(member(own), GROUP, group_claims=False)
    assert not admission.admit_member(member(ENTRY, nodeName="n"), GROUP, group_claims=False)


def test_with_claims_off_a_member_is_held_beside_its_own_gates():
    pod = member(ENTRY, schedulingGates=[{"name": "own"}])
    *_, hold = admission.admit_member(pod, GROUP, group_claims=False)
    assert hold["value"] == [{"name": "own"}, admission.HOLD]


def test_with_claims_off_only_new_claims_are_dropped():
    workload = {**GROUP, "kind": "Workload", "spec": {"podGroupTemplates": [{}, GROUP["spec"]]}}
    dropped = [{"op": "remove", "path": "/spec/podGroupTemplates/1/resourceClaims"}]
    assert admission.admit_stored(workload, None, group_claims=False) == dropped
    assert not admission.admit_stored(workload, None, group_claims=True)
    assert not admission.admit_stored(GROUP, GROUP, group_claims=False)


def test_members_fold_into_one_reservation_and_a_repeat_changes_nothing():
    def claim(*reserved, managers):
        return {"metadata": {"managedFields": managers}, "status": {"reservedFor": list(reserved)}}

    inside, outside = ({"resource": "pods", "name": n, "uid": n} for n in ("in", "out"))
    old = claim(FOR_GROUP, managers=["old"])
    patch = admission.fold(claim(FOR_GROUP, inside, outside, managers=[]), old, {"in": GROUP})
    assert [each["value"] for each in patch] == [[FOR_GROUP, outside]]
    patch = admission.fold(claim(FOR_GROUP, inside, managers=[]), old, {"in": GROUP})
    assert [each["value"] for each in patch] == [[FOR_GROUP], ["old"]]
