import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.dra.controller import Gates
from kubeletkit.dra.controller._reconcile import (
    Create,
    Delete,
    Record,
    Release,
    Report,
    Reserve,
    Unprotect,
    next_step,
)
from kubeletkit.dra.controller._world import Key, Kind, World
from kubeletkit.dra.controller.claims import (
    CLAIM_FINALIZER,
    ENTRY_ANNOTATION,
    GROUP_FINALIZER,
    derived_name,
    direct_entry,
    name_prefix,
)

ON, OFF, NO_GROUPS = Gates(True, True), Gates(True, False), Gates()
TEMPLATED = {"name": "gpu", "resourceClaimTemplateName": "t"}
DIRECT = {"name": "gpu", "resourceClaimName": "c"}
DELETED = {"deletionTimestamp": "2026-01-01T00:00:00Z"}
FOR_POD = {"resource": "pods", "name": "p", "uid": "p-uid"}
FOR_GROUP = {"apiGroup": "scheduling.k8s.io", "resource": "podgroups", "name": "g", "uid": "g-uid"}
FOR_STRANGER = {"apiGroup": "example.com", "resource": "pods", "name": "x", "uid": "x-uid"}
POD_ABSENT = ((Key(Kind.POD, "ns", "p"), "p-uid"),)
GROUP_ABSENT = ((Key(Kind.GROUP, "ns", "g"), "g-uid"),)
_versions = itertools.count(1)


def thing(kind, name, spec, status, **metadata):
    identity = {"name": name, "namespace": "ns", "uid": f"{name}-uid"}
    metadata = {**identity, "resourceVersion": str(next(_versions)), **metadata}
    return {"kind": kind, "metadata": metadata, "spec": spec, "status": status}


def names(claim_name):
    return [{"name": "gpu", "resourceClaimName": claim_name}]


def pod(entry=TEMPLATED, *, name="p", has="", node="", phase="Pending", group=None, **metadata):
    spec = {"resourceClaims": [entry], "nodeName": node, "schedulingGroup": {"podGroupName": group}}
    status = {"phase": phase, "resourceClaimStatuses": [] if has == "" else names(has)}
    return thing(Kind.POD, name, spec, status, **metadata)


def member(entry=TEMPLATED, **options):
    return pod(entry, group="g", **options)


def group(entry=TEMPLATED, *, has="", **metadata):
    status = {"resourceClaimStatuses": names(has)} if has else {}
    return thing(Kind.GROUP, "g", {"resourceClaims": [entry]}, status, **metadata)


def reference(owner):
    kind, metadata = owner["kind"], owner["metadata"]
    identity = {"name": metadata["name"], "uid": metadata["uid"]}
    return {"apiVersion": kind.api, "kind": kind.title, **identity, "controller": True}


def claim(*reserved, name="c", owner=None, allocated=False, protected=True, **metadata):
    status = {"reservedFor": list(reserved), "allocation": {} if reserved or allocated else None}
    if owner:
        metadata |= {
            "ownerReferences": [reference(owner)],
            "annotations": {ENTRY_ANNOTATION: "gpu"},
        }
    finalizers = [CLAIM_FINALIZER] if protected else []
    return thing(Kind.CLAIM, name, {}, status, finalizers=finalizers, **metadata)


def template(**request):
    metadata = {"labels": {"l": "1"}, "annotations": {"a": "2"}}
    spec = {"devices": {"requests": [{"name": "r", "exactly": request}]}}
    return thing(Kind.TEMPLATE, "t", {"metadata": metadata, "spec": spec}, {})


def world_of(*objects):
    world = World()
    for obj in objects:
        world.update(obj["kind"], None, obj)
    return world


def key(obj):
    return obj["kind"].key(obj)


def decide(subject, *others, gates=ON):
    return next_step(world_of(subject, *others).view(key(subject)), gates)


def created(step):
    assert isinstance(step, Create)
    return step.claim["metadata"]["name"]


FREE = claim(allocated=True)
PODS_OWN, GROUPS_OWN = claim(owner=pod(), allocated=True), claim(owner=group(), allocated=True)
REWRITTEN = direct_entry(group(), TEMPLATED)
DERIVED = REWRITTEN["resourceClaimName"]
NO_TEMPLATE = 'resource claim template "t": resourceclaimtemplate.resource.k8s.io "t" not found'
DISABLED = "claim gpu is a PodGroup claim but the DRAWorkloadResourceClaims feature is disabled"

# The subject comes first.
STEPS = {
    "a claim that is already the pod's is adopted": (ON, [pod(), PODS_OWN], Record(names("c"))),
    "a recorded claim is left alone": (ON, [pod(has="c"), PODS_OWN, template()], None),
    "an entry that needs no claim gets none": (ON, [pod(has=None), template()], None),
    "a missing template is reported": (ON, [pod()], Report("gpu", NO_TEMPLATE)),
    "a deleted pod gets no claim": (ON, [pod(node="n", **DELETED), template()], None),
    "a finished pod gets no claim": (ON, [pod(phase="Failed"), template()], None),
    "admin access needs its gate": (
        Gates(admin_access=False),
        [pod(), template(adminAccess=True)],
        Report("gpu", "admin access is requested, but the feature is disabled"),
    ),
    "a pod with a node is reserved for": (
        ON,
        [pod(DIRECT, node="n"), FREE],
        Reserve(FREE, FOR_POD),
    ),
    "also in its generated claim": (
        ON,
        [pod(has="c", node="n"), PODS_OWN],
        Reserve(PODS_OWN, FOR_POD),
    ),
    "but only once": (ON, [pod(DIRECT, node="n"), claim(FOR_POD)], None),
    "nothing is allocated": (ON, [pod(DIRECT, node="n"), claim()], None),
    "a pod with no node is the scheduler's": (ON, [pod(DIRECT), FREE], None),
    "a running pod stays": (ON, [claim(FOR_POD), pod(node="n")], None),
    "a terminating pod stays": (ON, [claim(FOR_POD), pod(node="n", **DELETED)], None),
    "an unknown consumer stays": (ON, [claim(FOR_STRANGER)], None),
    "a pod that is gone is dropped": (ON, [claim(FOR_POD)], Release([], True, POD_ABSENT)),
    "a replaced pod is dropped": (
        ON,
        [claim(FOR_POD), pod(uid="2")],
        Release([], True, POD_ABSENT),
    ),
    "a finished pod is dropped": (ON, [claim(FOR_POD), pod(phase="Succeeded")], Release([], True)),
    "a pod deleted unscheduled is dropped": (
        ON,
        [claim(FOR_POD), pod(**DELETED)],
        Release([], True),
    ),
    "another consumer keeps the allocation": (
        ON,
        [claim(FOR_POD, FOR_STRANGER)],
        Release([FOR_STRANGER], False, POD_ABSENT),
    ),
    "an allocation that is not the scheduler's stays": (
        ON,
        [claim(FOR_POD, protected=False)],
        Release([], False, POD_ABSENT),
    ),
    "a claim that is being allocated keeps its finalizer": (ON, [claim()], None),
    "a claim that was never reserved keeps its allocation": (ON, [FREE], None),
    "a deleted claim is deallocated": (ON, [claim(allocated=True, **DELETED)], Release([], True)),
    "and then let go": (ON, [claim(**DELETED)], Unprotect(CLAIM_FINALIZER)),
    "but not while it is in use": (ON, [claim(FOR_POD, **DELETED), pod(node="n")], None),
    "a finished pod's claim is deleted": (ON, [claim(owner=pod()), pod(phase="Failed")], Delete()),
    "a replaced pod's claim is deleted": (
        ON,
        [claim(owner=pod()), pod(uid="2")],
        Delete(POD_ABSENT),
    ),
    "a waiting pod's claim is not": (ON, [claim(owner=pod()), pod()], None),
    "a gone pod's claim is the collector's": (ON, [claim(owner=pod())], None),
    "a group records its claim": (ON, [group(), GROUPS_OWN], Record(names("c"))),
    "a group's missing template is reported": (ON, [group()], Report("gpu", NO_TEMPLATE)),
    "a member waits for its group's claim": (ON, [member(), group(), template()], None),
    "a member is told its group's claim": (
        ON,
        [member(), group(has="c"), GROUPS_OWN],
        Record(names("c")),
    ),
    "also when it names that claim": (
        ON,
        [member(REWRITTEN), group(has=DERIVED), claim(name=DERIVED, owner=group())],
        Record(names(DERIVED)),
    ),
    "a member of no known group gets nothing": (
        ON,
        [member(), template()],
        Report("gpu", 'podgroup.scheduling.k8s.io "g" not found'),
    ),
    "a member with a node reserves for its group": (
        ON,
        [member(has="c", node="n"), group(has="c"), GROUPS_OWN],
        Reserve(GROUPS_OWN, FOR_GROUP),
    ),
    "also a claim that the group names": (
        ON,
        [member(DIRECT, node="n"), group(DIRECT), FREE],
        Reserve(FREE, FOR_GROUP),
    ),
    "a claim that it does not share is reserved for the member": (
        ON,
        [member(DIRECT, node="n"), group(), FREE],
        Reserve(FREE, FOR_POD),
    ),
    "a second member adds nothing": (
        ON,
        [member(DIRECT, node="n"), group(DIRECT), claim(FOR_GROUP)],
        None,
    ),
    "a group with no members keeps its claim": (ON, [claim(FOR_GROUP), group()], None),
    "a gone group is dropped": (ON, [claim(FOR_GROUP)], Release([], True, GROUP_ABSENT)),
    "a replaced group is dropped": (
        ON,
        [claim(FOR_GROUP), group(uid="2")],
        Release([], True, GROUP_ABSENT),
    ),
    "a member protects a deleted group": (
        ON,
        [group(finalizers=[GROUP_FINALIZER], **DELETED), member(), template()],
        None,
    ),
    "a finished member does not": (
        OFF,
        [group(finalizers=[GROUP_FINALIZER], **DELETED), member(phase="Succeeded")],
        Unprotect(GROUP_FINALIZER),
    ),
    "off: a group gets no claim": (OFF, [group(), template()], None),
    "off: a gone group keeps its reservation": (OFF, [claim(FOR_GROUP)], None),
    "off: a new member gets no claim": (
        OFF,
        [member(), group(has="c"), GROUPS_OWN, template()],
        Report("gpu", DISABLED),
    ),
    "off: an old member is left as it is": (
        OFF,
        [member(has="c", node="n"), group(has="c"), GROUPS_OWN, template()],
        None,
    ),
    "without groups a member is given up on": (
        NO_GROUPS,
        [member(), template()],
        Report("gpu", "Pod is a member of PodGroup g but GenericWorkload feature is disabled"),
    ),
}


@pytest.mark.parametrize("behaviour", STEPS)
def test_the_next_step(behaviour):
    gates, objects, step = STEPS[behaviour]
    assert decide(*objects, gates=gates) == step


@pytest.mark.parametrize("owner", [pod(), group()], ids=["pod", "group"])
def test_a_new_claim_has_the_templates_content_and_one_owner(owner):
    step = decide(owner, template())
    prefix = f"{owner['metadata']['name']}-gpu-"
    assert re.fullmatch(prefix + "[a-z0-9]{5}", created(step))
    assert step.claim == {
        "metadata": {
            "name": created(step),
            "generateName": prefix,
            "labels": {"l": "1"},
            "annotations": {"a": "2", ENTRY_ANNOTATION: "gpu"},
            "ownerReferences": [reference(owner)],
        },
        "spec": template()["spec"]["spec"],
    }


@pytest.mark.parametrize("change", [{"name": "other"}, {"resourceClaimTemplateName": "other"}])
def test_an_entry_that_differs_from_the_groups_is_the_pods_own(change):
    step = decide(member(), group(TEMPLATED | change), template())
    assert step.claim["metadata"]["ownerReferences"] == [reference(pod())]


def test_a_repeated_create_cannot_make_a_second_claim():
    assert created(decide(pod(), template())) == created(decide(pod(), template()))
    assert created(decide(pod(), template())) != created(decide(pod(uid="2"), template()))


def test_a_claim_that_vanished_or_changed_owner_is_made_again_under_another_name():
    first = created(decide(pod(), template()))
    assert created(decide(pod(has=first), template())) != first
    taken = claim(name=first, owner=pod(uid="2"))
    assert created(decide(pod(has=first), taken, template())) != first
    assert created(decide(pod(), taken, template())) != first


def test_a_groups_claim_comes_back_under_the_name_that_its_members_carry():
    assert created(decide(group(has=DERIVED), template())) == DERIVED


def test_a_long_name_is_cut_in_proportion():
    assert name_prefix("p" * 50, "e" * 5) == "p" * 50 + "-eeeee-"
    assert name_prefix("p" * 80, "e" * 32) == "p" * 40 + "-" + "e" * 16
    assert name_prefix("p", "e" * 63) == "p-" + "e" * 54


@given(st.lists(st.text("ab", min_size=1, max_size=9), min_size=1, max_size=25), st.integers(1, 63))
def test_every_derived_name_is_valid_and_short(labels, length):
    derived = derived_name(pod(name=".".join(labels)), {"name": "e" * length})
    word = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
    assert re.fullmatch(rf"{word}(\.{word})*", derived)
    assert len(derived) <= 63


@pytest.mark.parametrize(
    ("subject", "others", "old", "new"),
    [
        (pod(), [], None, template()),
        (pod(), [template()], None, PODS_OWN),
        (pod(has="c"), [], PODS_OWN, None),
        (pod(DIRECT, node="n"), [], claim(), FREE),
        (pod(DIRECT, node="n"), [], claim(FOR_POD), FREE),
        (member(), [GROUPS_OWN], group(), group(has="c")),
        (member(DIRECT, node="n"), [group(DIRECT)], claim(FOR_GROUP), FREE),
        (claim(FOR_POD), [], pod(node="n"), None),
        (claim(FOR_POD), [], pod(node="n"), pod(node="n", phase="Failed")),
        (claim(FOR_GROUP), [], group(), None),
        (group(finalizers=[GROUP_FINALIZER], **DELETED), [], member(), member(phase="Failed")),
    ],
)
def test_a_change_that_alters_a_decision_wakes_its_subject(subject, others, old, new):
    world = world_of(subject, *others, *filter(None, [old]))
    before = next_step(world.view(key(subject)), ON)
    assert key(subject) in world.update((old or new)["kind"], old, new)
    assert next_step(world.view(key(subject)), ON) != before


def test_one_more_user_of_a_claim_wakes_none_of_the_others():
    pods = [member(DIRECT, name=f"p{n}", node="n") for n in range(200)]
    reserved = [{"resource": "pods", "name": f"p{n}", "uid": f"p{n}-uid"} for n in range(200)]
    shared = claim(*reserved)
    world = world_of(shared, group(), *pods)
    assert not any(next_step(world.view(key(each)), ON) for each in (shared, *pods))
    newcomer = member(DIRECT, node="n")
    assert world.update(Kind.POD, None, newcomer) == {key(newcomer), key(group())}
    assert world.update(Kind.CLAIM, shared, claim(*reserved, FOR_POD)) == {key(shared)}


def test_nothing_is_remembered_of_what_is_gone():
    objects = [member(has="c", node="n"), group(has="c"), claim(FOR_GROUP, owner=group())]
    world = world_of(*objects)
    for obj in objects:
        next_step(world.view(key(obj)), ON)
    for obj in objects:
        for woken in world.update(obj["kind"], obj, None):
            next_step(world.view(woken), ON)
    assert not any(map(len, vars(world).values()))


@pytest.mark.parametrize("phase", ["Succeeded", "Failed"])
def test_the_claim_for_extended_resources_goes_when_its_pod_has_ended(phase):
    def holder(phase):
        status = {"phase": phase, "extendedResourceClaimStatus": {"resourceClaimName": "c"}}
        return thing(Kind.POD, "p", {"nodeName": "n"}, status)

    running, ended = holder("Running"), holder(phase)
    owned = {"ownerReferences": [reference(running)]}
    world = world_of(running, held := claim(FOR_POD, **owned))
    assert next_step(world.view(key(held)), ON) is None
    assert key(held) in world.update(Kind.POD, running, ended)
    assert decide(held, ended) == Release([], deallocate=True)
    assert decide(claim(protected=False, **owned), ended) == Delete()
