"""Why a pod or a claim is not running. Pure functions over API objects; `reader` fetches those."""

from kubeletkit.explain._claims import explain_claim
from kubeletkit.explain._findings import Cause, Explanation, Finding
from kubeletkit.explain._pods import explain_pod
from kubeletkit.explain._snapshot import Snapshot

__all__ = ["Cause", "Explanation", "Finding", "Snapshot", "explain_claim", "explain_pod"]
