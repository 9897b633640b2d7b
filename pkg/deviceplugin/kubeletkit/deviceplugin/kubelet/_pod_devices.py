"""Which container holds which devices, and the checkpoint that remembers it."""

import base64
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from google.protobuf.message import DecodeError

from kubeletkit.deviceplugin.kubelet._inventory import Place
from kubeletkit.internal.convert import Via
from kubeletkit.internal.model import Json, init_containers, is_sidecar, uid
from kubeletkit.internal.store import Checkpoint
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2


def _reply(text: str) -> api_pb2.ContainerAllocateResponse:
    try:
        return api_pb2.ContainerAllocateResponse.FromString(base64.b64decode(text, validate=True))
    except DecodeError as error:
        raise ValueError(error) from error


@dataclass(frozen=True)
class Grant:
    """One container's devices of one resource, and the reply to replay at each start."""

    container: str
    resource: str
    devices: Mapping[str, Place]
    reply: Annotated[api_pb2.ContainerAllocateResponse, Via(str, _reply)]


@dataclass(frozen=True)
class _Saved:
    resources: list[str]
    pods: dict[str, list[Grant]]


class PodDevices:
    """The grants of every pod. Nothing is written until `save`."""

    def __init__(self, path: Path) -> None:
        self.checkpoint = Checkpoint(path, kind="device manager", version=1)
        self._pods: dict[str, list[Grant]] = {}
        self._holders: dict[str, dict[str, str]] = {}
        # Each pod's part of the checkpoint, so that saving does not encode the others again.
        self._encoded: dict[str, str] = {}

    def pods(self) -> set[str]:
        return set(self._pods)

    def holders(self, resource: str) -> Mapping[str, str]:
        """The UID of the pod that holds each device in use."""
        return self._holders.get(resource, {})

    def of_pod(self, pod_uid: str) -> list[Grant]:
        return self._pods.get(pod_uid, [])

    def of_container(self, pod_uid: str, container: str) -> dict[str, Grant]:
        return {g.resource: g for g in self.of_pod(pod_uid) if g.container == container}

    def reusable(self, pod: Json, resource: str) -> list[str]:
        """The devices of ordinary init containers that no longer-lived container has taken."""
        brief = {c["name"] for c in init_containers(pod) if not is_sidecar(c)}
        grants = [grant for grant in self.of_pod(uid(pod)) if grant.resource == resource]
        kept = {id_ for g in grants if g.container not in brief for id_ in g.devices}
        return list(dict.fromkeys(id_ for g in grants for id_ in g.devices if id_ not in kept))

    def add(self, pod_uid: str, grant: Grant) -> None:
        grants = self._pods.setdefault(pod_uid, [])
        grants.append(grant)
        self._holders.setdefault(grant.resource, {}).update(dict.fromkeys(grant.devices, pod_uid))
        self._encoded[pod_uid] = f"{_json(pod_uid)}:{_json([_encode(g) for g in grants])}"

    def remove(self, pod_uid: str) -> list[Grant]:
        self._encoded.pop(pod_uid, None)
        grants = self._pods.pop(pod_uid, [])
        for grant in grants:
            for id_ in grant.devices:
                self._holders[grant.resource].pop(id_, None)
        return grants

    def save(self, resources: Iterable[str]) -> None:
        """Write the grants and the names of the known resources. Raises OSError."""
        pods = ",".join(self._encoded.values())
        self.checkpoint.save_encoded(f'{{"resources":{_json(list(resources))},"pods":{{{pods}}}}}')

    def load(self) -> list[str] | None:
        """Restore the grants and return the known resources, or None with no checkpoint.

        Raises CorruptCheckpoint, having restored nothing.
        """
        if (saved := self.checkpoint.load_as(_Saved)) is None:
            return None
        for pod_uid, grants in saved.pods.items():
            for grant in grants:
                self.add(pod_uid, grant)
        return saved.resources


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _encode(grant: Grant) -> Json:
    return vars(grant) | {"reply": base64.b64encode(grant.reply.SerializeToString()).decode()}
