"""The feature gates that bear on this node, and the values that it can honour."""

import difflib
import logging

from kubeletkit.internal.documents import Fields
from kubeletkit.internal.releases import GATES, is_on
from kubeletkit.node.config._values import not_implemented

_log = logging.getLogger(__name__)

DEFAULTS = {name: is_on(name) for name, gate in GATES.items() if "node" in gate.ours}

_SAME_BUT_FOR_A_SLIP = 0.92


def read_gates(gates: Fields) -> dict[str, bool]:
    """The given gates that the node knows.

    Kubernetes has hundreds more, and each release changes them. So an unknown name is only
    logged, unless it looks like a slip for a known one.
    """
    known = {gate.lower(): gate for gate in DEFAULTS}
    chosen = {}
    for gate in gates:
        value = gates.get(gate, bool)
        if gate in DEFAULTS and GATES[gate].fixed not in (None, value):
            raise not_implemented(gates, gate, f"turning this gate {'on' if value else 'off'}")
        if gate in DEFAULTS:
            chosen[gate] = value
        elif close := difflib.get_close_matches(gate.lower(), known, 1, _SAME_BUT_FOR_A_SLIP):
            raise gates.error(gate, f"unrecognized feature gate; did you mean {known[close[0]]}?")
        else:
            _log.warning("the feature gate %r has no effect on the built-in node", gate)
    return chosen
