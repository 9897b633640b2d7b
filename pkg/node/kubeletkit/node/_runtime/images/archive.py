"""Finds the images in an OCI layout or a `docker save` archive."""

import hashlib
import json
import platform
import posixpath
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from kubeletkit.core._model import Json
from kubeletkit.node._runtime.images.tar import ArchiveError, Budget, Tar

T = TypeVar("T")

MAX_JSON_BYTES = 4 << 20
MAX_LAYERS = 256
MAX_IMAGES = 64
_MAX_NESTING = 4
_ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())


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
        for number, (member, content) in enumerate(tar.members()):
            name = posixpath.normpath(member.name)
            if content is not None:
                self._files[name] = scratch / str(number)
                with self._files[name].open("wb") as file:
                    shutil.copyfileobj(content, file, 1 << 16)
            elif member.issym() or member.islnk():  # How older Docker stores a repeated layer.
                base = posixpath.dirname(name) if member.issym() else ""
                self._links[name] = posixpath.normpath(posixpath.join(base, member.linkname))

    def images(self) -> list[Packed]:
        if "manifest.json" in self._files:
            found = [self._docker_image(entry) for entry in _few(self._json("manifest.json"))]
        elif "index.json" in self._files:
            found = list(self._oci_images())
        else:
            raise ArchiveError(
                "it has neither index.json nor manifest.json; make it with `docker save` or "
                "`podman save`, not `export`"
            )
        if not found:
            raise ArchiveError(f"it holds no image for linux/{_ARCHITECTURE}")
        return found

    def _docker_image(self, entry: Json) -> Packed:
        return self._image(
            _field(entry, "Config", str), _texts(entry, "Layers"), _texts(entry, "RepoTags")
        )

    def _oci_images(self) -> Iterator[Packed]:
        for top in _few(_field(self._json("index.json"), "manifests", list)):
            notes = _field(top, "annotations", dict)
            name = _field(notes, "io.containerd.image.name", str)
            reference = _field(notes, "org.opencontainers.image.ref.name", str)
            if not name and {":", "/"} & set(reference):  # Otherwise it is only a tag.
                name = reference
            if manifest := self._manifest([top]):
                layers = tuple(map(_blob, _field(manifest, "layers", list)))
                config = _blob(_field(manifest, "config", dict))
                yield self._image(config, layers, (name,) if name else ())

    def _manifest(self, descriptors: list[Json]) -> Json | None:
        """Descend through indexes to the manifest for this machine."""
        for _ in range(_MAX_NESTING):
            chosen = next(filter(lambda d: _fits(_field(d, "platform", dict)), descriptors), None)
            if chosen is None:
                return None
            document: Json = self._json(_blob(chosen))
            if not (descriptors := _field(document, "manifests", list)):
                return document
        raise ArchiveError(f"its indexes are nested more than {_MAX_NESTING} deep")

    def _image(self, config_name: str, layers: tuple[str, ...], names: tuple[str, ...]) -> Packed:
        config = self._json(config_name)
        if not _fits(config):
            built_for = f"{config.get('os')}/{config.get('architecture')}"
            raise ArchiveError(f"it is for {built_for[:40]!r}, and this is linux/{_ARCHITECTURE}")
        digests = _texts(_field(config, "rootfs", dict), "diff_ids")
        if len(layers) > MAX_LAYERS:
            raise ArchiveError(f"it has more than {MAX_LAYERS} layers")
        if len(layers) != len(digests):
            raise ArchiveError(f"it has {len(layers)} layers, but lists {len(digests)} digests")
        settings = _field(config, "config", dict)
        return Packed(
            id=f"sha256:{hashlib.sha256(self._file(config_name).read_bytes()).hexdigest()}",
            names=names,
            config=self._file(config_name),
            layers=tuple(zip(map(self._file, layers), digests, strict=True)),
            defaults={
                "entrypoint": _texts(settings, "Entrypoint"),
                "cmd": _texts(settings, "Cmd"),
                "env": dict(pair.partition("=")[::2] for pair in _texts(settings, "Env")),
                "user": _field(settings, "User", str),
                "working_dir": _field(settings, "WorkingDir", str),
                "stop_signal": _field(settings, "StopSignal", str),
            },
        )

    def _file(self, name: str) -> Path:
        name = posixpath.normpath(name)
        if file := self._files.get(self._links.get(name, name)):
            return file
        raise ArchiveError(f"it lacks {name[:200]!r}")

    def _json(self, name: str) -> Any:
        file = self._file(name)
        if file.stat().st_size > MAX_JSON_BYTES:
            raise ArchiveError(f"{name[:200]!r} is larger than {MAX_JSON_BYTES >> 20} MiB")
        try:
            return json.loads(file.read_bytes())
        except (ValueError, RecursionError):
            raise ArchiveError(f"{name[:200]!r} is not valid JSON") from None


def _fits(target: Json) -> bool:
    system, architecture = _field(target, "os", str), _field(target, "architecture", str)
    return system in ("", "linux") and architecture in ("", _ARCHITECTURE)


def _blob(descriptor: Json) -> str:
    return "blobs/" + _field(descriptor, "digest", str).replace(":", "/")


def _few(entries: object) -> list[Json]:
    if not isinstance(entries, list) or len(entries) > MAX_IMAGES:
        raise ArchiveError(f"its manifest must be a list of at most {MAX_IMAGES} images")
    return entries


def _field(holder: object, key: str, kind: type[T]) -> T:
    """A missing or null field is an empty one."""
    if not isinstance(holder, dict):
        raise ArchiveError(f"expected an object with {key}, found {type(holder).__name__}")
    value = kind() if holder.get(key) is None else holder[key]
    if not isinstance(value, kind):
        raise ArchiveError(f"{key} must be of type {kind.__name__}, not {type(value).__name__}")
    return value


def _texts(holder: Json, key: str) -> tuple[str, ...]:
    values = tuple(_field(holder, key, list))
    if not all(isinstance(value, str) for value in values):
        raise ArchiveError(f"{key} must be a list of strings")
    return values
