"""The parts of a pod that the built-in node ignores. No I/O.

It lists the fields that it honours or that are no node's business, so that a field which a later
Kubernetes adds is reported too.
"""

from collections.abc import Iterator

from kubeletkit.internal.model import Json, all_containers, ephemeral_containers
from kubeletkit.node._volumes.plugins import VOLUME_PLUGINS

_POD = """
    activeDeadlineSeconds affinity automountServiceAccountToken containers dnsConfig dnsPolicy
    enableServiceLinks ephemeralContainers hostAliases hostIPC hostNetwork hostPID hostUsers
    hostname hostnameOverride imagePullSecrets initContainers nodeName nodeSelector os overhead
    preemptionPolicy priority priorityClassName readinessGates resourceClaims resources
    restartPolicy schedulerName schedulingGates schedulingGroup securityContext serviceAccount
    serviceAccountName setHostnameAsFQDN shareProcessNamespace subdomain
    terminationGracePeriodSeconds tolerations topologySpreadConstraints volumes workloadRef
"""
_CONTAINER = """
    args command env envFrom image imagePullPolicy lifecycle livenessProbe name ports
    readinessProbe resizePolicy resources restartPolicy securityContext startupProbe stdin
    stdinOnce targetContainerName terminationMessagePath terminationMessagePolicy tty volumeMounts
    workingDir
"""
_SECURITY_CONTEXT = """
    allowPrivilegeEscalation capabilities fsGroup fsGroupChangePolicy privileged procMount
    readOnlyRootFilesystem runAsGroup runAsNonRoot runAsUser seLinuxChangePolicy supplementalGroups
    supplementalGroupsPolicy sysctls windowsOptions
"""
_MOUNT = "mountPath mountPropagation name readOnly subPath subPathExpr"
_VALUE_FROM = "configMapKeyRef fieldRef resourceFieldRef secretKeyRef"
_PROJECTION = "configMap downwardAPI secret serviceAccountToken"
_SWITCHED_OFF = ("Disabled", {"type": "Unconfined"})


def unsupported(pod: Json) -> list[str]:
    """One sentence for each field that is set and has no effect."""
    found = [*_of_pod(pod["spec"])]
    for container in all_containers(pod) + ephemeral_containers(pod):
        fields = dict.fromkeys(_of(container))
        found += (f'{field} of container "{container["name"]}"' for field in fields)
    sentences = [f"The built-in node ignores {field}" for field in found]
    for volume in pod["spec"].get("volumes") or ():
        for kind in sorted(volume.keys() - VOLUME_PLUGINS.keys() - {"name"}):
            sentences.append(
                f'The built-in node has no {kind} volumes: "{volume["name"]}" is an empty directory'
            )
    return sentences


def _of_pod(spec: Json) -> Iterator[str]:
    yield from _others(spec, _POD, "spec.")
    if spec.get("hostUsers") is False:
        yield "spec.hostUsers"
    yield from _others(spec.get("securityContext"), _SECURITY_CONTEXT, "spec.securityContext.")
    for volume in spec.get("volumes") or ():
        yield from (f'{field} of volume "{volume["name"]}"' for field in _of_volume(volume))


def _of_volume(volume: Json) -> Iterator[str]:
    yield from _others(volume.get("emptyDir"), "medium sizeLimit")
    for source in (volume.get("projected") or {}).get("sources") or ():
        yield from _others(source, _PROJECTION)


def _of(container: Json) -> Iterator[str]:
    yield from _others(container, _CONTAINER)
    yield from _others(container.get("lifecycle"), "postStart preStop", "lifecycle.")
    yield from _others(container.get("securityContext"), _SECURITY_CONTEXT, "securityContext.")
    for mount in container.get("volumeMounts") or ():
        yield from _others(mount, _MOUNT)
    for variable in container.get("env") or ():
        yield from _others(variable.get("valueFrom"), _VALUE_FROM, "env.valueFrom.")
    if "ephemeral-storage" in ((container.get("resources") or {}).get("limits") or ()):
        yield "the ephemeral-storage limit"


def _others(holder: Json | None, known: str, prefix: str = "") -> Iterator[str]:
    """The fields of `holder` that ask for something and are not among the words of `known`."""
    names = known.split()
    for field, value in (holder or {}).items():
        if field not in names and value and value not in _SWITCHED_OFF:
            yield prefix + field
