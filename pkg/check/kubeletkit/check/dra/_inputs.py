"""What the user adds to the cluster that a driver is checked in."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from kubeletkit.core import UsageError
from kubeletkit.dra.protocol import RESOURCE_API
from kubeletkit.internal.documents import Fields, load_documents
from kubeletkit.internal.model import Json


class Sourced(NamedTuple):
    source: str
    """What to call it in a message."""
    body: Json


@dataclass(frozen=True)
class Inputs:
    """`claims` are the specs of ResourceClaims, and `objects` whole manifests."""

    claims: Sequence[Sourced] = ()
    objects: Sequence[Sourced] = ()
    feature_gates: Mapping[str, bool] = field(default_factory=dict)
    driver: str | None = None
    """Which of the program's drivers to check. By default, the first to register."""

    @classmethod
    def load(
        cls,
        claim_files: Iterable[Path] = (),
        apply_files: Iterable[Path] = (),
        feature_gates: Mapping[str, bool] | None = None,
        driver: str | None = None,
    ) -> Self:
        """Read the files, or raise UsageError."""
        claims = [claim for path in claim_files for claim in _claims(path)]
        objects = [Sourced(str(path), m.raw) for path in apply_files for m in _manifests(path)]
        return cls(claims, objects, feature_gates or {}, driver)


def class_names(spec: Json) -> set[str]:
    """The DeviceClasses that a valid claim refers to."""
    return {
        choice["deviceClassName"]
        for request in (spec.get("devices") or {}).get("requests") or ()
        for choice in request.get("firstAvailable") or [request["exactly"]]
    }


def _manifests(path: Path) -> Iterator[Fields]:
    for document in load_documents(path):
        whole = Fields(document, str(path))
        for manifest in whole.sections("items") if whole.text("kind") == "List" else [whole]:
            for key in ("apiVersion", "kind"):
                manifest.text(key)
            manifest.section("metadata").text("name")
            yield manifest


def _claims(path: Path) -> list[Sourced]:
    """Other kinds are passed over, so that a sample pod's own file will do."""
    found = []
    for manifest in _manifests(path):
        kind, spec = manifest.text("kind"), manifest.section("spec")
        if kind in ("ResourceClaim", "ResourceClaimTemplate"):
            manifest.choice("apiVersion", [RESOURCE_API])
            source = f"{path}: {manifest.section('metadata').text('name')}"
            found.append(
                Sourced(source, (spec if kind == "ResourceClaim" else spec.section("spec")).raw)
            )
    if not found:
        raise UsageError(f"{path} holds no ResourceClaim or ResourceClaimTemplate")
    return found
