"""The watched objects, indexed so that no decision scans them, and who has read which."""

import enum
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

from kubeletkit.dra import rules
from kubeletkit.internal.kube import url
from kubeletkit.internal.model import Json, is_finished, name, namespace, uid

K = TypeVar("K")
V = TypeVar("V")


class Kind(enum.Enum):
    POD = "Pod", "v1", "pods"
    GROUP = "PodGroup", f"{rules.GROUP_API}/v1beta1", "podgroups"
    CLAIM = "ResourceClaim", "resource.k8s.io/v1", "resourceclaims"
    TEMPLATE = "ResourceClaimTemplate", "resource.k8s.io/v1", "resourceclaimtemplates"

    def __init__(self, title: str, api: str, resource: str) -> None:
        self.title = title
        self.api = api
        self.resource = resource

    def key(self, obj: Json) -> "Key":
        return Key(self, namespace(obj), name(obj))

    def url(self, namespace: str | None = None) -> str:
        return url(self.resource, namespace, api=self.api)


class Key(NamedTuple):
    kind: Kind
    namespace: str
    name: str

    def url(self, subresource: str | None = None) -> str:
        return url(self.kind.resource, self.namespace, self.name, subresource, api=self.kind.api)


def is_deleted(obj: Json) -> bool:
    return bool(obj["metadata"].get("deletionTimestamp"))


def is_done(pod: Json) -> bool:
    """Whether no container of `pod` runs or ever will."""
    return is_finished(pod) or (is_deleted(pod) and not pod["spec"].get("nodeName"))


class _Index(Generic[K, V]):
    """Sets by key. An empty one takes no room."""

    def __init__(self) -> None:
        self._sets: dict[K, set[V]] = {}

    def __getitem__(self, key: K) -> set[V]:
        return self._sets.get(key, set())

    def __len__(self) -> int:
        return len(self._sets)

    def mark(self, key: K, value: V, present: bool) -> None:
        values = self._sets.setdefault(key, set())
        (values.add if present else values.discard)(value)
        if not values:
            del self._sets[key]


class World:
    def __init__(self) -> None:
        self._objects: dict[Key, Json] = {}
        self._owned = _Index[str, Key]()  # Claims, by their controller's UID.
        self._members = _Index[Key, Key]()  # Unfinished pods, by group.
        self._readers = _Index[Key, Key]()
        self._read: dict[Key, set[Key]] = {}

    def view(self, subject: Key) -> "View":
        """Begin a new decision about `subject`. What the last one read no longer wakes it."""
        for key in self._read.pop(subject, ()):
            self._readers.mark(key, subject, False)
        return View(self, subject)

    def update(self, kind: Kind, old: Json | None, new: Json | None) -> set[Key]:
        """Take in a change, and return the objects whose next step may differ now."""
        key = kind.key(new or old or {})
        woken = set() if kind is Kind.TEMPLATE else {key}
        if new is None:
            del self._objects[key]
        else:
            self._objects[key] = new
        for obj, present in ((old, False), (new, True)):
            if obj is not None:
                woken |= self._index(key, obj, present)
        if _gist(kind, old) != _gist(kind, new):
            woken |= self._readers[key]
        elif kind is Kind.CLAIM and old and new:
            dropped = _consumers(old) - _consumers(new)
            woken |= {Key(Kind.POD, key.namespace, each) for each in dropped}
        return woken

    def _index(self, key: Key, obj: Json, present: bool) -> set[Key]:
        """Enter `obj` or strike it out. Returns its group or owner, which reads that index."""
        if key.kind is Kind.POD and (group := rules.group_name(obj)) and not is_finished(obj):
            group_key = Key(Kind.GROUP, key.namespace, group)
            self._members.mark(group_key, key, present)
            return {group_key}
        if key.kind is Kind.CLAIM and (owner := rules.controller_of(obj)):
            self._owned.mark(owner["uid"], key, present)
            kinds = (kind for kind in (Kind.POD, Kind.GROUP) if kind.title == owner["kind"])
            return {Key(kind, key.namespace, owner["name"]) for kind in kinds}
        return set()


class View:
    """One namespace as the decision about `subject` sees it. A change to what it reads wakes it."""

    def __init__(self, world: World, subject: Key) -> None:
        self.subject = subject
        self.object = world._objects.get(subject)
        self._world = world

    def key(self, kind: Kind, name: str) -> Key:
        return Key(kind, self.subject.namespace, name)

    def get(self, kind: Kind, name: str) -> Json | None:
        key = self.key(kind, name)
        self._world._read.setdefault(self.subject, set()).add(key)
        self._world._readers.mark(key, self.subject, True)
        return self._world._objects.get(key)

    def claims_of(self, owner: Json) -> list[Json]:
        names = sorted(key.name for key in self._world._owned[uid(owner)])
        return [claim for each in names if (claim := self.get(Kind.CLAIM, each))]

    def has_unfinished_members(self) -> bool:
        return bool(self._world._members[self.subject])


def _gist(kind: Kind, obj: Json | None) -> Hashable:
    """What decisions about other objects depend on.

    A claim's pods are left out, or each new one would wake all that came before it.
    """
    if obj is None:
        return None
    if kind is Kind.POD:
        return uid(obj), is_done(obj)
    if kind is Kind.CLAIM:
        groups = [c["uid"] for c in rules.reservations(obj) if rules.is_group_reservation(c)]
        owner = (rules.controller_of(obj) or {}).get("uid")
        return uid(obj), owner, rules.allocation(obj) is not None, tuple(groups)
    return uid(obj), obj["metadata"]["resourceVersion"]


def _consumers(claim: Json) -> set[str]:
    return {consumer["name"] for consumer in rules.reservations(claim)}
