"""Makes an author's `prepare` and `unprepare` safe against repeats, crashes and reboots.

A claim is journalled as half done before either hook runs, and as prepared only once its CDI file
is written. So wherever the process dies, the next call finds one of:

    journal                              on prepare                  on unprepare
    nothing                              the hook                    nothing to do
    half done                            unprepare, then the hook    the hook
    prepared                             the recorded answer         the hook
    prepared, then a reboot or CDI loss  the hook, with state kept   the hook
"""

import contextlib
import copy
import logging
import reprlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from kubeletkit.core._cdi import ContainerEdits, Spec, spec_path, write_spec
from kubeletkit.core._errors import KubeletKitError, UsageError
from kubeletkit.core._kube import ApiError, Client, url
from kubeletkit.core._model import Json, name, namespace, quantities, uid
from kubeletkit.core._paths import KubeletPaths
from kubeletkit.core._store import discard
from kubeletkit.core._tasks import call_hook
from kubeletkit.dra import _journal, _rules
from kubeletkit.dra._claim import AllocatedDevice, Claim, State
from kubeletkit.dra._config import ConfigError, config_reader, parameters_for
from kubeletkit.dra._device import Device
from kubeletkit.dra._journal import Entry, Journal
from kubeletkit.dra._locks import Locks
from kubeletkit.dra._protocol import RESOURCE_API

_log = logging.getLogger(__name__)


class Hooks(Protocol):
    """The part of a `Driver` that concerns claims."""

    name: str
    config: type | None
    serialize: bool

    def prepare(self, claim: Claim) -> object: ...
    def unprepare(self, claim: Claim) -> object: ...


class Prepared(NamedTuple):
    """One of the scheduler's results, and the CDI names that hand its device to a container."""

    result: Json
    cdi_names: list[str]


@dataclass
class _Work:
    """One claim's journal entry, while this process holds the claim's lock."""

    journal: Journal
    entry: Entry

    def record(self, **changes: Any) -> None:
        entry = replace(self.entry, **changes)
        self.journal.save(uid(entry.claim), entry)
        self.entry = entry


class Preparer:
    """`devices()` gives the driver's current devices by name."""

    def __init__(
        self,
        hooks: Hooks,
        paths: KubeletPaths,
        client: Client,
        node: str,
        devices: Callable[[], Awaitable[Mapping[str, Device]]],
    ) -> None:
        self.journal = Journal(paths.plugins / hooks.name / "claims", hooks.name)
        self._hooks = hooks
        self._read_config = config_reader(hooks.config)
        self._client = client
        self._node = node
        self._devices = devices
        self._locks = Locks(paths.plugins / hooks.name)
        self._cdi = paths.cdi
        # A driver's name may begin with a digit, and a CDI vendor may not.
        self._kind = f"k8s.{hooks.name}/claim"

    async def prepare(
        self, claim_namespace: str, claim_name: str, claim_uid: str
    ) -> list[Prepared]:
        _journal.check_uid(claim_uid)
        # Taken before the first wait, so that a later unprepare cannot overtake this call.
        async with self._locks.local(claim_uid):
            claim = await self._fetch(claim_namespace, claim_name, claim_uid)
            offered = await self._devices()
            async with self._exclusive(claim_uid):
                entry = self.journal.load(claim_uid)
                if entry and (entry.boot is None or self._differ(entry.claim, claim)):
                    await self._undo(entry, offered)
                    entry = None
                if entry is None or not self._in_effect(entry):
                    entry = await self._do(entry or Entry(claim), offered)
        return list(map(Prepared, self._results(entry.claim), entry.cdi_names))

    async def unprepare(self, claim_uid: str) -> None:
        _journal.check_uid(claim_uid)
        async with self._locks.local(claim_uid):
            offered = await self._devices()
            async with self._exclusive(claim_uid):
                if entry := self.journal.load(claim_uid):
                    await self._undo(entry, offered)
                else:
                    # A process may have died while it wrote the first entry.
                    self.journal.remove(claim_uid)

    async def _do(self, entry: Entry, offered: Mapping[str, Device]) -> Entry:
        devices = []
        for result in self._results(entry.claim):
            if result["pool"] != self._node or result["device"] not in offered:
                raise KubeletKitError(
                    f"the device {result['pool']}/{result['device']} is not among those that "
                    f"this driver now has on node {self._node}"
                )
            devices.append(_allocated(result, self._config(entry.claim, result), offered))
        work = _Work(self.journal, entry.described(self._hooks.name, offered))
        work.record()
        answer = await _call(self._hooks.prepare, work, devices)
        edits = _edits_by_device(answer, devices)

        claim_uid = uid(entry.claim)
        # The position tells apart two shares of one device.
        labels = {d: f"{claim_uid}-{position}-{d.name}" for position, d in enumerate(devices)}
        if edits:
            spec = Spec(self._kind, {labels[device]: edits[device] for device in edits})
            write_spec(self._cdi, spec, claim_uid)
        work.record(
            boot=_journal.current_boot(),
            cdi_names=[[f"{self._kind}={labels[d]}"] if d in edits else [] for d in devices],
        )
        _log.info("prepared %s/%s", namespace(entry.claim), name(entry.claim))
        return work.entry

    async def _undo(self, entry: Entry, offered: Mapping[str, Device]) -> None:
        devices = []
        for result in self._results(entry.claim):
            config = None
            # Only a newer version of the driver can refuse it now, and that must not strand a pod.
            with contextlib.suppress(ConfigError):
                config = self._config(entry.claim, result)
            devices.append(_allocated(result, config, offered))
        work = _Work(self.journal, entry)
        work.record(boot=None)
        discard(self._spec_file(entry))
        await _call(self._hooks.unprepare, work, devices)
        self.journal.remove(uid(entry.claim))
        _log.info("unprepared %s/%s", namespace(entry.claim), name(entry.claim))

    async def _fetch(self, claim_namespace: str, claim_name: str, claim_uid: str) -> Json:
        what = f"ResourceClaim {claim_namespace}/{claim_name}"
        try:
            path = url("resourceclaims", claim_namespace, claim_name, api=RESOURCE_API)
            claim = await self._client.get(path)
        except ApiError as error:
            raise KubeletKitError(f"cannot read {what}: {error}") from error
        if uid(claim) != claim_uid:
            raise KubeletKitError(f"{what} was replaced: its UID is {uid(claim)}, not {claim_uid}")
        if not self._results(claim):
            raise KubeletKitError(f"{what} is not allocated any device of {self._hooks.name}")
        claim["metadata"].pop("managedFields", None)
        return claim

    def _exclusive(self, claim_uid: str) -> contextlib.AbstractAsyncContextManager[None]:
        return self._locks.shared("serialize" if self._hooks.serialize else claim_uid)

    def _results(self, claim: Json) -> list[Json]:
        return [r for r in _rules.allocated_devices(claim) if r["driver"] == self._hooks.name]

    def _differ(self, recorded: Json, claim: Json) -> bool:
        """A claim whose pod was force-deleted can be allocated anew before it is unprepared."""
        return self._results(recorded) != self._results(claim)

    def _config(self, claim: Json, result: Json) -> Any:
        entries = claim["status"]["allocation"]["devices"].get("config") or ()
        return self._read_config(parameters_for(entries, self._hooks.name, result["request"]))

    def _in_effect(self, entry: Entry) -> bool:
        same_boot = entry.boot == _journal.current_boot()
        return same_boot and (not any(entry.cdi_names) or self._spec_file(entry).exists())

    def _spec_file(self, entry: Entry) -> Path:
        return spec_path(self._cdi, self._kind, uid(entry.claim))


async def _call(
    hook: Callable[[Claim], object], work: _Work, devices: list[AllocatedDevice]
) -> object:
    def save(values: Json) -> None:
        if values != work.entry.state:
            work.record(state=values)

    claim = work.entry.claim
    state = State(work.entry.state, save)
    try:
        return await call_hook(
            hook,
            Claim(
                namespace=namespace(claim),
                name=name(claim),
                uid=uid(claim),
                devices=tuple(devices),
                state=state,
                raw=copy.deepcopy(claim),
            ),
        )
    finally:
        state.close()


def _allocated(result: Json, config: Any, offered: Mapping[str, Device]) -> AllocatedDevice:
    device = offered.get(result["device"])
    return AllocatedDevice(
        result["device"],
        request=result["request"],
        config=config,
        data=device.data if device else None,
        admin_access=bool(result.get("adminAccess")),
        share_id=result.get("shareID"),
        consumed_capacity=quantities(result.get("consumedCapacity")),
    )


def _edits_by_device(
    answer: object, devices: list[AllocatedDevice]
) -> dict[AllocatedDevice, ContainerEdits]:
    if answer is None:
        return {}
    if not isinstance(answer, Mapping) or not all(
        device in devices and isinstance(edits, ContainerEdits) for device, edits in answer.items()
    ):
        raise UsageError(
            "prepare() must return a dict from items of claim.devices to ContainerEdits, "
            f"not {reprlib.repr(answer)}"
        )
    return {device: edits for device, edits in answer.items() if edits}
