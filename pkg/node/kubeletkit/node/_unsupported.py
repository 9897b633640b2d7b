"""The parts of a pod that the built-in node ignores. No I/O."""

from collections.abc import Iterator

from kubeletkit.internal.model import Json, all_containers, ephemeral_containers
from kubeletkit.node._volumes.plugins import VOLUME_PLUGINS

_PROJECTIONS = {"configMap", "secret", "downwardAPI", "serviceAccountToken"}
_POD_FIELDS = (
    *("dnsConfig", "hostnameOverride"),
    *("runtimeClassName", "setHostnameAsFQDN", "subdomain"),
)
_PROFILES = ("seccompProfile", "appArmorProfile")


def unsupported(pod: Json) -> list[str]:
    """One sentence for each field that is set and has no effect."""
    found = [*_of_pod(pod["spec"])]
    for container in all_containers(pod) + ephemeral_containers(pod):
        fields = _of(container, pod["spec"].get("hostNetwork", False))
        found += (f'{field} of container "{container["name"]}"' for field in fields)
    sentences = [f"The built-in node ignores {field}" for field in found]
    for volume in pod["spec"].get("volumes") or ():
        for kind in sorted(volume.keys() - VOLUME_PLUGINS.keys() - {"name"}):
            sentences.append(
                f'The built-in node has no {kind} volumes: "{volume["name"]}" is an empty directory'
            )
    return sentences


def _of_pod(spec: Json) -> Iterator[str]:
    yield from (f"spec.{field}" for field in _POD_FIELDS if spec.get(field))
    if spec.get("hostUsers") is False:
        yield "spec.hostUsers"
    yield from (f"spec.{field}" for field in _of_context(spec))
    for volume in spec.get("volumes") or ():
        if (volume.get("emptyDir") or {}).get("sizeLimit"):
            yield f'sizeLimit of volume "{volume["name"]}"'
        for source in (volume.get("projected") or {}).get("sources") or ():
            for kind in sorted(source.keys() - _PROJECTIONS):
                yield f'{kind} of volume "{volume["name"]}"'


def _of(container: Json, host_network: bool) -> Iterator[str]:
    if container.get("volumeDevices"):
        yield "volumeDevices"
    if "stopSignal" in (container.get("lifecycle") or ()):
        yield "lifecycle.stopSignal"
    yield from _of_context(container)
    if container.get("restartPolicyRules"):
        yield "restartPolicyRules"
    # The API server fills in hostPort on the host's network, where it is true already.
    if not host_network and any(port.get("hostPort") for port in container.get("ports") or ()):
        yield "ports.hostPort"
    mounts = container.get("volumeMounts") or ()
    if any(mount.get("mountPropagation", "None") != "None" for mount in mounts):
        yield "mountPropagation"
    if any(mount.get("recursiveReadOnly", "Disabled") != "Disabled" for mount in mounts):
        yield "recursiveReadOnly"
    if any("fileKeyRef" in (var.get("valueFrom") or ()) for var in container.get("env") or ()):
        yield "env.valueFrom.fileKeyRef"
    for resource in (container.get("resources") or {}).get("limits") or ():
        if resource == "ephemeral-storage" or resource.startswith("hugepages-"):
            yield f"the {resource} limit"


def _of_context(holder: Json) -> Iterator[str]:
    context = holder.get("securityContext") or {}
    for field in _PROFILES:
        if (context.get(field) or {}).get("type", "Unconfined") != "Unconfined":
            yield f"securityContext.{field}"
    yield from (f"securityContext.{f}" for f in ("seLinuxOptions", "sysctls") if context.get(f))
