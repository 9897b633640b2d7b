"""Puts each plugin's parts together, and reports on them to probes and to Prometheus."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from functools import partial
from typing import Literal, TypedDict

from kubeletkit.core import KubeletPaths, UsageError
from kubeletkit.deviceplugin._registrar import Registrar
from kubeletkit.deviceplugin._servicer import Handlers, Hooks
from kubeletkit.deviceplugin.protocol import resource_name_problem
from kubeletkit.internal.tasks import Tasks
from kubeletkit.internal.tasks.status import Metric, merged, serve_status

_PREFIX = "kubeletkit_device_plugin"
_METRICS: Mapping[str, str] = {
    "devices": "Devices offered, by health.",
    "connected": "Whether a kubelet is reading the device list.",
    "registrations_total": "Registrations that a kubelet accepted.",
    "list_failures_total": "Times that devices() raised or gave a list that was refused.",
    "preference_failures_total": "Times that prefer() failed, and counted as no preference.",
    "calls_total": "Calls from the kubelet.",
    "call_errors_total": "Calls from the kubelet that failed.",
    "call_seconds_total": "Time spent answering the kubelet.",
}


class Options(TypedDict, total=False):
    """The keyword arguments of `run` and `serve`. The function `serve` describes them."""

    paths: KubeletPaths | None
    registration: Literal["direct", "watcher"]
    heal: bool
    status_address: str | int | None


class _Instance:
    def __init__(self, hooks: Hooks, paths: KubeletPaths, *, direct: bool, heal: bool) -> None:
        self.resource = hooks.resource
        self.handlers = Handlers(hooks)
        self.registrar = Registrar(self.handlers, paths, direct=direct, heal=heal)

    async def run(self) -> None:
        async with self.handlers.runner.lifespan(self.handlers.hooks.lifespan), Tasks() as tasks:
            tasks.spawn(self.handlers.feed.run())
            tasks.spawn(self.registrar.run())
            try:
                await asyncio.Event().wait()
            finally:
                await self.handlers.drain()

    def problem(self) -> str | None:
        feed = self.handlers.feed
        # Without a list the plugin does not register, and "no kubelet" would mislead.
        unlisted = feed.message is None and (feed.problem or "devices() has not given a list yet")
        return self.handlers.runner.problem() or unlisted or self.registrar.problem

    def metrics(self) -> Iterator[Metric]:
        resource, samples = {"resource": self.resource}, list(self._samples())
        for name, text in _METRICS.items():
            yield Metric(
                f"{_PREFIX}_{name}",
                "counter" if name.endswith("_total") else "gauge",
                text,
                [(resource | labels, value) for each, labels, value in samples if each == name],
            )
        yield from self.handlers.runner.metrics(_PREFIX, resource)

    def _samples(self) -> Iterator[tuple[str, dict[str, str], float]]:
        handlers, feed = self.handlers, self.handlers.feed
        healthy = sum(bool(device.healthy) for device in feed.devices.values())
        yield "devices", {"health": "healthy"}, healthy
        yield "devices", {"health": "unhealthy"}, len(feed.devices) - healthy
        yield "connected", {}, self.registrar.problem is None
        yield "registrations_total", {}, self.registrar.registrations
        yield "list_failures_total", {}, feed.failures
        yield "preference_failures_total", {}, handlers.preference_failures
        for method, calls in handlers.calls.items():
            yield "calls_total", {"method": method}, calls
            yield "call_errors_total", {"method": method}, handlers.errors[method]
            yield "call_seconds_total", {"method": method}, handlers.seconds[method]


@contextlib.asynccontextmanager
async def serving(
    plugins: Sequence[Hooks],
    *,
    paths: KubeletPaths | None = None,
    registration: str = "direct",
    heal: bool = True,
    status_address: str | int | None = None,
) -> AsyncIterator[None]:
    _check_names([plugin.resource for plugin in plugins])
    if registration not in ("direct", "watcher"):
        raise UsageError(f'registration must be "direct" or "watcher", got {registration!r}')
    if not isinstance(paths, KubeletPaths):
        paths = KubeletPaths(paths)
    instances = [_Instance(p, paths, direct=registration == "direct", heal=heal) for p in plugins]
    async with contextlib.AsyncExitStack() as stack:
        if status_address is not None:
            problem, metrics = partial(_problem, instances), partial(_metrics, instances)
            await stack.enter_async_context(serve_status(status_address, problem, metrics))
        tasks = await stack.enter_async_context(Tasks())
        for instance in instances:
            tasks.spawn(instance.run(), name=instance.resource)
        for instance in instances:
            await instance.handlers.feed.started.wait()
        yield


def _check_names(resources: Sequence[str]) -> None:
    if not resources:
        raise UsageError("there is no plugin to serve")
    for resource in resources:
        if problem := resource_name_problem(resource):
            raise UsageError(f"the resource name {resource!r} is invalid: {problem}")
        if resources.count(resource) > 1:
            raise UsageError(
                f"{resource} is served twice: a kubelet would not add up the two lists, so offer "
                "all of its devices in one"
            )


def _problem(instances: Sequence[_Instance]) -> str | None:
    return "\n".join(f"{i.resource}: {p}" for i in instances if (p := i.problem())) or None


def _metrics(instances: Sequence[_Instance]) -> list[Metric]:
    return merged(metric for instance in instances for metric in instance.metrics())
