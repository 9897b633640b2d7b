"""Which pods use which claims on this node, checkpointed in the kubelet's own format."""

import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from kubeletkit.dra.rules import ClaimError
from kubeletkit.internal.convert import convert, member
from kubeletkit.internal.model import Json
from kubeletkit.internal.store import MAX_CHECKPOINT_BYTES, CorruptCheckpoint, write_atomic

Key = tuple[str, str]
"""A claim's namespace and name."""

_KIND = "DRACheckpoint"
_VERSION = "checkpoint.dra.kubelet.k8s.io/v1"


@dataclass(frozen=True)
class PreparedDevice:
    """One device in a driver's answer to `NodePrepareResources`."""

    driver: str
    pool: str
    device: str
    share_id: str | None = None
    requests: tuple[str, ...] = ()
    cdi_devices: tuple[str, ...] = ()

    def serves(self, request: str | None) -> bool:
        """Whether a container that names `request`, or none, gets this device."""
        return not request or not self.requests or request in self.requests


@dataclass(frozen=True)
class ClaimRecord:
    """A claim that its drivers may have begun to prepare, and so must be told to unprepare."""

    namespace: str
    name: str
    uid: str
    drivers: tuple[str, ...]
    pods: frozenset[str] = frozenset()
    devices: tuple[PreparedDevice, ...] = ()
    prepared: bool = False
    """Not checkpointed: a restart may have been a reboot, so the drivers are asked again."""

    @property
    def key(self) -> Key:
        """The namespace and the name."""
        return self.namespace, self.name

    @cached_property
    def encoded(self) -> str:
        """This record's part of the checkpoint, kept so that a save encodes only what changed."""
        return json.dumps(
            {
                "ClaimUID": self.uid,
                "ClaimName": self.name,
                "Namespace": self.namespace,
                "PodUIDs": {pod: {} for pod in sorted(self.pods)},
                "DriverState": {
                    driver: {"Devices": [_encode(d) for d in self.devices if d.driver == driver]}
                    for driver in self.drivers
                },
            }
        )

    @classmethod
    def decode(cls, entry: Json) -> Self:
        """Reads one entry of the checkpoint's `ClaimInfoStateList`."""
        drivers = convert(Json, entry["DriverState"])
        devices = tuple(
            PreparedDevice(
                driver,
                pool=convert(str, device["PoolName"]),
                device=convert(str, device["DeviceName"]),
                share_id=member(device, "ShareID", str) or None,
                requests=member(device, "RequestNames", tuple[str, ...]),
                cdi_devices=member(device, "CDIDeviceIDs", tuple[str, ...]),
            )
            for driver, state in drivers.items()
            for device in member(state, "Devices", list[Json])
        )
        namespace, name, uid = (
            convert(str, entry[k]) for k in ("Namespace", "ClaimName", "ClaimUID")
        )
        pods = frozenset(convert(Json, entry["PodUIDs"]))
        return cls(namespace, name, uid, tuple(drivers), pods, devices)


class ClaimInfoCache:
    """The records, by key. A change takes effect only once it is on disk."""

    def __init__(self, path: Path) -> None:
        """Load the checkpoint, of at most 64 MiB, or raise `CorruptCheckpoint`."""
        self._path = path
        self.records: Mapping[Key, ClaimRecord] = {}
        try:
            with path.open("rb") as file:
                self.records = {r.key: r for r in _parse(file.read(MAX_CHECKPOINT_BYTES + 1))}
        except FileNotFoundError:
            pass
        except (OSError, ValueError, KeyError, RecursionError) as error:
            raise CorruptCheckpoint(
                f"checkpoint {path} cannot be read: {error}. Removing it lets the node start, "
                "but the claims that it lists are then never unprepared"
            ) from error

    def of_pod(self, pod_uid: str) -> list[ClaimRecord]:
        return [record for record in self.records.values() if pod_uid in record.pods]

    def update(self, changed: Iterable[ClaimRecord]) -> None:
        """Store `changed`, and forget those of them that no pod uses."""
        merged = {**self.records, **{record.key: record for record in changed}}
        records = {key: record for key, record in merged.items() if record.pods}
        if (data := _data(records.values())) != _data(self.records.values()):
            content = json.dumps({"Data": data, "Checksum": zlib.crc32(data.encode())})
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                write_atomic(self._path, content)
            except OSError as error:
                raise ClaimError(f"checkpoint ResourceClaim state: {error}") from error
        self.records = records


def _data(records: Iterable[ClaimRecord]) -> str:
    listed = ",".join(record.encoded for record in records)
    return f'{{"kind":"{_KIND}","apiVersion":"{_VERSION}","ClaimInfoStateList":[{listed}]}}'


def _parse(content: bytes) -> list[ClaimRecord]:
    if len(content) > MAX_CHECKPOINT_BYTES:
        raise ValueError(f"it is larger than {MAX_CHECKPOINT_BYTES >> 20} MiB")
    envelope = json.loads(content)
    text = member(envelope, "Data", str)
    if zlib.crc32(text.encode()) != member(envelope, "Checksum", int):
        raise ValueError("its checksum does not match")
    data = json.loads(text)
    if (member(data, "kind", str), member(data, "apiVersion", str)) != (_KIND, _VERSION):
        raise ValueError(f"it is not a {_KIND} of version {_VERSION}")
    return [ClaimRecord.decode(entry) for entry in member(data, "ClaimInfoStateList", list[Json])]


def _encode(device: PreparedDevice) -> Json:
    return {
        "PoolName": device.pool,
        "DeviceName": device.device,
        "ShareID": device.share_id,
        "RequestNames": device.requests,
        "CDIDeviceIDs": device.cdi_devices,
    }
