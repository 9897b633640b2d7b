"""The names under which a kubelet and a driver find each other's services.

Each older version has the wire format of `v1`, less `Device.share_id`, so both sides use the `v1`
messages throughout.
"""

PLUGIN_TYPE = "DRAPlugin"
RESOURCE_API = "resource.k8s.io/v1"

# Entry in `supported_versions` -> gRPC service. Newest first.
DRA_SERVICES = {
    "v1.DRAPlugin": "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin",
    "v1beta1.DRAPlugin": "k8s.io.kubelet.pkg.apis.dra.v1beta1.DRAPlugin",
}
HEALTH_SERVICES = ("v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth")
