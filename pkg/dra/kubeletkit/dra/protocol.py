"""The names under which a kubelet and a driver find each other's services.

Each older version has the wire format of `v1`, less `Device.share_id`, so both sides use the `v1`
messages throughout.
"""

from collections.abc import Iterable, Sequence

from kubeletkit.core import KubeletKitError

PLUGIN_TYPE = "DRAPlugin"
RESOURCE_API = "resource.k8s.io/v1"

# Entry in `supported_versions` -> gRPC service. Newest first.
DRA_SERVICES = {
    "v1.DRAPlugin": "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin",
    "v1beta1.DRAPlugin": "k8s.io.kubelet.pkg.apis.dra.v1beta1.DRAPlugin",
}
HEALTH_SERVICES = ("v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth")


def choose_service(driver: str, endpoint: str, versions: Sequence[str]) -> str:
    """The first DRA service in the driver's own order that we know, or the kubelet's refusal."""
    for version in versions:
        if version in DRA_SERVICES:
            return version
    cause = (
        f"none of services supported by the plugin ({_quoted(versions)}) "
        f"are supported by the kubelet ({_quoted(DRA_SERVICES)})"
        if versions
        else "empty list of supported gRPC services (aka supported versions)"
    )
    raise KubeletKitError(
        f"invalid supported gRPC versions of DRA driver plugin {driver} at endpoint {endpoint}: "
        + cause
    )


def _quoted(names: Iterable[str]) -> str:
    return "[" + " ".join(f'"{name}"' for name in names) + "]"
