"""Starts and stops the drivers and pools of one process."""

import asyncio
import contextlib
import math
import os
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence

from kubeletkit.core import KubeletPaths, StrPath, UsageError
from kubeletkit.dra._config import config_reader
from kubeletkit.dra._driver import Driver, check_driver
from kubeletkit.dra._instance import Instance
from kubeletkit.dra._pool import NetworkPool
from kubeletkit.dra._pool_instance import PoolInstance
from kubeletkit.dra._provider import Provider, overrides
from kubeletkit.dra._status_writer import listening
from kubeletkit.dra.names import check_label, check_label_key, check_label_value, check_subdomain
from kubeletkit.internal.kube import connect
from kubeletkit.internal.tasks.status import Metric, merged, serve_status


@contextlib.asynccontextmanager
async def serving(
    providers: Sequence[Provider],
    *,
    paths: KubeletPaths | None = None,
    node_name: str | None = None,
    kubeconfig: StrPath | None = None,
    status_address: str | int | None = None,
    orphan_delay: float | None = 300.0,
    namespace: str | None = None,
) -> AsyncIterator[None]:
    node = node_name or os.environ.get("NODE_NAME", "")
    drivers, pools = _checked(providers)
    if drivers:
        _check_node(node, orphan_delay)
    if namespace is not None:
        check_label("the namespace", namespace)
    async with contextlib.AsyncExitStack() as stack:
        client = await stack.enter_async_context(connect(kubeconfig))
        instances: list[Instance | PoolInstance] = [
            *(Instance(d, paths or KubeletPaths(), client, node, orphan_delay) for d in drivers),
            *(PoolInstance(pool, client, namespace or client.namespace) for pool in pools),
        ]

        def problem() -> str | None:
            return next(filter(None, (instance.problem() for instance in instances)), None)

        def metrics() -> list[Metric]:
            return merged(metric for instance in instances for metric in instance.metrics())

        if status_address is not None:
            await stack.enter_async_context(serve_status(status_address, problem, metrics))
        # No kubelet hears of a driver until every one has been set up.
        for provider, instance in zip((*drivers, *pools), instances, strict=True):
            stack.enter_context(listening(provider, instance.set_status))
            await stack.enter_async_context(instance.runner.lifespan(provider.lifespan))
        for instance in instances:
            await stack.enter_async_context(instance.running())
        try:
            yield
        finally:  # Side by side, to fit in one grace period.
            await asyncio.gather(*(instance.drain() for instance in instances))


def _checked(providers: Sequence[Provider]) -> tuple[list[Driver], list[NetworkPool]]:
    drivers = [each for each in providers if isinstance(each, Driver)]
    pools = [each for each in providers if isinstance(each, NetworkPool)]
    if not providers or len(drivers) + len(pools) != len(providers):
        raise UsageError(f"expected instances of Driver or NetworkPool, got {list(providers)}")
    for driver in drivers:
        check_driver(driver)
    for pool in pools:
        check_pool(pool)
    names = [driver.name for driver in drivers] + [f"{p.driver}/{p.name}" for p in pools]
    for name, count in Counter(names).items():
        if count > 1:
            raise UsageError(f"{name} is given twice")
    return drivers, pools


def _check_node(node: str, orphan_delay: object) -> None:
    if not node:
        raise UsageError(
            "the node's name is unknown: set NODE_NAME (in a pod, from spec.nodeName) "
            "or pass node_name"
        )
    check_subdomain("the node name", node)
    if orphan_delay is not None and not (
        isinstance(orphan_delay, int | float)
        and not isinstance(orphan_delay, bool)
        and 0 <= orphan_delay < math.inf
    ):
        raise UsageError(f"orphan_delay must be seconds, or None, not {orphan_delay!r}")


def check_pool(pool: NetworkPool) -> None:
    kind = type(pool).__name__
    if not (hasattr(pool, "driver") and hasattr(pool, "name")):
        raise UsageError(f'{kind} needs both driver = "widgets.example.com" and name = "fabric"')
    check_subdomain("the driver name", pool.driver, 63)
    check_subdomain("the pool name", pool.name)
    if not overrides(pool, NetworkPool, "devices"):
        raise UsageError(f"{kind} needs a devices() method that yields its list of devices")
    if pool.binds_to_node and not overrides(pool, NetworkPool, "attach"):
        raise UsageError(f"{kind} sets binds_to_node, and so needs an attach() method")
    if type(pool.lease_seconds) is not int or not 0 < pool.lease_seconds < 2**31:
        raise UsageError(f"{kind}: lease_seconds must be a whole number above 0")
    if pool.nodes is not None and not (isinstance(pool.nodes, Mapping) and pool.nodes):
        raise UsageError(f'{kind}: nodes must be labels such as {{"rack": "a"}}, or None for all')
    for key, value in (pool.nodes or {}).items():
        check_label_key(f"{kind}: the node label", key)
        check_label_value(f"{kind}: the value of the node label {key}", value)
    config_reader(pool.config)
