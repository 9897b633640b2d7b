"""From `deploy/web` to the pods that it owns."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from kubeletkit.core import UsageError
from kubeletkit.internal.kube import Client, expected_shape, url
from kubeletkit.internal.model import Json, controller_of, uid


class Kind(NamedTuple):
    name: str
    short: str
    api: str

    @property
    def resource(self) -> str:
        return f"{self.name}s"

    def is_called(self, text: str) -> bool:
        """As kubectl reads it: `deploy`, `Deployment`, `deployments.apps` and so on."""
        group, _, version = self.api.rpartition("/")
        word, _, suffix = text.lower().partition(".")
        known = word in (self.name, self.resource, self.short)
        return known and suffix in ("", group, f"{version}.{group}")


PODS = Kind("pod", "po", "v1")
_DEPLOYMENTS = Kind("deployment", "deploy", "apps/v1")
_REPLICA_SETS = Kind("replicaset", "rs", "apps/v1")
_KINDS = (
    PODS,
    _DEPLOYMENTS,
    Kind("statefulset", "sts", "apps/v1"),
    Kind("daemonset", "ds", "apps/v1"),
    _REPLICA_SETS,
    Kind("job", "job", "batch/v1"),
)
_OPERATORS = {"In": "{} in ({})", "NotIn": "{} notin ({})", "Exists": "{}", "DoesNotExist": "!{}"}


def parse_target(target: str) -> tuple[Kind, str]:
    """Reads `KIND/NAME`, or a pod's name."""
    word, slash, name = target.partition("/")
    if not slash:
        return PODS, target
    kind = next((kind for kind in _KINDS if kind.is_called(word)), None)
    if kind is None or not name or "/" in name:
        kinds = ", ".join(kind.name for kind in _KINDS)
        raise UsageError(f"cannot resize {target!r}: give KIND/NAME, where KIND is one of {kinds}")
    return kind, name


async def owned_pods(client: Client, kind: Kind, namespace: str, name: str) -> list[Json]:
    """A selector alone would also match strays, and the pods of a workload with like labels."""
    workload = await client.get(url(kind.resource, namespace, name, api=kind.api))
    with expected_shape():
        selector, owners = _as_text(workload["spec"]["selector"]), {uid(workload)}
        if kind is _DEPLOYMENTS:  # During a rollout, it has pods in several ReplicaSets.
            path = url(_REPLICA_SETS.resource, namespace, api=_REPLICA_SETS.api)
            owners = set(map(uid, _owned(await client.list(path, labelSelector=selector), owners)))
        return _owned(await client.list(url("pods", namespace), labelSelector=selector), owners)


def _owned(objects: Iterable[Json], owners: Collection[str]) -> list[Json]:
    return [obj for obj in objects if (controller_of(obj) or {}).get("uid") in owners]


def _as_text(selector: Json) -> str:
    labels = [f"{key}={value}" for key, value in (selector.get("matchLabels") or {}).items()]
    expressions = [
        _OPERATORS[each["operator"]].format(each["key"], ",".join(each.get("values") or ()))
        for each in selector.get("matchExpressions") or ()
    ]
    return ",".join(labels + expressions)
