"""The pytest fixtures."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING

import pytest
import pytest_asyncio

from kubeletkit.testing import AsyncKubelet, Kubelet

if TYPE_CHECKING:
    from kubeletkit.cluster import Cluster, ClusterOptions


@pytest.fixture
def kubelet() -> Iterator[Kubelet]:
    """A fresh in-process kubelet, for a plain test."""
    with Kubelet() as running:
        yield running


@pytest_asyncio.fixture(loop_scope="function")
async def async_kubelet() -> AsyncIterator[AsyncKubelet]:
    """A fresh in-process kubelet, on the event loop of an async test."""
    async with AsyncKubelet() as running:
        yield running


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
