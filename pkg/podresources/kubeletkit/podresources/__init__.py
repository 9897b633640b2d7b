"""Who holds which device, CPU or claim on this node: the kubelet's pod resources API.

```python
with Client() as kubelet:
    for event in kubelet.watch():
        print(event.type, event.pod, event.resource, event.ids)
```
"""

from kubeletkit.podresources._assignments import Assignment, Event
from kubeletkit.podresources._client import AsyncClient, Client
from kubeletkit.podresources._connection import PodNotFound, Unavailable, Unsupported
from kubeletkit.podresources._values import (
    Claim,
    ClaimDevice,
    Container,
    Device,
    Memory,
    Pod,
    Resources,
)

__all__ = [
    "Assignment",
    "AsyncClient",
    "Claim",
    "ClaimDevice",
    "Client",
    "Container",
    "Device",
    "Event",
    "Memory",
    "Pod",
    "PodNotFound",
    "Resources",
    "Unavailable",
    "Unsupported",
]
