import pytest

from kubeletkit.images import store
from kubeletkit.images.host import HostImage

from .harness import Node


@pytest.fixture
async def stopped_node(short_tmp, monkeypatch):
    # Nothing runs the image, and describing this machine's Python would take most of each test.
    empty = HostImage(binds=(), links={}, files={}, env={})
    monkeypatch.setattr(store, "host_image", lambda: empty)
    node = Node(short_tmp)
    async with node.api.serving(node.options.kubeconfig):
        yield node
        await node.stop()


@pytest.fixture
async def node(stopped_node):
    await stopped_node.start()
    return stopped_node
