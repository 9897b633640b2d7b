"""How a check's time is counted."""

import types

from kubeletkit.check.runner import patience, requirement, run_checks

BENCH = types.SimpleNamespace(last_lines=list, check_alive=lambda: None)


async def test_patience_counts_from_the_start_of_the_check(monkeypatch):
    clock = types.SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("kubeletkit.check.runner.time", clock)

    @requirement("slow", "starts slowly", then="", fix="")
    async def slow(bench):
        clock.monotonic = lambda: 60
        return f"{patience():g}"

    assert [result.seen async for result in run_checks([slow], BENCH, 100)] == ["36"]
    assert patience() is None
