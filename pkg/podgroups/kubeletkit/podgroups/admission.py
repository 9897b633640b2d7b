"""The webhooks: what a newer API server and scheduler do for groups, done at admission.

Each decision is a pure function that returns a JSON patch, or raises `Refusal`.
"""

import base64
import json
from collections.abc import Awaitable, Callable, Mapping

from aiohttp import web

from kubeletkit.core import KubeletKitError
from kubeletkit.dra import rules
from kubeletkit.dra.controller import claims as _claims
from kubeletkit.dra.protocol import RESOURCE_API
from kubeletkit.internal.kube import ApiError, Client, url
from kubeletkit.internal.model import Json, uid
from kubeletkit.podgroups.names import STORED_API

Patch = list[Json]

HOLD = {"name": "kubeletkit.dev/group-claims-disabled"}
"""The scheduling gate of a member that was created while group claims were off."""


class Refusal(KubeletKitError):
    """The request is denied, with this message."""


def admit_stored(obj: Json, old: Json | None, *, group_claims: bool) -> Patch:
    """Protects a new PodGroup, and drops claims from a PodGroup or Workload if they are off."""
    patch = []
    finalizers = obj["metadata"].get("finalizers") or []
    if obj["kind"] == "PodGroup" and old is None and _claims.GROUP_FINALIZER not in finalizers:
        patch.append(_set("/metadata/finalizers", [*finalizers, _claims.GROUP_FINALIZER]))
    if not group_claims and not (old and _claim_lists(old)):
        patch += [{"op": "remove", "path": path} for path in _claim_lists(obj)]
    return patch


def _claim_lists(obj: Json) -> list[str]:
    holders = {"/spec": obj.get("spec")}
    match obj:
        case {"spec": {"podGroupTemplates": list(templates)}}:
            holders = {f"/spec/podGroupTemplates/{i}": each for i, each in enumerate(templates)}
    return [
        f"{path}/resourceClaims"
        for path, holder in holders.items()
        if isinstance(holder, dict) and "resourceClaims" in holder
    ]


def admit_member(pod: Json, group: Json | None, *, group_claims: bool) -> Patch:
    """Makes a new member name its group's claims: an old scheduler accepts no group as owner."""
    templated = {
        index: entry
        for index, entry in enumerate(rules.entries(pod))
        if entry.get("resourceClaimTemplateName")
    }
    if not templated or pod["spec"].get("nodeName"):  # No scheduler will see it.
        return []
    if group is None:
        raise Refusal(
            f'PodGroup "{rules.group_name(pod)}" not found: create it before its members, '
            "since this API server needs it to tell which claims they share"
        )
    patch = [
        _set(f"/spec/resourceClaims/{index}", _claims.direct_entry(group, entry))
        for index, entry in templated.items()
        if _claims.shared_entry(group, entry)
    ]
    gates = pod["spec"].get("schedulingGates") or []
    if patch and not group_claims and HOLD not in gates:
        patch.append(_set("/spec/schedulingGates", [*gates, HOLD]))
    return patch


def admit_changed_pod(pod: Json, old: Json, group: Json | None) -> Patch:
    """Keeps a pod in its group, and rewrites its entries again when its manifest is reapplied."""
    if rules.group_name(pod) != rules.group_name(old):
        raise Refusal(
            f"the label {rules.GROUP_LABEL} stands for spec.schedulingGroup, which is immutable"
        )
    patch = []
    for index, (entry, was) in enumerate(zip(rules.entries(pod), rules.entries(old), strict=False)):
        shared = _claims.shared_entry(group, was) if group else None
        if shared and entry != was and entry in (shared, shared | was):
            patch.append(_set(f"/spec/resourceClaims/{index}", was))
    return patch


def newcomers(claim: Json, old: Json) -> list[Json]:
    """The reservations for pods that an update adds."""
    before = {consumer["uid"] for consumer in rules.reservations(old)}
    return [
        consumer
        for consumer in rules.reservations(claim)
        if consumer["uid"] not in before
        and (consumer.get("apiGroup") or "", consumer["resource"]) == ("", "pods")
    ]


def shares(pod: Json, group: Json, claim_name: str) -> bool:
    """Whether `pod` uses this claim as a member of `group`."""
    return any(
        _claims.shared_entry(group, entry) and entry.get("resourceClaimName") == claim_name
        for entry in rules.entries(pod)
    )


def fold(claim: Json, old: Json, groups: Mapping[str, Json]) -> Patch:
    """Replaces the reservations of members by their group's. `groups` is by the member's UID."""
    # Any patch respaces the opaque parameters in the allocation, which is immutable once stored.
    # So a new allocation is always patched, and a later patch finds nothing to respace.
    if not groups and rules.allocation(old) is not None:
        return []
    folded = (
        _claims.group_reservation(groups[consumer["uid"]])
        if consumer["uid"] in groups
        else consumer
        for consumer in rules.reservations(claim)
    )
    reserved = list({consumer["uid"]: consumer for consumer in folded}.values())
    patch = [_set("/status/reservedFor", reserved)]
    if {**claim["status"], "reservedFor": reserved} == old.get("status"):
        # Or the update would still be stored, and make those of other members conflict.
        patch.append(_set("/metadata/managedFields", old["metadata"].get("managedFields", [])))
    return patch


def _set(path: str, value: object) -> Json:
    # In a list "add" would insert, and for a missing key "replace" would fail.
    return {"op": "replace" if path[-1].isdigit() else "add", "path": path, "value": value}


def routes(client: Client, *, group_claims: bool) -> list[web.RouteDef]:
    """Objects are read afresh: a member may follow its group more closely than a watch does."""

    async def group_of(pod: Json, namespace: str) -> Json | None:
        name = rules.group_name(pod)
        return (
            await client.find(url("podgroups", namespace, name, api=STORED_API)) if name else None
        )

    async def stored(request: Json) -> Patch:
        return admit_stored(request["object"], request.get("oldObject"), group_claims=group_claims)

    async def pods(request: Json) -> Patch:
        pod = request["object"]
        group = await group_of(pod, request["namespace"]) if rules.entries(pod) else None
        if old := request.get("oldObject"):
            return admit_changed_pod(pod, old, group)
        return admit_member(pod, group, group_claims=group_claims)

    async def claims(request: Json) -> Patch:
        claim, old, namespace = request["object"], request["oldObject"], request["namespace"]
        groups = {}
        for consumer in newcomers(claim, old):
            pod = await client.find(url("pods", namespace, consumer["name"]))
            if pod is None or uid(pod) != consumer["uid"]:
                continue
            if (group := await group_of(pod, namespace)) and shares(pod, group, request["name"]):
                groups[uid(pod)] = group
        reserved = {consumer["uid"] for consumer in rules.reservations(old)}
        joining = any(uid(group) not in reserved for group in groups.values())
        if joining and rules.allocation(old) and not await patchable(namespace, request["name"]):
            return []  # The members keep reservations of their own, rather than never be bound.
        return fold(claim, old, groups)

    async def patchable(namespace: str, claim_name: str) -> bool:
        """An allocation that `fold` never saw may not survive respacing. Only a trial tells."""
        path = url("resourceclaims", namespace, claim_name, "status", api=RESOURCE_API)
        try:
            await client.patch(path, [], "json", dryRun="All")
        except ApiError as error:
            if error.status != 422:
                raise
            return False
        return True

    return [_webhook(decide) for decide in (stored, pods, claims)]


def _webhook(decide: Callable[[Json], Awaitable[Patch]]) -> web.RouteDef:
    async def handle(request: web.Request) -> web.Response:
        review = await request.json()
        asked = review.pop("request")
        try:
            patch = json.dumps(await decide(asked)).encode()
        except KubeletKitError as error:
            code = 403 if isinstance(error, Refusal) else 500
            verdict = {"allowed": False, "status": {"code": code, "message": str(error)}}
        else:
            encoded = base64.b64encode(patch).decode()
            verdict = {"allowed": True, "patchType": "JSONPatch", "patch": encoded}
        return web.json_response({**review, "response": {"uid": asked["uid"], **verdict}})

    return web.post(f"/admit/{decide.__name__}", handle)
