"""A container's variables, command line, host name and OOM score; the downward API. No I/O."""

import base64
import re
from collections.abc import Mapping

from kubeletkit.core import Quantity
from kubeletkit.images.store import Image
from kubeletkit.internal import model
from kubeletkit.internal.model import Json
from kubeletkit.node._node_status import NodeInfo
from kubeletkit.runtime import StartFailure

ObjectKey = tuple[str, str]
"""The kind, "configmap" or "secret", and the name, in the pod's namespace."""
Objects = Mapping[ObjectKey, Json | None]

MAX_EXPANSION = 128 * 1024  # The kernel's own limit on one argument or variable.

_MAX_HOSTNAME = 64
_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_SUBSCRIPT = re.compile(r"metadata\.(labels|annotations)\['(.*)'\]")
_KINDS = {"configmap": "ConfigMap", "secret": "Secret"}
_KEY_REFS = {"configMapKeyRef": "configmap", "secretKeyRef": "secret"}
_WHOLE_REFS = {"configMapRef": "configmap", "secretRef": "secret"}
_ESCAPES = str.maketrans({'"': '\\"', "\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"})


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Replace each `$(NAME)` that is defined, once. `$$` is a dollar sign."""
    size = len(text)

    def replace(match: re.Match[str]) -> str:
        nonlocal size
        value = "$" if match[1] is None else variables.get(match[1], match[0])
        size += len(value) - len(match[0])
        if size > MAX_EXPANSION:
            raise StartFailure.config(f"{text[:40]!r} expands to over {MAX_EXPANSION} characters")
        return value

    # Past the last parenthesis no reference can close; searching there would be quadratic.
    head, bracket, tail = text.rpartition(")")
    return _REFERENCE.sub(replace, head + bracket) + tail.replace("$$", "$")


def referenced_objects(container: Json) -> set[ObjectKey]:
    """The ConfigMaps and Secrets that `environment` will need."""
    holders = [var.get("valueFrom") or {} for var in container.get("env") or ()]
    holders += container.get("envFrom") or ()
    kinds = _KEY_REFS | _WHOLE_REFS
    return {(kinds[key], h[key]["name"]) for h in holders for key in kinds.keys() & h.keys()}


def service_variables(pod: Json, api_server: tuple[str, int]) -> dict[str, str]:
    """A pod with a network of its own finds the API server relayed to its loopback."""
    host, port = api_server
    return {
        "KUBERNETES_SERVICE_HOST": host if pod["spec"].get("hostNetwork") else "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": str(port),
        "KUBERNETES_SERVICE_PORT_HTTPS": str(port),
    }


def environment(
    pod: Json, container: Json, node: NodeInfo, objects: Objects, services: Mapping[str, str]
) -> dict[str, str]:
    """The variables that the pod's spec sets, over those that describe `services`."""
    env = dict(services)
    for source in container.get("envFrom") or ():
        for field in _WHOLE_REFS.keys() & source.keys():
            data = _variables(_WHOLE_REFS[field], source[field], objects)
            env |= {source.get("prefix", "") + key: value for key, value in data.items()}
    for variable in container.get("env") or ():
        source = variable.get("valueFrom") or {}
        if not source:
            env[variable["name"]] = expand(variable.get("value", ""), env)
        elif source.keys() & {"fieldRef", "resourceFieldRef"}:
            env[variable["name"]] = downward(pod, source, node, container["name"])
        for field in _KEY_REFS.keys() & source.keys():
            kind, ref = _KEY_REFS[field], source[field]
            data = _variables(kind, ref, objects)
            if ref["key"] in data:
                env[variable["name"]] = data[ref["key"]]
            elif not ref.get("optional"):
                where = f"{_KINDS[kind]} {model.namespace(pod)}/{ref['name']}"
                raise StartFailure.config(f"couldn't find key {ref['key']} in {where}")
    return env


def command_line(container: Json, image: Image, env: Mapping[str, str]) -> list[str]:
    """`command` replaces the image's entry point and its arguments; `args`, only the arguments."""
    command = [expand(word, env) for word in container.get("command") or ()]
    args = [expand(word, env) for word in container.get("args") or ()]
    words = [*command, *args] if command else [*image.entrypoint, *(args or image.cmd)]
    if not words:
        raise StartFailure.create("failed to generate spec: no command specified")
    return words


def downward(pod: Json, source: Json, node: NodeInfo, container_name: str = "") -> str:
    """The value of the `fieldRef` or `resourceFieldRef` in `source`."""
    if "fieldRef" in source:
        return _field(pod, source["fieldRef"]["fieldPath"], node)
    ref = source["resourceFieldRef"]
    name = ref.get("containerName") or container_name
    containers = model.all_containers(pod) + model.ephemeral_containers(pod)
    container = next((c for c in containers if c["name"] == name), None)
    if container is None:
        raise StartFailure.config(f"container {name} not found")
    side, _, resource = ref["resource"].partition(".")
    if side == "requests":
        amount = model.requests(container).get(resource)
    else:
        sources = (model.limits(container), model.limits(pod["spec"]), node.allocatable)
        amount = next(filter(None, (limits.get(resource) for limits in sources)), None)
    divisor = Quantity(ref.get("divisor") or 1) or Quantity(1)
    return str(-(-amount.milli // divisor.milli) if amount else 0)


def object_data(kind: str, obj: Json) -> dict[str, bytes]:
    encoded = obj.get("data" if kind == "secret" else "binaryData") or {}
    plain = {} if kind == "secret" else obj.get("data") or {}
    decoded = {key: base64.b64decode(value or "") for key, value in encoded.items()}
    return decoded | {key: value.encode() for key, value in plain.items()}


def hostname(pod: Json, node: NodeInfo) -> str:
    """The kernel's name for the pod. Raises `StartFailure` if that would be too long."""
    if pod["spec"].get("hostNetwork"):
        return node.name
    names = host_names(pod, node)
    name = names[0] if pod["spec"].get("setHostnameAsFQDN") else names[-1]
    if len(name) > _MAX_HOSTNAME:
        raise StartFailure(
            "FailedCreatePodSandBox",
            "Failed to create pod sandbox: failed to construct FQDN from pod hostname and cluster "
            f"domain, FQDN {name} is too long ({_MAX_HOSTNAME} characters is the max, "
            f"{len(name)} characters requested)",
        )
    return name


def host_names(pod: Json, node: NodeInfo) -> list[str]:
    """The pod's fully qualified name, if it has one, and its short one."""
    spec, override = pod["spec"], pod["spec"].get("hostnameOverride")
    short = str(override or spec.get("hostname") or model.name(pod))[:63].rstrip("-.")
    if override or not spec.get("subdomain"):
        return [short]
    return [f"{short}.{spec['subdomain']}.{model.namespace(pod)}.svc.{node.cluster_domain}", short]


def hosts_file(pod: Json, node: NodeInfo, ip: str = "127.0.0.1") -> str:
    """`ip` is the address that the pod's own names get."""
    on_host = bool(pod["spec"].get("hostNetwork"))
    lines = [
        f"# Kubernetes-managed hosts file{' (host network)' * on_host}.",
        "127.0.0.1\tlocalhost",
        "::1\tlocalhost ip6-localhost ip6-loopback",
        "\t".join([ip, *([node.name] if on_host else host_names(pod, node))]),
    ]
    if aliases := pod["spec"].get("hostAliases"):
        lines += ["", "# Entries added by HostAliases."]
        lines += ("\t".join([alias["ip"], *(alias.get("hostnames") or ())]) for alias in aliases)
    return "".join(f"{line}\n" for line in lines)


def oom_score_adj(pod: Json, container: Json, node_memory: int) -> int:
    """The kubelet's score: the more of the node a container requested, the later it is killed."""
    qos = model.qos_class(pod)
    if qos == "Guaranteed" or pod["spec"].get("priorityClassName") == "system-node-critical":
        return -997
    if qos == "BestEffort":
        return 1000
    request = _memory(model.requests(container))
    if container in model.init_containers(pod) and model.is_sidecar(container):
        # A sidecar is not killed before every container that it serves.
        request = max(request, min(_memory(model.requests(c)) for c in model.app_containers(pod)))
    if whole := _memory(model.pod_level(pod, "requests")):
        unclaimed = whole - _memory(model.aggregate(pod, model.requests))
        request += unclaimed // len(model.all_containers(pod))
    return min(max(1000 - 1000 * request // node_memory, 3), 999)


def _memory(resources: model.Resources) -> int:
    return resources["memory"].value if "memory" in resources else 0


def _variables(kind: str, ref: Json, objects: Objects) -> dict[str, str]:
    obj = objects[kind, ref["name"]]
    if obj is None and not ref.get("optional"):
        raise StartFailure.config(f'{kind} "{ref["name"]}" not found')
    data = object_data(kind, {"data": (obj or {}).get("data")})
    return {key: value.decode(errors="replace") for key, value in data.items()}


def _field(pod: Json, path: str, node: NodeInfo) -> str:
    section, _, key = path.partition(".")
    if subscript := _SUBSCRIPT.fullmatch(path):
        return str((pod["metadata"].get(subscript[1]) or {}).get(subscript[2], ""))
    if path in ("metadata.labels", "metadata.annotations"):
        pairs = sorted((pod["metadata"].get(key) or {}).items())
        return "\n".join(f'{name}="{value.translate(_ESCAPES)}"' for name, value in pairs)
    if key in ("hostIP", "hostIPs"):
        return node.ip
    if key in ("podIP", "podIPs"):
        return str((pod.get("status") or {}).get("podIP") or node.ip)
    return str(pod.get(section, {}).get(key, ""))
