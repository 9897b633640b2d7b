import pytest

from kubeletkit.core import KubeletPaths

from .fakes import Api, Node


@pytest.fixture
async def node(short_tmp):
    kubeconfig = short_tmp / "kubeconfig"
    async with Api().serving(kubeconfig) as api:
        yield Node(KubeletPaths(short_tmp, cdi=short_tmp / "cdi"), kubeconfig, api)
