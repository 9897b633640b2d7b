"""What the layer serves, and what it keeps on the API server."""

GROUP = "scheduling.k8s.io"
STORED_GROUP = "scheduling.kubeletkit.dev"
VERSION = "v1beta1"
API = f"{GROUP}/{VERSION}"
STORED_API = f"{STORED_GROUP}/{VERSION}"
KINDS = {"podgroups": "PodGroup", "workloads": "Workload"}

SERVICE = "kubeletkit-podgroups"
SERVICE_PATH = f"/api/v1/namespaces/kube-system/services/{SERVICE}"
API_SERVICE_PATH = f"/apis/apiregistration.k8s.io/v1/apiservices/{VERSION}.{GROUP}"
WEBHOOKS_PATH = f"/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/{SERVICE}"


def definition_path(resource: str) -> str:
    return f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{resource}.{STORED_GROUP}"
