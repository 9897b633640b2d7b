"""The pytest fixtures."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from kubeletkit.testing import AsyncKubelet, Kubelet

if TYPE_CHECKING:
    from kubeletkit.cluster import Cluster, ClusterOptions

# Without pytest-asyncio, another plugin that runs coroutines, such as anyio's, takes it on.
_async_fixture: Callable[..., Any]
try:
    import pytest_asyncio

    _async_fixture = functools.partial(pytest_asyncio.fixture, loop_scope="function")
except ImportError:
    _async_fixture = pytest.fixture


@pytest.fixture
def kubelet() -> Iterator[Kubelet]:
    """A fresh in-process kubelet, for a plain test."""
    with Kubelet() as running:
        yield running


async def _async_kubelet() -> AsyncIterator[AsyncKubelet]:
    """A fresh in-process kubelet, on the event loop of an async test."""
    async with AsyncKubelet() as running:
        yield running


async_kubelet = _async_fixture(name="async_kubelet")(_async_kubelet)


@pytest.fixture(scope="session")
def local_cluster_options() -> "ClusterOptions":
    """Override this in conftest.py to choose the node, its configuration or feature gates."""
    from kubeletkit.cluster import ClusterOptions

    return ClusterOptions()


@pytest.fixture(scope="session")
def local_cluster(local_cluster_options: "ClusterOptions") -> "Iterator[Cluster]":
    """One local cluster for the whole session. It goes away even if pytest is killed."""
    from kubeletkit import cluster

    running = cluster.local_cluster(local_cluster_options)
    # With a factory, the runner leaves the thread's own event loop alone.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        yield runner.run(running.__aenter__())
        runner.run(running.__aexit__(None, None, None))
