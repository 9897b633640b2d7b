"""What only the guest can demand, since we know that nothing there limits root."""

import os

from kubeletkit.e2e.harness import Case, container, pod, scenario


@scenario("V2-1", "a Guaranteed container has oom_score_adj -997, if root starts it", parallel=True)
async def test_oom_score(case: Case) -> None:
    await case.start(pod("p", container(cpu="500m", memory="50Mi")))
    score = int(await case.exec("p", "cat", "/proc/1/oom_score_adj"))
    assert score == (0 if os.geteuid() else -997), f"oom_score_adj is {score}"
