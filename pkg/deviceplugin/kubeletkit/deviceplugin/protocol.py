"""What both ends of the device plugin API agree on."""

import re

VERSION = "v1beta1"
PLUGIN_TYPE = "DevicePlugin"
HEALTHY = "Healthy"
UNHEALTHY = "Unhealthy"

# The quota key "requests.<resource>" must itself have a domain of at most 253 characters.
_MAX_DOMAIN = 253 - len("requests.")
_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?")
_NAME = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")


def resource_name_problem(resource: str) -> str | None:
    """Why a kubelet would refuse this resource name, or None if it would not."""
    domain, slash, name = resource.partition("/")
    if not slash:
        return "it needs a domain, as in example.com/widget"
    if "kubernetes.io/" in resource:
        return "the kubernetes.io domain is reserved"
    if resource.startswith("requests."):
        return 'the prefix "requests." is reserved for quotas'
    if len(domain) > _MAX_DOMAIN or not all(map(_LABEL.fullmatch, domain.split("."))):
        return f"its domain must be a lower-case DNS name of at most {_MAX_DOMAIN} characters"
    if not _NAME.fullmatch(name):
        return (
            "the part after the slash must be 1 to 63 letters, digits, '-', '_' or '.', "
            "with a letter or digit at each end"
        )
    return None
