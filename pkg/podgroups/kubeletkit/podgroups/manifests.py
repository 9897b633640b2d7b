"""The objects through which the API server finds the layer."""

import base64

from kubeletkit.dra.rules import GROUP_LABEL
from kubeletkit.internal.kube import timestamp
from kubeletkit.internal.model import Json
from kubeletkit.podgroups import names, schemas

_LABEL_OF = f"{{}}.metadata.?labels[?'{GROUP_LABEL}'].orValue('')"


def manifests(port: int, authority: bytes, *, group_claims: bool) -> dict[str, Json]:
    """By path, in order: the API answers only once the rest is in place."""
    bundle = base64.b64encode(authority).decode()
    wanted = {
        names.WEBHOOKS_PATH: _webhooks(port, bundle, group_claims),
        **{names.definition_path(each): schemas.definition(each) for each in names.KINDS},
        names.SERVICE_PATH: {
            "apiVersion": "v1",
            "kind": "Service",
            "spec": {"type": "ExternalName", "externalName": "localhost"},
        },
        names.API_SERVICE_PATH: {
            "apiVersion": "apiregistration.k8s.io/v1",
            "kind": "APIService",
            # A change makes the API server, which backs off while the layer is down, look again.
            "metadata": {"annotations": {"kubeletkit.dev/started": timestamp(micro=True)}},
            "spec": {
                "group": names.GROUP,
                "version": names.VERSION,
                "service": {"namespace": "kube-system", "name": names.SERVICE, "port": port},
                "caBundle": bundle,
                # Those of the group's own v1 are 16600 and 15, and it must stay preferred.
                "groupPriorityMinimum": 16600,
                "versionPriority": 12,
            },
        },
    }
    for path, manifest in wanted.items():
        manifest.setdefault("metadata", {})["name"] = path.rpartition("/")[2]
    return wanted


def _webhooks(port: int, bundle: str, group_claims: bool) -> Json:
    def webhook(name: str, api: str, resources: list[str], when: str, *operations: str) -> Json:
        group, _, version = api.rpartition("/")
        rule = {"apiGroups": [group], "apiVersions": [version], "resources": resources}
        return {
            "name": f"{name}.{names.STORED_GROUP}",
            "clientConfig": {"url": f"https://127.0.0.1:{port}/admit/{name}", "caBundle": bundle},
            "rules": [{**rule, "operations": operations}],
            "matchConditions": [{"name": "concerned", "expression": when}],
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 30,
        }

    label, old_label = _LABEL_OF.format("object"), _LABEL_OF.format("oldObject")
    joins_or_leaves = f"{label} != (oldObject == null ? '' : {old_label})"
    edits_entries = (
        f"{label} != '' && object.spec.?resourceClaims != oldObject.spec.?resourceClaims"
    )
    webhooks = [
        webhook("stored", names.STORED_API, list(names.KINDS), "true", "CREATE", "UPDATE"),
        webhook(
            "pods", "v1", ["pods"], f"{joins_or_leaves} || {edits_entries}", "CREATE", "UPDATE"
        ),
    ]
    if group_claims:
        reserves = "object.?status.?reservedFor.orValue([]).exists(c, c.resource == 'pods')"
        status = ["resourceclaims/status"]
        webhooks.append(webhook("claims", "resource.k8s.io/*", status, reserves, "UPDATE"))
    return {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "MutatingWebhookConfiguration",
        "webhooks": webhooks,
    }
