"""The controller's decisions: the next step for one pod, PodGroup or claim.

A step that holds an object applies to that version only.
"""

from dataclasses import dataclass

from kubeletkit.dra import rules
from kubeletkit.dra.controller import claims
from kubeletkit.dra.controller._world import Key, Kind, View, is_deleted, is_done
from kubeletkit.internal.model import Json, name, uid
from kubeletkit.internal.releases import is_on

Absent = tuple[tuple[Key, str], ...]
"""Objects, with their UIDs, that seem gone. A watch may lag, so the API server is asked first."""


@dataclass(frozen=True)
class Create:
    """Create the claim of one of the subject's entries."""

    entry: str
    claim: Json


@dataclass(frozen=True)
class Record:
    """Set the subject's `status.resourceClaimStatuses`."""

    statuses: list[Json]


@dataclass(frozen=True)
class Reserve:
    claim: Json
    consumer: Json


@dataclass(frozen=True)
class Release:
    """Leave only `kept` in the subject's `reservedFor`."""

    kept: list[Json]
    deallocate: bool = False
    """Also clear the allocation, and then remove the scheduler's finalizer."""
    absent: Absent = ()


@dataclass(frozen=True)
class Unprotect:
    finalizer: str


@dataclass(frozen=True)
class Delete:
    absent: Absent = ()


@dataclass(frozen=True)
class Report:
    """Tell the subject why an entry has no claim."""

    entry: str
    cause: str


Step = Create | Record | Reserve | Release | Unprotect | Delete | Report


@dataclass(frozen=True)
class Gates:
    """Whether GenericWorkload, DRAWorkloadResourceClaims and DRAAdminAccess are on."""

    groups: bool = is_on("GenericWorkload")
    group_claims: bool = is_on("DRAWorkloadResourceClaims")
    admin_access: bool = is_on("DRAAdminAccess")


def next_step(view: View, gates: Gates) -> Step | None:
    """What to do about `view.subject`, or None until something that was read changes."""
    if view.object is None:
        return None
    decide = {Kind.POD: _for_pod, Kind.GROUP: _for_group, Kind.CLAIM: _for_claim}
    return decide[view.subject.kind](view.object, view, gates)


def _for_pod(pod: Json, view: View, gates: Gates) -> Step | None:
    entries = rules.entries(pod)
    if not entries or is_deleted(pod) or is_done(pod):
        return None
    group = None
    if group_name := rules.group_name(pod):
        if not gates.groups:
            why = "but GenericWorkload feature is disabled"
            return Report(entries[0]["name"], f"Pod is a member of PodGroup {group_name} {why}")
        if (group := view.get(Kind.GROUP, group_name)) is None:
            return Report(entries[0]["name"], _not_found(Kind.GROUP, group_name))
    return _generate(pod, group, view, gates) or _reserve(pod, group, view, gates)


def _for_group(group: Json, view: View, gates: Gates) -> Step | None:
    if not is_deleted(group):
        return _generate(group, None, view, gates) if gates.group_claims else None
    if _has_finalizer(group, claims.GROUP_FINALIZER) and not view.has_unfinished_members():
        return Unprotect(claims.GROUP_FINALIZER)
    return None


def _generate(owner: Json, group: Json | None, view: View, gates: Gates) -> Step | None:
    """See that each template entry of a pod or a group has a claim, and that its status says so."""
    recorded = rules.recorded(owner)
    names = dict(recorded)
    for entry in rules.entries(owner):
        key = entry["name"]
        if key in recorded and recorded[key] is None:  # The API's way to say "needs no claim".
            continue
        shared = claims.shared_entry(group, entry) if group else None
        if not rules.is_generated(shared or entry):
            continue
        if group and shared:
            if gates.group_claims and (claim := _claim_of(group, entry, view)):
                names[key] = name(claim)
            elif not gates.group_claims and key not in recorded:
                why = f"but the {rules.GROUP_GATE} feature is disabled"
                return Report(key, f"claim {key} is a PodGroup claim {why}")
        elif claim := _claim_of(owner, entry, view) or _orphan(owner, entry, view):
            names[key] = name(claim)
        else:
            return _create(owner, entry, view, gates)
    if names == recorded:
        return None
    return Record([{"name": key, "resourceClaimName": claim} for key, claim in names.items()])


def _claim_of(owner: Json, entry: Json, view: View) -> Json | None:
    """The claim that the owner's status names for `entry`, if it is there and still the owner's."""
    claim_name = rules.recorded(owner).get(entry["name"])
    claim = view.get(Kind.CLAIM, claim_name) if claim_name else None
    return claim if claim and rules.is_owned_by(claim, owner) else None


def _orphan(owner: Json, entry: Json, view: View) -> Json | None:
    """A claim that was made for `entry` and is not recorded yet."""
    for claim in view.claims_of(owner):
        annotations = claim["metadata"].get("annotations") or {}
        if annotations.get(rules.ENTRY_ANNOTATION) == entry["name"]:
            return claim
    return None


def _create(owner: Json, entry: Json, view: View, gates: Gates) -> Step:
    key, kind, template_name = entry["name"], view.subject.kind, entry["resourceClaimTemplateName"]
    template = view.get(Kind.TEMPLATE, template_name)
    if template is None:
        cause = _not_found(Kind.TEMPLATE, template_name)
        return Report(key, f'resource claim template "{template_name}": {cause}')
    if not gates.admin_access and claims.wants_admin_access(template):
        return Report(key, "admin access is requested, but the feature is disabled")
    # A pod's second claim gets a new name. A group's keeps the one that its members may carry.
    earlier = rules.recorded(owner).get(key) if kind is Kind.POD else None
    claim_name = claims.derived_name(owner, entry, earlier or "")
    while view.get(Kind.CLAIM, claim_name):
        claim_name = claims.derived_name(owner, entry, claim_name)
    reference = {"apiVersion": kind.api, "kind": kind.title, "name": name(owner), "uid": uid(owner)}
    return Create(key, claims.from_template(template, claim_name, entry, reference))


def _reserve(pod: Json, group: Json | None, view: View, gates: Gates) -> Step | None:
    """Do for a pod that was given its node by hand what the scheduler would have done."""
    if not pod["spec"].get("nodeName"):
        return None
    for entry in rules.entries(pod):
        owner, consumer = pod, {"resource": "pods", "name": name(pod), "uid": uid(pod)}
        if group and claims.shared_entry(group, entry):
            if not gates.group_claims:
                continue
            owner, consumer = group, claims.group_reservation(group)
        if rules.is_generated(entry):
            claim = _claim_of(owner, entry, view)
        else:
            claim = view.get(Kind.CLAIM, entry["resourceClaimName"])
        if claim is None or rules.allocation(claim) is None:
            continue
        if all(each["uid"] not in (uid(pod), uid(owner)) for each in rules.reservations(claim)):
            return Reserve(claim, consumer)
    return None


def _for_claim(claim: Json, view: View, gates: Gates) -> Step | None:
    reserved, kept, absent = rules.reservations(claim), [], []
    for consumer in reserved:
        kind = _consumer_kind(consumer, gates)
        if kind is None:
            kept.append(consumer)
        elif (user := view.get(kind, consumer["name"])) is None or uid(user) != consumer["uid"]:
            absent.append((view.key(kind, consumer["name"]), consumer["uid"]))
        elif kind is Kind.GROUP or not is_done(user):
            kept.append(consumer)
    # Without the finalizer, someone other than the scheduler allocated it.
    protected = _has_finalizer(claim, claims.CLAIM_FINALIZER)
    if len(kept) < len(reserved):
        return Release(kept, deallocate=protected and not kept, absent=tuple(absent))
    if reserved:
        return None
    if not is_deleted(claim):
        return _discard(claim, view)
    if protected and rules.allocation(claim) is not None:
        return Release([], deallocate=True)
    return Unprotect(claims.CLAIM_FINALIZER) if protected else None


def _consumer_kind(consumer: Json, gates: Gates) -> Kind | None:
    if not consumer.get("apiGroup") and consumer["resource"] == "pods":
        return Kind.POD
    return Kind.GROUP if gates.group_claims and rules.is_group_reservation(consumer) else None


def _discard(claim: Json, view: View) -> Step | None:
    """Delete a claim whose pod will not use it again. If the pod is gone, the collector does."""
    owner = rules.controller_of(claim)
    if owner is None or (owner["apiVersion"], owner["kind"]) != (Kind.POD.api, Kind.POD.title):
        return None
    pod = view.get(Kind.POD, owner["name"])
    if pod and uid(pod) != owner["uid"]:
        return Delete(absent=((Kind.POD.key(pod), owner["uid"]),))
    return Delete() if pod and is_done(pod) else None


def _has_finalizer(obj: Json, finalizer: str) -> bool:
    return finalizer in (obj["metadata"].get("finalizers") or ())


def _not_found(kind: Kind, name: str) -> str:
    return f'{kind.title.lower()}.{kind.api.partition("/")[0]} "{name}" not found'
