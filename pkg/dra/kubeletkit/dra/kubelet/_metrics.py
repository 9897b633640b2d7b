"""The kubelet's metrics about claims."""

import collections
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import grpc

from kubeletkit.dra.kubelet._claim_info import ClaimRecord
from kubeletkit.internal.metrics import Gauge, Histogram, Values
from kubeletkit.internal.rpc import code_name

_SECONDS = [0.1 * (400 ** (1 / 14)) ** step for step in range(15)]  # from 0.1 to 40


class ClaimMetrics:
    def __init__(self, records: Callable[[], Iterable[ClaimRecord]]) -> None:
        self._records = records
        self._operations = Histogram(
            "dra_operations_duration_seconds",
            "How long it took to prepare or unprepare all of a pod's claims.",
            *("operation_name", "is_error"),
            buckets=_SECONDS,
        )
        self._calls = Histogram(
            "dra_grpc_operations_duration_seconds",
            "How long drivers took to answer.",
            *("driver_name", "method_name", "grpc_status_code"),
            buckets=_SECONDS,
        )
        in_use = Gauge(
            "dra_resource_claims_in_use",
            "Prepared claims, for each driver and under <any> for all.",
            "driver_name",
            read=self._in_use,
        )
        self.families = self._operations, self._calls, in_use

    def operation(self, name: str) -> AbstractContextManager[None]:
        return self._operations.timing(lambda error: (name, "true" if error else "false"))

    def call(self, driver: str, method: str) -> AbstractContextManager[None]:
        return self._calls.timing(lambda error: (driver, method, _status(error)))

    def _in_use(self) -> dict[Values, int]:
        prepared = [record for record in self._records() if record.prepared]
        by_driver = collections.Counter(name for record in prepared for name in record.drivers)
        return {(name,): count for name, count in {"<any>": len(prepared), **by_driver}.items()}


def _status(error: BaseException | None) -> str:
    if isinstance(error, grpc.aio.AioRpcError):
        return code_name(error.code())
    return "Canceled" if error else "OK"
