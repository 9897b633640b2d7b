import asyncio
from types import SimpleNamespace

from kubeletkit.core import Quantity
from kubeletkit.images.store import Image
from kubeletkit.internal.cdi import ContainerEdits
from kubeletkit.node._node_status import NodeInfo
from kubeletkit.node._pods.configs import container_config
from kubeletkit.runtime import RunContainerOptions


async def resolve(container, plugin_env=None):
    async def run_options(_pod, _container):
        return RunContainerOptions(ContainerEdits(env=plugin_env or {}))

    async def mounts(_container, _env):
        return []

    synced = asyncio.Event()
    synced.set()
    deps = SimpleNamespace(
        services=SimpleNamespace(synced=synced, objects={}),
        container_manager=SimpleNamespace(run_options=run_options, allocated=lambda pod: pod),
        node=NodeInfo("n", "10.0.0.1", 1, "b", {"memory": Quantity(1000)}, {}, True),
        api_server=("192.0.2.1", 6443),
        runtime=SimpleNamespace(pod_ip=lambda _uid: "10.244.0.7"),
    )
    spec = {"containers": [{"name": "c", "image": "app", **container}]}
    pod = {"metadata": {"uid": "u"}, "spec": spec}
    image = Image("app", "id", None, cmd=("sh",))
    return await container_config(deps, pod, "c", image, SimpleNamespace(mounts=mounts))


async def test_the_pods_variables_win_over_a_plugins_and_both_expand_in_the_command():
    container = {"command": ["$(A)", "$(B)"], "env": [{"name": "B", "value": "pod"}]}
    config = await resolve(container, {"A": "plugin", "B": "plugin"})
    assert config.args == ["plugin", "pod"]
    assert (config.env["A"], config.env["B"]) == ("plugin", "pod")


async def test_a_pod_learns_its_address_before_its_status_shows_it():
    field = {"fieldRef": {"fieldPath": "status.podIP"}}
    config = await resolve({"env": [{"name": "IP", "valueFrom": field}]})
    assert config.env["IP"] == "10.244.0.7"
