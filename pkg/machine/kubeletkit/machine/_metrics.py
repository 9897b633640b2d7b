"""The kubelet's metrics about pinning and alignment."""

import contextlib
from collections.abc import Iterator

from kubeletkit.core import Rejection
from kubeletkit.internal.metrics import Counter


class Attempts:
    """The counters `kubelet_<stem>_requests_total` and `kubelet_<stem>_errors_total`."""

    def __init__(self, stem: str, what: str) -> None:
        self._requests = Counter(f"kubelet_{stem}_requests_total", f"Attempts to {what}.")
        self._errors = Counter(f"kubelet_{stem}_errors_total", f"Failures to {what}.")
        self.families = self._requests, self._errors

    @contextlib.contextmanager
    def counting(self, *, errors: bool = True) -> Iterator[None]:
        self._requests.add()
        try:
            yield
        except Rejection:
            self._errors.add(amount=errors)
            raise


class Alignments:
    """How often a manager could, and could not, keep a container or pod within a boundary."""

    def __init__(self) -> None:
        name, labels = "kubelet_container_aligned_compute_resources", ("scope", "boundary")
        self.kept = Counter(f"{name}_count", "Allocations that are aligned.", *labels)
        self.failed = Counter(f"{name}_failure_count", "Failures to align.", *labels)
        self.families = self.kept, self.failed

    def declare(self, scope: str, boundary: str) -> None:
        for counter in self.families:
            counter.add(scope, boundary, amount=0)

    @contextlib.contextmanager
    def counting(self, scope: str, boundary: str, *, when: bool) -> Iterator[None]:
        try:
            yield
        except Rejection:
            self.failed.add(scope, boundary, amount=when)
            raise
        self.kept.add(scope, boundary, amount=when)
