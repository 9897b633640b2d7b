"""Finds the images in an OCI layout or a `docker save` archive."""

import hashlib
import json
import posixpath
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from kubeletkit.images.tar import ArchiveError, Budget, Tar
from kubeletkit.internal.convert import InvalidValue, member
from kubeletkit.internal.linux import ARCHITECTURE
from kubeletkit.internal.model import Json

T = TypeVar("T")

MAX_JSON_BYTES = 4 << 20
MAX_LAYERS = 256
MAX_IMAGES = 64
_MAX_NESTING = 4
_MAX_DESCRIPTORS = 4096
_PLATFORM = f"linux/{ARCHITECTURE}"
_BASE_VARIANTS = ("", "v1", "v8")  # What every amd64 or arm64 processor runs.

# Each kind may also come without a media type.
_INDEXES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
_MANIFESTS = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_CONFIGS = (
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
)
_LAYER_PREFIXES = ("application/vnd.oci.image.layer.", "application/vnd.docker.image.rootfs.")


class _Absent(ArchiveError):
    """What was looked for is not in the archive, or is for another platform."""


@dataclass(frozen=True, slots=True)
class Packed:
    """One image of an archive."""

    id: str
    names: tuple[str, ...]
    config: Path
    layers: tuple[tuple[Path, str], ...]
    """The file of each, and the digest of its uncompressed bytes."""
    defaults: Json
    """Fields of an `Image`."""

    def read_layers(self, budget: Budget) -> Iterator[Tar]:
        """Each layer in order. Its digest is checked when the caller asks for the next."""
        for number, (path, digest) in enumerate(self.layers, 1):
            with path.open("rb") as file:
                yield (layer := Tar(file, budget))
                if layer.digest() != digest:
                    raise ArchiveError(f"layer {number} is damaged: its digest does not match")


class Archive:
    """Spools an archive's files into `scratch`, under numbers and never under their own names."""

    def __init__(self, tar: Tar, scratch: Path) -> None:
        self._files: dict[str, Path] = {}
        self._links: dict[str, str] = {}
        self._descriptors = 0
        for number, (entry, content) in enumerate(tar.members()):
            name = posixpath.normpath(entry.name)
            if content is not None:
                self._files[name] = scratch / str(number)
                with self._files[name].open("wb") as file:
                    shutil.copyfileobj(content, file, 1 << 16)
            elif entry.issym() or entry.islnk():  # How older Docker stores a repeated layer.
                base = posixpath.dirname(name) if entry.issym() else ""
                self._links[name] = posixpath.normpath(posixpath.join(base, entry.linkname))

    def images(self) -> list[Packed]:
        if not self._files.keys() & {"manifest.json", "index.json"}:
            raise ArchiveError(
                "it has neither index.json nor manifest.json; make it with `docker save` or "
                "`podman save`, not `export`"
            )
        try:
            found = self._docker_images() if "manifest.json" in self._files else self._oci_images()
        except InvalidValue as error:
            raise ArchiveError(str(error)) from error
        if not found:
            raise ArchiveError(f"it holds no image for {_PLATFORM}")
        return found

    def _docker_images(self) -> list[Packed]:
        """Docker may list a tag once for each platform that it saved."""
        entries = _few(self._json("manifest.json"))
        ours = [entry for entry in entries if _fits(self._json(member(entry, "Config", str)))]
        kept = {tag for entry in ours for tag in _texts(entry, "RepoTags")}
        # One that has a tag of its own is refused, since it would otherwise be lost unnoticed.
        lost = [entry for entry in entries if not kept.issuperset(_texts(entry, "RepoTags"))]
        return [
            self._image(member(e, "Config", str), _texts(e, "Layers"), _texts(e, "RepoTags"))
            for e in lost or ours or entries
        ]

    def _oci_images(self) -> list[Packed]:
        """One image for each tag: the first for this machine, preferring the base CPU variant."""
        found: dict[str | int, list[tuple[str, Packed]]] = {}
        absent: dict[str | int, _Absent] = {}
        for number, top in enumerate(member(self._json("index.json"), "manifests", list)):
            # Entries with a platform and no tag are one image's alternatives.
            untagged = "" if member(top, "platform", dict) else number
            for tag, descriptor in self._manifests(top, "", 0):
                try:
                    if image := self._oci_image(descriptor, tag):
                        found.setdefault(tag or untagged, []).append(image)
                except _Absent as error:
                    absent.setdefault(tag or untagged, error)
        # A layout may leave blobs out, as one saved for a single platform does. That is an error
        # only if it costs a tagged image, or the only one.
        for key, reason in absent.items():
            if key not in found and (not found or (key and isinstance(key, str))):
                raise reason
        return [
            min(choices, key=lambda choice: choice[0] not in _BASE_VARIANTS)[1]
            for choices in _few(list(found.values()))
        ]

    def _manifests(self, descriptor: Json, tag: str, depth: int) -> Iterator[tuple[str, Json]]:
        """Descends through indexes to what may be images for this machine, each with its tag."""
        self._descriptors += 1
        if self._descriptors > _MAX_DESCRIPTORS:
            raise ArchiveError(f"its indexes have more than {_MAX_DESCRIPTORS} entries")
        notes = member(descriptor, "annotations", dict)
        if (
            member(descriptor, "mediaType", str) not in ("", *_INDEXES, *_MANIFESTS)
            or _is_artifact(descriptor)
            or notes.get("vnd.docker.reference.type") == "attestation-manifest"
            or not _fits(member(descriptor, "platform", dict))
        ):
            return
        if name := member(notes, "io.containerd.image.name", str):
            name += "" if _is_name(name) else ":latest"
        tag = tag or name or member(notes, "org.opencontainers.image.ref.name", str)
        try:
            document = self._json(_blob(descriptor))
        except _Absent:  # Reading it as a manifest will say so.
            document = {}
        if not (entries := member(document, "manifests", list)) and "manifests" not in document:
            yield tag, descriptor
        elif depth + 1 >= _MAX_NESTING:
            raise ArchiveError(f"its indexes are nested more than {_MAX_NESTING} deep")
        elif not _is_artifact(document):
            for entry in entries:
                yield from self._manifests(entry, tag, depth + 1)

    def _oci_image(self, descriptor: Json, tag: str) -> tuple[str, Packed] | None:
        """The CPU variant and the image. None for an artifact, such as a signature or an SBOM."""
        manifest = self._json(_blob(descriptor))
        config, listed = member(manifest, "config", dict), member(manifest, "layers", list)
        layers = [layer for layer in listed if _is_layer(layer)]
        if (
            _is_artifact(manifest)
            or member(config, "mediaType", str) not in ("", *_CONFIGS)
            or (listed and not layers)
        ):
            return None
        settings = self._json(_blob(config))
        # A layer of an unknown type is ignored, unless the root file system is made of it too.
        if len(_texts(member(settings, "rootfs", dict), "diff_ids")) == len(listed):
            layers = listed
        names = (tag,) if _is_name(tag) else ()
        variant = member(member(descriptor, "platform", dict) or settings, "variant", str)
        return variant, self._image(_blob(config), tuple(map(_blob, layers)), names)

    def _image(self, config_name: str, layers: tuple[str, ...], names: tuple[str, ...]) -> Packed:
        config = self._json(config_name)
        if not _fits(config):
            built_for = f"{config.get('os')}/{config.get('architecture')}"
            raise _Absent(f"it is for {built_for[:40]!r}, and this is {_PLATFORM}")
        rootfs = member(config, "rootfs", dict)
        if (kind := member(rootfs, "type", str)) not in ("", "layers"):
            raise ArchiveError(f"its root file system is of the unknown type {kind[:40]!r}")
        digests = _texts(rootfs, "diff_ids")
        if not all(digest.startswith("sha256:") for digest in digests):
            raise ArchiveError("its layers have digests other than sha256")
        if len(layers) > MAX_LAYERS:
            raise ArchiveError(f"it has more than {MAX_LAYERS} layers")
        if len(layers) != len(digests):
            raise ArchiveError(f"it has {len(layers)} layers, but lists {len(digests)} digests")
        settings = member(config, "config", dict)
        return Packed(
            id=f"sha256:{hashlib.sha256(self._file(config_name).read_bytes()).hexdigest()}",
            names=names,
            config=self._file(config_name),
            layers=tuple(zip(map(self._file, layers), digests, strict=True)),
            defaults={
                "entrypoint": _texts(settings, "Entrypoint"),
                "cmd": _texts(settings, "Cmd"),
                "env": dict(pair.partition("=")[::2] for pair in _texts(settings, "Env")),
                "user": member(settings, "User", str),
                "working_dir": member(settings, "WorkingDir", str),
                "stop_signal": member(settings, "StopSignal", str),
            },
        )

    def _file(self, name: str) -> Path:
        name = posixpath.normpath(name)
        if file := self._files.get(self._links.get(name, name)):
            return file
        raise _Absent(f"it lacks {name[:200]!r}")

    def _json(self, name: str) -> Any:
        file = self._file(name)
        if file.stat().st_size > MAX_JSON_BYTES:
            raise ArchiveError(f"{name[:200]!r} is larger than {MAX_JSON_BYTES >> 20} MiB")
        data = file.read_bytes()
        if name.startswith("blobs/sha256/") and not name.endswith(hashlib.sha256(data).hexdigest()):
            raise ArchiveError(f"{name[:200]!r} is damaged: its digest does not match")
        try:
            return json.loads(data)
        except (ValueError, RecursionError):
            raise ArchiveError(f"{name[:200]!r} is not valid JSON") from None


def _fits(target: Json) -> bool:
    system, architecture = member(target, "os", str), member(target, "architecture", str)
    return system in ("", "linux") and architecture in ("", ARCHITECTURE)


def _is_artifact(holder: Json) -> bool:
    """A descriptor of a plain image may repeat its configuration's media type here."""
    return member(holder, "artifactType", str) not in ("", *_CONFIGS)


def _is_layer(descriptor: Json) -> bool:
    kind = member(descriptor, "mediaType", str)
    return not kind or kind.startswith(_LAYER_PREFIXES) or "tar" in kind


def _is_name(tag: str) -> bool:
    """A layout may give a whole name, or only what follows the colon."""
    return ":" in tag or "/" in tag


def _blob(descriptor: Json) -> str:
    return "blobs/" + member(descriptor, "digest", str).replace(":", "/")


def _few(entries: list[T]) -> list[T]:
    if not isinstance(entries, list) or len(entries) > MAX_IMAGES:
        raise ArchiveError(f"its manifest must be a list of at most {MAX_IMAGES} images")
    return entries


def _texts(holder: Json, key: str) -> tuple[str, ...]:
    return member(holder, key, tuple[str, ...])
