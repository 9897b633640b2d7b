"""What a scenario is written with.

    @scenario("XX-1", "a pod says hello", parallel=True)
    async def test_hello(case: Case) -> None:
        greeter = await case.start(pod("greeter"))
        assert await case.exec(greeter, "echo", "hello") == "hello\\n"

A scenario talks to the Kubernetes API, the kubelet's sockets and `case.node`. It never asks which
node it is on: it declares `needs`, and is skipped with the reason where one is not met.
"""

# ruff: noqa: F401
# mypy: implicit-reexport
from kubeletkit.e2e.harness import needs
from kubeletkit.e2e.harness.api import ExecResult
from kubeletkit.e2e.harness.case import Case
from kubeletkit.e2e.harness.node import Node
from kubeletkit.e2e.harness.pods import (
    condition,
    container,
    container_status,
    is_ready,
    on_node,
    phase,
    pod,
    python_pod,
    restarts,
    sidecar,
)
from kubeletkit.e2e.harness.scenario import Skip, scenario, scenarios
from kubeletkit.e2e.harness.versions import KnownFault
from kubeletkit.e2e.harness.waiting import Watched, eventually, together
from kubeletkit.e2e.settings import Shape
