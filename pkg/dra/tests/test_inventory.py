from types import SimpleNamespace

from kubeletkit.dra import _inventory
from kubeletkit.internal.hooks import feed
from kubeletkit.internal.hooks.runner import HookRunner
from kubeletkit.internal.tasks import Backoff


async def test_a_hook_that_fails_after_a_long_good_run_is_started_again_promptly(monkeypatch):
    clock, delays, lifetimes = SimpleNamespace(now=0), [], [0, 0, 3600]

    async def hook():
        if lifetimes:
            clock.now += lifetimes.pop(0)
            raise OSError("bus error")
        return []

    async def sleep(backoff):
        backoff.next()
        delays.append(backoff._last)

    monkeypatch.setattr(feed, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(Backoff, "sleep", sleep)
    await _inventory.Inventory(hook, lambda devices: None, HookRunner("widgets")).run()
    assert delays == [0.1, 0.2, 0.1]
