"""What is on disk about each claim: a file a claim, so that no claim can harm another."""

import functools
import logging
import os
import re
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from kubeletkit.core import UsageError
from kubeletkit.dra import rules
from kubeletkit.dra._device import Device
from kubeletkit.dra._ownership import Hold, counts
from kubeletkit.internal import model
from kubeletkit.internal.model import Json
from kubeletkit.internal.store import Checkpoint, CorruptCheckpoint, discard

_log = logging.getLogger(__name__)

_UID = re.compile(r"[A-Za-z0-9]([A-Za-z0-9-]{0,62}[A-Za-z0-9])?")
# `Entry.devices` and `statuses` are stored inside the claim. The first release refuses a file with
# a fifth key of its own, and has to read ours during a rollout and after a rollback.
_DEVICES = "kubeletkit.dev/devices"
_STATUSES = "kubeletkit.dev/statuses"
# A mode bit marks an entry as half done when there is no room to write it anew.
_HALF_DONE = stat.S_ISVTX


@dataclass(frozen=True)
class Entry:
    """A claim that the author's `prepare` has been called for.

    Attributes:
        claim: the ResourceClaim, which may be gone from the API by the time it is unprepared.
        state: the author's notes.
        boot: the boot in which `prepare` last succeeded. None means half done: `prepare` has not
            succeeded yet, or `unprepare` has begun.
        cdi_names: the CDI names of each of the claim's devices.
        devices: by name, whether each device was shared and what it consumed, since it may have
            left the driver's list by the time that matters. The first release recorded none.
            A device of a network pool is there as `pool/name`, with its attributes.
        statuses: what the author has said about each device, by its position in the claim.
    """

    claim: Json
    state: Json = field(default_factory=dict)
    boot: str | None = None
    cdi_names: list[list[str]] = field(default_factory=list)
    devices: Json = field(default_factory=dict)
    statuses: Json = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{model.namespace(self.claim)}/{model.name(self.claim)}"

    def described(self, driver: str, offered: Mapping[str, Device]) -> "Entry":
        """This entry, with what `offered` says of the devices that it has no record of."""
        results = rules.results_for(self.claim, driver)
        names = map(self.name_of, results)
        found = {device: _describe(offered[device]) for device in names if device in offered}
        return replace(self, devices=found | self.devices)

    def name_of(self, result: Json) -> str:
        """What a device is known by on this node."""
        remote = remote_name(result)
        return remote if remote in self.devices else str(result["device"])

    def holds(self, driver: str) -> Iterator[Hold]:
        for result in rules.results_for(self.claim, driver):
            if not result.get("adminAccess"):
                known = self.devices.get(device := self.name_of(result), {})
                yield Hold(
                    device,
                    model.namespace(self.claim),
                    model.name(self.claim),
                    model.uid(self.claim),
                    shared=bool(result.get("shareID")),  # A server may not keep `Device.shared`.
                    consumes=counts(known.get("consumes", {})),
                )


def remote_name(result: Json) -> str:
    return f"{result['pool']}/{result['device']}"


def _describe(device: Device) -> Json:
    consumes = {
        source.name: {counter: str(amount) for counter, amount in amounts.items()}
        for source, amounts in device.consumes.items()
    }
    return {"shared": device.shared, "consumes": consumes}


def check_uid(uid: str) -> None:
    """A UID comes from a peer, and becomes part of file names."""
    if not _UID.fullmatch(uid):
        raise UsageError(f"{uid[:80]!r} is not the UID of a ResourceClaim")


@functools.cache
def current_boot() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return "unknown"


class _Seen(NamedTuple):
    """A file as it last was when it could be read."""

    revision: object = None
    entry: Entry | None = None
    holds: tuple[Hold, ...] = ()
    damaged: bool = False


class Journal:
    """The entries in `directory`, which other instances of `driver` read and write too."""

    def __init__(self, directory: Path, driver: str) -> None:
        self.directory = directory
        self._driver = driver
        self._seen: dict[str, _Seen] = {}

    def load(self, uid: str) -> Entry | None:
        checkpoint = self._checkpoint(uid)
        try:
            if (entry := checkpoint.load_as(Entry)) is None:
                return None
            devices, statuses = entry.claim.pop(_DEVICES, {}), entry.claim.pop(_STATUSES, {})
            entry = replace(entry, devices=devices, statuses=statuses)
            list(entry.holds(self._driver))  # So that a malformed entry fails on loading.
            half_done = checkpoint.path.stat().st_mode & _HALF_DONE
            return replace(entry, boot=None) if half_done else entry
        except FileNotFoundError:
            return None
        except (CorruptCheckpoint, TypeError, ValueError, KeyError, AttributeError) as error:
            cause = error if isinstance(error, CorruptCheckpoint) else checkpoint.corrupt(error)
            raise CorruptCheckpoint(
                f"{cause}. Undo by hand what was prepared for this claim, then remove the file"
            ) from None

    def save(self, uid: str, entry: Entry) -> None:
        data = vars(entry).copy()
        data["claim"] = {**entry.claim, _DEVICES: data.pop("devices")}
        if statuses := data.pop("statuses"):
            data["claim"][_STATUSES] = statuses
        self._checkpoint(uid).save(data)
        self._seen[uid] = self._see(entry)

    def mark_half_done(self, uid: str) -> None:
        """Have the entry read with `boot=None` until it is next saved. Works on a full disk."""
        self._checkpoint(uid).path.chmod(0o600 | _HALF_DONE)

    def remove(self, uid: str) -> None:
        discard(self._checkpoint(uid).path)

    def uids(self) -> list[str]:
        try:
            files = map(os.path.splitext, os.listdir(self.directory))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return []
        return [stem for stem, suffix in files if suffix == ".json" and _UID.fullmatch(stem)]

    def entries(self) -> dict[str, Entry]:
        """The entries on disk now, by UID. A damaged one counts as it was last seen, if ever."""
        self._refresh()
        return {uid: seen.entry for uid, seen in self._seen.items() if seen.entry}

    def holds(self, offered: Mapping[str, Device]) -> list[Hold]:
        """The devices held now. `offered` speaks for those that were recorded by name alone."""
        self._refresh()
        return [
            hold if hold.device in seen.entry.devices else hold.of(offered)
            for seen in self._seen.values()
            if seen.entry
            for hold in seen.holds
        ]

    def unknown(self) -> list[str]:
        """The UIDs that `holds` last left out, never having seen their files whole."""
        return [uid for uid, seen in self._seen.items() if not seen.entry]

    def _refresh(self) -> None:
        """Read the files that have changed since the last time, or could not be read then."""
        known = {}
        for uid in self.uids():
            seen = self._seen.get(uid, _Seen())
            try:
                status = os.stat(f"{self.directory}/{uid}.json")
                revision = status.st_ino, status.st_ctime_ns, status.st_size
                if seen.revision != revision:
                    seen = self._see(self.load(uid), revision)
            except FileNotFoundError:
                continue
            except (OSError, CorruptCheckpoint) as error:
                if not seen.damaged:
                    _log.error("%s", error)
                seen = seen._replace(damaged=True)
            known[uid] = seen
        self._seen = known

    def _see(self, entry: Entry | None, revision: object = None) -> _Seen:
        return _Seen(revision, entry, tuple(entry.holds(self._driver)) if entry else ())

    def _checkpoint(self, uid: str) -> Checkpoint:
        return _checkpoint(self.directory, uid)


@functools.lru_cache(maxsize=64)  # One prepare asks four times, and paths are slow to build.
def _checkpoint(directory: Path, uid: str) -> Checkpoint:
    check_uid(uid)
    return Checkpoint(directory / f"{uid}.json", kind="PreparedClaim", version=1)
