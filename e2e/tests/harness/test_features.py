"""What a cluster is found to have, from an API server and a kubelet that say these things."""

from decimal import Decimal
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from kubeletkit.e2e.harness import Node, container, needs, pod, sidecar
from kubeletkit.e2e.harness.api import ApiError

POD_LEVEL = "InPlacePodLevelResourcesVerticalScaling"


def metrics(gates):
    if isinstance(gates, int):
        raise ApiError(gates, "no")
    lines = (f'kubernetes_feature_enabled{{name="{g}",stage=""}} {on:d}' for g, on in gates.items())
    return "\n".join(lines)


def node(server, kubelet=None, *, server_gates=None, kubelet_gates=None, pods=(), **version):
    client = AsyncMock()
    client.get.return_value = {"gitVersion": f"v{server}.1-eks", **version}
    client.list.return_value = pods
    client.text.side_effect = lambda path: metrics(
        (server_gates if path == "/metrics" else kubelet_gates) or {}
    )
    target = SimpleNamespace(node_name="n", paths=None, feature_gates=AsyncMock(return_value=None))
    status = {
        "nodeInfo": {"kubeletVersion": f"v{kubelet or server}.0"},
        "allocatable": {"cpu": "2"},
    }
    return Node(target, client, SimpleNamespace(objects={"n": {"status": status}}), 0)


@pytest.mark.parametrize(
    ("on", "reason"),
    [
        (node("1.31"), "needs Kubernetes 1.33 or later"),
        (node("1.32", server_gates={"InPlacePodVerticalScaling": True}), "1.33 or later"),
        (node("1.33", "1.32"), "this is 1.32 on the kubelet"),
        (node("1.34", emulationMinor="32"), "this is 1.32 on the API server"),
        (node("1.33", server_gates={"InPlacePodVerticalScaling": False}), "off on the API server"),
    ],
)
async def test_resize_is_skipped_with_the_reason(on, reason):
    assert reason in await needs.resize(on)


@pytest.mark.parametrize(
    ("on", "has"),
    [
        (node("1.34"), False),
        (node("1.35"), False),
        (node("1.35", server_gates={POD_LEVEL: True}), False),
        (node("1.35", server_gates={POD_LEVEL: True}, kubelet_gates={POD_LEVEL: True}), True),
        (node("1.36"), True),
        (node("1.36", kubelet_gates={POD_LEVEL: False}), False),
        (node("1.35", server_gates=403, kubelet_gates=404), False),
        (node("1.36", server_gates=403, kubelet_gates=404), True),
    ],
)
async def test_a_gate_is_as_both_programs_publish_it_or_else_at_its_default(on, has):
    assert await on.has(POD_LEVEL) is has
    assert (await needs.feature(POD_LEVEL)(on) is None) is has


async def test_a_server_that_fails_is_not_taken_to_have_default_gates():
    with pytest.raises(ApiError):
        await node("1.36", server_gates=500).features()


async def test_free_cpu_is_what_no_unfinished_pod_requests():
    app = container(cpu="100m")
    pods = [
        pod("sum", app, container("b", cpu="20m"), init=[sidecar("s", cpu="3m")]),
        pod("peak", app, init=[sidecar("s", cpu="5m"), container("i", cpu="200m")]),
        pod("whole", app, resources={"requests": {"cpu": "1"}}, overhead={"cpu": "2m"}),
        pod("done", app) | {"status": {"phase": "Succeeded"}},
    ]
    on = node("1.34", pods=pods)
    assert await on.free("cpu") == Decimal("0.67")
    assert await needs.room(cpu="670m")(on) is None
    assert "needs 671m of cpu" in await needs.room(cpu="671m")(on)
