"""All that one node knows of who holds what, as the exporter and the built-in node serve it."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from kubeletkit.internal.convert import InvalidValue, Style, camel, convert, member
from kubeletkit.internal.model import Json
from kubeletkit.podresources._client import AsyncClient
from kubeletkit.podresources._connection import Unsupported
from kubeletkit.podresources._values import Pod, Resources
from kubeletkit.podresources.numa import Cpu

PATH = "/holdings"
VERSION = 1
"""Raised when a key changes its meaning. Readers skip the keys that they do not know."""


@dataclass(frozen=True)
class Report:
    """What is None is not known.

    Attributes:
        cpus: every CPU of the machine, allocatable or not.
        stale: the kubelet does not answer or has just restarted, so `pods` may be wrong.
    """

    pods: tuple[Pod, ...]
    allocatable: Resources | None = None
    cpus: tuple[Cpu, ...] = ()
    topology_policy: str | None = None
    topology_scope: str | None = None
    stale: bool = False

    @property
    def free(self) -> Resources | None:
        return self.allocatable and self.allocatable.without(self.pods)

    @property
    def cpu_nodes(self) -> dict[int, int]:
        """The NUMA node of each CPU."""
        return {cpu.id: cpu.numa_node for cpu in self.cpus if cpu.numa_node is not None}

    def to_json(self) -> Json:
        return {"version": VERSION, **plain(self)}

    @staticmethod
    def from_json(data: object) -> "Report":
        """Raises `InvalidValue`."""
        if (version := member(data, "version", int)) != VERSION:
            raise InvalidValue(f"is {version}, and this kubeletkit reads {VERSION}", "version")
        return convert(Report, data, Style(exact_keys=True, skip_unknown=True))


async def take_report(kubelet: AsyncClient, cpus: tuple[Cpu, ...]) -> Report:
    try:
        allocatable = await kubelet.allocatable()
    except Unsupported:
        allocatable = None
    return Report(await kubelet.list(), allocatable, cpus)


def plain(value: object) -> Any:
    """A value as JSON data, with keys in Kubernetes' camel case."""
    if dataclasses.is_dataclass(value):
        return {camel(f.name): plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, frozenset):
        return sorted(value)
    return [plain(item) for item in value] if isinstance(value, tuple | list) else value
