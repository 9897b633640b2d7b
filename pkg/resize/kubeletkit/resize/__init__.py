"""Resize running pods, and know what happened.

`resized` describes a change, `plan` says what it would do, and `verdict` says how it went: all
three are pure. `Client` and `AsyncClient` send it and wait, for one pod or for many. A pod is its
JSON or a model of the official client.
"""

from kubeletkit.internal.cgroups import Reading as CgroupReading
from kubeletkit.internal.cgroups.limits import Limits as CgroupLimits
from kubeletkit.internal.kube import ApiError, Unreachable
from kubeletkit.resize._batch import Result
from kubeletkit.resize._client import AsyncClient, Client
from kubeletkit.resize._plan import Plan, plan
from kubeletkit.resize._sizes import POD
from kubeletkit.resize._verdict import Outcome, Verdict, verdict
from kubeletkit.resize._views import Resources, Views, views
from kubeletkit.resize.changes import resized

__all__ = [
    "POD",
    "ApiError",
    "AsyncClient",
    "CgroupLimits",
    "CgroupReading",
    "Client",
    "Outcome",
    "Plan",
    "Resources",
    "Result",
    "Unreachable",
    "Verdict",
    "Views",
    "plan",
    "resized",
    "verdict",
    "views",
]
