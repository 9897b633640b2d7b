"""The RS-Q and RS-L cases as tables: a resize under a namespace's quota, or its limit range."""

from collections.abc import Sequence
from dataclasses import dataclass

from kubeletkit.e2e.harness import needs
from kubeletkit.e2e.harness.needs import Need
from kubeletkit.e2e.suites._resize_cases import LOWERING, Layout, Size, lowers_memory

START = {"c1": Size("300m", "300Mi")}

QUOTA = {
    "apiVersion": "v1",
    "kind": "ResourceQuota",
    "metadata": {"name": "resize-resource-quota"},
    "spec": {"hard": {"cpu": "800m", "memory": "800Mi"}},
}
_RANGE = {
    "type": "Container",
    "min": {"cpu": "50m", "memory": "50Mi"},
    "max": {"cpu": "500m", "memory": "500Mi"},
}
LIMIT_RANGE = {
    "apiVersion": "v1",
    "kind": "LimitRange",
    "metadata": {"name": "resize-limit-range"},
    "spec": {"limits": [_RANGE]},
}


@dataclass(frozen=True)
class Attempt:
    """One of two pods at `START` is resized. With `errors`, that is refused."""

    id: str
    cpu: str
    memory: str
    errors: Sequence[str] = ()

    @property
    def after(self) -> Layout:
        return {"c1": Size(self.cpu, self.memory)}

    @property
    def title(self) -> str:
        bound = "quota" if self.id.startswith("RS-Q") else "limit range"
        return f"{self.cpu} {self.memory} is {'outside' if self.errors else 'within'} the {bound}"

    @property
    def needs(self) -> Sequence[Need]:
        return [needs.feature(LOWERING)] if lowers_memory(START, self.after) else []


def _exceeds(requested: str, used: str, limited: str) -> list[str]:
    amounts = f"requested: {requested}, used: {used}, limited: {limited}"
    return [f"exceeded quota: resize-resource-quota, {amounts}"]


UNDER_QUOTA = [
    Attempt("RS-Q1", "600m", "400Mi", _exceeds("cpu=300m", "cpu=600m", "cpu=800m")),
    Attempt("RS-Q2", "250m", "750Mi", _exceeds("memory=450Mi", "memory=600Mi", "memory=800Mi")),
    Attempt(
        "RS-Q3",
        "600m",
        "750Mi",
        _exceeds("cpu=300m,memory=450Mi", "cpu=600m,memory=600Mi", "cpu=800m,memory=800Mi"),
    ),
    Attempt("RS-Q4", "350m", "300Mi"),
    Attempt("RS-Q5", "350m", "350Mi"),
    Attempt("RS-Q6", "400m", "400Mi"),
]

_MOST_CPU = "maximum cpu usage per Container is 500m, but limit is 600m"
_MOST_MEMORY = "maximum memory usage per Container is 500Mi, but limit is "
_LEAST_CPU = "minimum cpu usage per Container is 50m, but request is 10m"
_LEAST_MEMORY = "minimum memory usage per Container is 50Mi, but request is 10Mi"

UNDER_LIMIT_RANGE = [
    Attempt("RS-L1", "600m", "250Mi", [_MOST_CPU]),
    Attempt("RS-L2", "250m", "750Mi", [_MOST_MEMORY + "750Mi"]),
    Attempt("RS-L3", "600m", "600Mi", [_MOST_CPU, _MOST_MEMORY + "600Mi"]),
    Attempt("RS-L4", "10m", "400Mi", [_LEAST_CPU]),
    Attempt("RS-L5", "250m", "10Mi", [_LEAST_MEMORY]),
    Attempt("RS-L6", "10m", "10Mi", [_LEAST_CPU, _LEAST_MEMORY]),
    Attempt("RS-L7", "350m", "300Mi"),
    Attempt("RS-L8", "350m", "350Mi"),
    Attempt("RS-L9", "400m", "400Mi"),
    Attempt("RS-L10", "400m", "350Mi"),
    Attempt("RS-L11", "350m", "350Mi"),
    Attempt("RS-L12", "250m", "250Mi"),
]
