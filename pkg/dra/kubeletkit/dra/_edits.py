"""From what `prepare` or `attach` returned to a claim's CDI devices and statuses."""

import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

from kubeletkit.core import UsageError
from kubeletkit.dra import _status
from kubeletkit.dra._claim import AllocatedDevice, Claim
from kubeletkit.dra._status import DeviceStatus
from kubeletkit.internal.cdi import ContainerEdits
from kubeletkit.internal.cdi.names import parse_name
from kubeletkit.internal.cdi.spec import Spec
from kubeletkit.internal.model import Json

_NONE = ContainerEdits()


def devices_in(spec: Spec, claim_uid: str) -> list[str]:
    """The names of the devices that `Edits.to_cdi` put in a claim's file."""
    return [label.removeprefix(f"{claim_uid}-").partition("-")[2] for label in spec.devices]


def read_statuses(claim: Claim, answer: object) -> Json:
    """What `attach` returned, by the position of each device in the claim."""
    if not isinstance(statuses := {} if answer is None else answer, Mapping) or not all(
        key in claim.devices and isinstance(value, DeviceStatus) for key, value in statuses.items()
    ):
        raise UsageError(
            "attach() must return None, or a dict from items of claim.devices to DeviceStatus, "
            f"not {reprlib.repr(answer)}"
        )
    return {str(claim.devices.index(d)): _status.to_json(status) for d, status in statuses.items()}


@dataclass(frozen=True)
class Edits:
    """What each device adds to a container, and what any of them adds, once."""

    claim: Claim
    devices: Mapping[AllocatedDevice, ContainerEdits]
    common: ContainerEdits
    statuses: Json
    defined_elsewhere: Mapping[AllocatedDevice, str]

    @classmethod
    def read(cls, claim: Claim, answer: object) -> Self:
        if answer is None:
            answer = {}
        elif isinstance(answer, ContainerEdits):
            answer = {claim: answer}
        edits, statuses, names = {}, {}, {}
        for key, value in answer.items() if isinstance(answer, Mapping) else [(None, None)]:
            match value:
                case ContainerEdits() if key is claim or key in claim.devices:
                    edits[key] = value
                case str() if key in claim.devices and "=" in value:
                    parse_name(value)
                    names[key] = value
                case DeviceStatus() if key in claim.devices:
                    statuses[key] = value
                case (ContainerEdits(), DeviceStatus()) if key in claim.devices:
                    edits[key], statuses[key] = value
                case _:
                    raise UsageError(
                        "prepare() must return a dict from items of claim.devices, or the claim "
                        "itself, to ContainerEdits, or one ContainerEdits, "
                        f"not {reprlib.repr(answer)}. A device may also have a DeviceStatus, "
                        "(ContainerEdits, DeviceStatus), or a CDI name such as example.com/gpu=0"
                    )
        devices = {device: edits[device] for device in claim.devices if edits.get(device)}
        common = edits.get(claim, _NONE)
        elsewhere = {device: names[device] for device in claim.devices if device in names}
        return cls(claim, devices, common, read_statuses(claim, statuses), elsewhere)

    def plus(self, more: Mapping[AllocatedDevice, ContainerEdits]) -> Self:
        added = {device: self.devices.get(device, _NONE) + edits for device, edits in more.items()}
        return replace(self, devices={**self.devices, **added})

    def conflicts(self) -> Iterator[tuple[str, list[str]]]:
        """Each variable that gets several values, and who sets it. A container sees only one."""
        sources = [("the claim", self.common), *((d.name, e) for d, e in self.devices.items())]
        for variable in dict.fromkeys(name for _, edits in sources for name in edits.env):
            setters = [
                (who, edits.env[variable]) for who, edits in sources if variable in edits.env
            ]
            if len({value for _, value in setters}) > 1:
                yield variable, [who for who, _ in setters]

    def to_cdi(self, kind: str) -> tuple[Spec | None, list[list[str]]]:
        """The file, if any is needed, and the CDI names of each of the claim's devices."""
        devices, names = {}, []
        for position, device in enumerate(self.claim.devices):
            # The position tells apart two shares of one device.
            label = f"{self.claim.uid}-{position}-{device.name}"
            if edits := self.devices.get(device) or self._stand_in():
                devices[label] = edits
            names.append([f"{kind}={label}"] if edits else [])
            if device in self.defined_elsewhere:
                names[-1].append(self.defined_elsewhere[device])
        return Spec(kind, devices, self.common) if devices else None, names

    def _stand_in(self) -> ContainerEdits | None:
        """Common edits need a CDI device to bring them in, and that must have edits of its own.

        It repeats them, which changes nothing, but for hooks: those would run again.
        """
        if not self.common:
            return None
        return replace(self.common, hooks=()) or ContainerEdits(env={"KUBELETKIT_DRA": "1"})
