"""Files that tell a container the attributes and network data of its devices, one a request."""

import contextlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from kubeletkit.dra import _attributes, rules
from kubeletkit.dra._claim import AllocatedDevice, Claim
from kubeletkit.dra.names import check_label
from kubeletkit.internal.cdi import ContainerEdits, Mount
from kubeletkit.internal.model import Json

_IN_CONTAINER = "/var/run/kubernetes.io/dra-device-attributes"
# A reader takes the first object whose version it knows.
_VERSIONS = ("metadata.resource.k8s.io/v1beta1", "metadata.resource.k8s.io/v1alpha1")


class MetadataFiles:
    """`statuses` are by a device's position in its claim, as in the journal."""

    def __init__(self, plugin_directory: Path, driver: str) -> None:
        self._directory = plugin_directory / "dra-device-metadata"
        self._driver = driver

    def write(self, claim: Claim, statuses: Json) -> Mapping[AllocatedDevice, ContainerEdits]:
        """Returns the mounts. One device of a request brings the file for all."""
        annotations = claim.raw["metadata"].get("annotations") or {}
        about: Json = {"metadata": {k: getattr(claim, k) for k in ("name", "namespace", "uid")}}
        folder = f"resourceclaims/{claim.name}"
        if entry := annotations.get(rules.ENTRY_ANNOTATION):
            check_label(f"the annotation {rules.ENTRY_ANNOTATION}", entry)
            folder, about["podClaimName"] = f"resourceclaimtemplates/{entry}", entry
        mounts = {}
        for request, positions in _by_request([d.request for d in claim.devices]).items():
            devices = [claim.devices[position] for position in positions]
            described = [
                {"driver": self._driver, "pool": d.pool, "name": d.name}
                | ({"attributes": _attributes.to_json(d.attributes)} if d.attributes else {})
                for d in devices
            ]
            path = self._path(claim.uid, request)
            path.parent.mkdir(parents=True, exist_ok=True)
            document = about | {"requests": [{"name": devices[0].request, "devices": described}]}
            _store(path, document, [statuses.get(str(position)) for position in positions])
            target = f"{_IN_CONTAINER}/{folder}/{request}/{self._driver}-metadata.json"
            mounts[devices[0]] = ContainerEdits(mounts=[Mount(str(path), target, ["ro", "bind"])])
        return mounts

    def update(self, claim: Json, statuses: Json) -> None:
        requests = [result["request"] for result in rules.results_for(claim, self._driver)]
        for request, positions in _by_request(requests).items():
            path = self._path(claim["metadata"]["uid"], request)
            if document := _load(path):
                _store(path, document, [statuses.get(str(position)) for position in positions])

    def remove(self, claim_uid: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._directory / claim_uid)

    def _path(self, claim_uid: str, request: str) -> Path:
        check_label("the request name", request)
        return self._directory / claim_uid / request / "metadata.json"


def _by_request(requests: list[str]) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for position, request in enumerate(requests):
        positions.setdefault(request.partition("/")[0], []).append(position)
    return positions


def _load(path: Path) -> Json:
    try:
        document: Json = json.loads(path.read_text().partition("\n")[0])
    except (FileNotFoundError, ValueError):
        return {}
    return document


def _store(path: Path, document: Json, statuses: list[Json | None]) -> None:
    for device, status in zip(document["requests"][0]["devices"], statuses, strict=True):
        if status and "networkData" in status:
            device["networkData"] = status["networkData"]
    old = _load(path)
    if old.get("requests") == document["requests"]:
        return
    generation = old.get("metadata", {}).get("generation", 0) + 1
    document = document | {"metadata": document["metadata"] | {"generation": generation}}
    lines = (document | {"apiVersion": each, "kind": "DeviceMetadata"} for each in _VERSIONS)
    text = "".join(json.dumps(line) + "\n" for line in lines)
    # In place, since a mount does not follow a rename, and in one write, so that it is never empty.
    path.touch()
    path.chmod(0o644)
    with path.open("r+") as file:
        file.write(text.ljust(path.stat().st_size))
