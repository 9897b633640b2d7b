"""The ResourceClaim controller: it makes claims from templates, and frees those nobody uses.

The scheduler allocates; this does the rest. It decides the next step for one object from the
objects that it watches, and then carries that step out. Nothing is remembered between
steps: a write comes back through a watch, which wakes whoever had read what it changed. Every write
is safe on a stale view, since a new claim's name is derived and an update has a precondition.

Run it in place of upstream's, never beside it: `python -m kubeletkit.dra.controller`.
"""

from kubeletkit.dra.controller._controller import running_controller
from kubeletkit.dra.controller._reconcile import Gates

__all__ = ["Gates", "running_controller"]
