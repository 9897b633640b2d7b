"""Which features a running Kubernetes program has, by what it says of itself."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from kubeletkit.e2e.harness.api import ApiError, Client
from kubeletkit.e2e.harness.versions import Version, parse_version
from kubeletkit.internal import releases


@dataclass(frozen=True)
class Features:
    """A feature is a gate or a fact in `internal.releases`. Gates not given are at default."""

    version: Version
    gates: Mapping[str, bool]

    def lacks(self, feature: str) -> str | None:
        return releases.lacks(feature, self.version, self.gates)

    def __contains__(self, feature: str) -> bool:
        return self.lacks(feature) is None


def parse_feature_gates(metrics: str) -> dict[str, bool]:
    line = re.compile(r'^kubernetes_feature_enabled\{name="(\w+)"[^}\n]*\} ([01])$', re.MULTILINE)
    return {gate: value == "1" for gate, value in line.findall(metrics)}


async def published_gates(client: Client, metrics_path: str) -> dict[str, bool]:
    """Nothing where the metrics are closed to us, as on some hosted clusters."""
    try:
        return parse_feature_gates(await client.text(metrics_path))
    except ApiError as error:
        if error.status not in (403, 404):
            raise
        return {}


async def of_api_server(client: Client) -> Features:
    told = await client.get("/version")
    # With --emulated-version, a server behaves as an older release than it is.
    emulated = told.get("emulationMinor")
    version = parse_version(f"1.{emulated}" if emulated else told["gitVersion"])
    return Features(version, await published_gates(client, "/metrics"))
