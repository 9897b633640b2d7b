"""The custom resources that store Workloads and PodGroups. The API server validates by them."""

from kubeletkit.internal.model import Json
from kubeletkit.podgroups.names import KINDS, STORED_GROUP, VERSION

_WORD = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_TEXT = {"type": "string"}
_LABEL = {**_TEXT, "maxLength": 63, "pattern": f"^{_WORD}$"}
_NAME = {**_TEXT, "maxLength": 253, "pattern": rf"^{_WORD}(\.{_WORD})*$"}
_INT32 = {"type": "integer", "format": "int32"}


def _object(*required: str, **properties: Json) -> Json:
    return {"type": "object", "required": list(required), "properties": properties}


def _list(item: Json, key: str, most: int) -> Json:
    keyed = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}
    return {"type": "array", "items": item, "maxItems": most, **keyed}


def _ruled(schema: Json, rule: str, message: str) -> Json:
    return {**schema, "x-kubernetes-validations": [{"rule": rule, "message": message}]}


def _either(schema: Json, first: str, second: str) -> Json:
    message = f"exactly one of {first} and {second} must be set"
    return _ruled(schema, f"has(self.{first}) != has(self.{second})", message)


_POLICY = _object(basic=_object(), gang=_object("minCount", minCount={**_INT32, "minimum": 1}))
_CLAIM = _object("name", name=_LABEL, resourceClaimName=_NAME, resourceClaimTemplateName=_NAME)
_GROUP_FIELDS = {
    "schedulingPolicy": _either(_POLICY, "basic", "gang"),
    "resourceClaims": _list(
        _either(_CLAIM, "resourceClaimName", "resourceClaimTemplateName"), "name", 4
    ),
    "disruptionMode": _either(_object(single=_object(), all=_object()), "single", "all"),
    "priorityClassName": _NAME,
    "priority": _INT32,
}
_CONDITION = _object(
    "type",
    "status",
    type=_TEXT,
    status={**_TEXT, "enum": ["True", "False", "Unknown"]},
    reason=_TEXT,
    message=_TEXT,
    lastTransitionTime={**_TEXT, "format": "date-time"},
    observedGeneration={"type": "integer", "format": "int64"},
)
_GROUP_STATUS = _object(
    conditions=_list(_CONDITION, "type", 64),
    resourceClaimStatuses=_list(_object("name", name=_LABEL, resourceClaimName=_NAME), "name", 4),
)
_GROUP_SPEC = _ruled(
    _object(
        "schedulingPolicy",
        workloadRef=_object(
            "workloadName", "templateName", workloadName=_NAME, templateName=_LABEL
        ),
        **_GROUP_FIELDS,
    ),
    "has(self.resourceClaims) == has(oldSelf.resourceClaims)"
    " && (!has(self.resourceClaims) || self.resourceClaims == oldSelf.resourceClaims)",
    "resourceClaims is immutable",
)
_WORKLOAD_SPEC = _object(
    "podGroupTemplates",
    controllerRef=_object("kind", "name", apiGroup=_TEXT, kind=_TEXT, name=_TEXT),
    podGroupTemplates=_list(
        _object("name", "schedulingPolicy", name=_LABEL, **_GROUP_FIELDS), "name", 8
    ),
)
_VERSIONS: dict[str, Json] = {
    "podgroups": {
        "schema": {
            "openAPIV3Schema": _object(
                "spec", spec=_GROUP_SPEC, status={**_GROUP_STATUS, "default": {}}
            )
        },
        "subresources": {"status": {}},
    },
    "workloads": {"schema": {"openAPIV3Schema": _object("spec", spec=_WORKLOAD_SPEC)}},
}


def definition(resource: str) -> Json:
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "spec": {
            "group": STORED_GROUP,
            "scope": "Namespaced",
            "names": {"plural": resource, "kind": KINDS[resource]},
            "versions": [{"name": VERSION, "served": True, "storage": True, **_VERSIONS[resource]}],
        },
    }
