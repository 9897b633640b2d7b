import contextlib
import ssl
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.cluster import _pki
from kubeletkit.cluster._component import Undone
from kubeletkit.cluster._folder import Folder
from kubeletkit.cluster._plan import plan
from kubeletkit.core import UsageError
from kubeletkit.podgroups import admission, server, translate
from kubeletkit.podgroups.names import API, STORED_API

from .fakes import make_setup

GROUPS = {"GenericWorkload": True}
GROUP_CLAIMS = {**GROUPS, "DRAWorkloadResourceClaims": True}
ENTRY = {"name": "gpu", "resourceClaimTemplateName": "t"}
GROUP = {
    "kind": "PodGroup",
    "metadata": {"name": "g", "uid": "g-uid"},
    "spec": {"resourceClaims": [ENTRY]},
}
FOR_GROUP = {"apiGroup": "scheduling.k8s.io", "resource": "podgroups", "name": "g", "uid": "g-uid"}


def planned(gates=None, **options):
    return plan(make_setup(Path("/state"), feature_gates=gates or {}, **options))


def test_the_layer_runs_only_where_groups_are_wanted_and_not_native():
    assert "podgroups" in planned(GROUPS)
    assert "podgroups" not in planned()
    assert "podgroups" not in planned(GROUPS, version="1.37.0")


def test_switching_it_off_withdraws_what_would_block_pods_and_namespaces():
    def withdrawn(components):
        conditions = components["controller-manager"].after
        return [each.path.split("/")[-2] for each in conditions if isinstance(each, Undone)]

    assert withdrawn(planned())[:2] == ["mutatingwebhookconfigurations", "apiservices"]
    assert not withdrawn(planned(GROUPS))
    assert not withdrawn(planned(version="1.37.0")), "that APIService is the API server's own"


def test_the_claims_gate_restarts_only_what_acts_on_it():
    before, after = planned(GROUPS), planned(GROUP_CLAIMS)
    changed = {name for name in after if before[name] != after[name]}
    assert changed == {"node", "claim-controller", "podgroups"}


@pytest.mark.parametrize(("node", "ours"), [("builtin", True), ("kubelet", False), (None, False)])
def test_exactly_one_claim_controller_runs(node, ours):
    components = planned(node=node)
    upstreams = "resourceclaim-controller" in " ".join(components["controller-manager"].command)
    assert ("claim-controller" in components, upstreams) == (ours, not ours)


async def test_only_the_api_servers_certificate_is_served(tmp_path, monkeypatch):
    folder, calls = Folder(tmp_path), []
    folder.pki.mkdir()
    _pki.create(folder, "https://127.0.0.1:1")

    async def handle(request):
        calls.append(request)
        return web.Response()

    async def status(identity):
        tls = ssl.create_default_context(cafile=folder.pki / "ca.crt")
        if identity:
            tls.load_cert_chain(folder.pki / f"{identity}.crt", folder.pki / f"{identity}.key")
        async with (
            aiohttp.ClientSession(headers={"X-Remote-User": "kubeletkit-admin"}) as session,
            session.get(f"https://127.0.0.1:{port}/", ssl=tls) as answer,
        ):
            return answer.status

    async with server.serve(folder.pki, 0, [web.get("/", handle)]) as port:
        for identity in (None, "node", "admin"):
            with pytest.raises(aiohttp.ClientConnectionError):
                await status(identity)
        with monkeypatch.context() as changed:
            changed.setattr(server, "_CALLER", (("commonName", "another-proxy"),))
            assert await status("front-proxy-client") == 401
        assert not calls
        assert await status("front-proxy-client") == 200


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
