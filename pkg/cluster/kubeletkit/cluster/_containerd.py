"""Puts images into containerd: loaded ones, pulled ones, and the two that the CRI proxy builds.

`command` imports an archive, and `folder` takes the files that are written on the way.
"""

import asyncio
import hashlib
import io
import itertools
import json
import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kubeletkit.cluster._errors import ClusterError
from kubeletkit.cluster._process import run
from kubeletkit.images.archive import Packed
from kubeletkit.images.host import HOST_IMAGE, host_image
from kubeletkit.images.pulled import PullRecords
from kubeletkit.images.store import check_layers, read_archive
from kubeletkit.internal.linux import ARCHITECTURE

_OCI = "application/vnd.oci.image"


async def install(
    command: Sequence[str], folder: Path, pause: str
) -> Callable[[str], Sequence[str]]:
    """Imports the host and pause images. Returns the binds that an image's id or name needs."""
    host = host_image()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        (host_root := Path(scratch, "host")).mkdir()
        host.write_root(host_root)
        config = {"Cmd": ["sh"], "Env": [f"{name}={text}" for name, text in host.env.items()]}
        host_id = write_archive(folder / "host.tar", f"{HOST_IMAGE}:latest", host_root, config)
        pause_root = Path(scratch, "pause")
        config = await _write_pause(pause_root)
        write_archive(folder / "pause.tar", pause, pause_root, config)
    await asyncio.gather(*(_import(command, folder / n) for n in ("host.tar", "pause.tar")))
    references = {host_id, HOST_IMAGE, f"{HOST_IMAGE}:latest"}
    return lambda reference: host.binds if reference in references else ()


async def load(command: Sequence[str], folder: Path, archive: Path, name: str | None) -> list[str]:
    """Imports a user's archive. The built-in node's reader goes first, so both nodes agree."""
    with tempfile.NamedTemporaryFile(dir=folder) as repacked:
        images = await asyncio.to_thread(_repack, archive, name, Path(repacked.name))
        await _import(command, Path(repacked.name), f"cannot load {archive}: ")
    names = [each for image in images for each in image.names]
    for each in names:
        PullRecords(folder).forget(each)  # From now on it wins over any registry.
    return names


async def add_pulled(
    command: Sequence[str], folder: Path, archive: Path, names: Sequence[str]
) -> str:
    """Imports an archive of one image under these names. Returns the image's id."""
    with tempfile.NamedTemporaryFile(dir=folder) as repacked:
        target = Path(repacked.name)
        images = await asyncio.to_thread(_repack, archive, names[0], target, names[1:])
        await _import(command, target)
    return images[0].id


def _repack(
    archive: Path, name: str | None, target: Path, aliases: Sequence[str] = ()
) -> list[Packed]:
    """Writes the images for this machine under their final names, as `docker save` would."""
    with read_archive(archive, name, target.parent) as read, tarfile.open(target, "w") as tar:
        images = [replace(image, names=(*image.names, *aliases)) for image in read]
        check_layers(images)
        files = [(image.config, *(file for file, _ in image.layers)) for image in images]
        for file in dict.fromkeys(itertools.chain(*files)):
            tar.add(file, file.name)
        manifest = [
            {"Config": config.name, "Layers": [f.name for f in layers], "RepoTags": image.names}
            for image, (config, *layers) in zip(images, files, strict=True)
        ]
        _add(tar, "manifest.json", json.dumps(manifest).encode())
        return images


async def _import(command: Sequence[str], archive: Path, context: str = "") -> None:
    code, output = await run(*command, str(archive))
    if code:
        raise ClusterError(context + output.strip()[-1000:])


def _add(tar: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(data)
    tar.addfile(member, io.BytesIO(data))


def write_archive(path: Path, name: str, root: Path, config: Mapping[str, Any]) -> str:
    """Writes a small folder as an OCI archive of one layer. Returns the image's id.

    The same files always give the same id, so a restart does not look like a new image.
    """
    blobs: dict[str, bytes] = {}

    def blob(media_type: str, content: bytes | Mapping[str, Any]) -> dict[str, Any]:
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(data).hexdigest()
        blobs[f"blobs/sha256/{digest}"] = data
        return {
            "mediaType": f"{_OCI}.{media_type}",
            "digest": f"sha256:{digest}",
            "size": len(data),
        }

    def timeless(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.mtime = member.uid = member.gid = 0
        member.uname = member.gname = ""
        return member

    with tarfile.open(fileobj=(files := io.BytesIO()), mode="w") as tar:
        for entry in sorted(root.iterdir()):
            tar.add(entry, entry.name, filter=timeless)
    layer = blob("layer.v1.tar", files.getvalue())
    image = blob(
        "config.v1+json",
        {
            "os": "linux",
            "architecture": ARCHITECTURE,
            "config": config,
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        },
    )
    manifest = blob("manifest.v1+json", {"schemaVersion": 2, "config": image, "layers": [layer]})
    manifest["annotations"] = {"io.containerd.image.name": name}
    blobs["index.json"] = json.dumps({"schemaVersion": 2, "manifests": [manifest]}).encode()
    blobs["oci-layout"] = b'{"imageLayoutVersion": "1.0.0"}'
    with tarfile.open(path, "w") as tar:
        for member_name, data in blobs.items():
            _add(tar, member_name, data)
    return str(image["digest"])


async def _write_pause(root: Path) -> dict[str, Any]:
    """A sandbox gets no mounts, so its image holds the machine's `sleep` and its libraries."""
    sleep, ldd = shutil.which("sleep"), shutil.which("ldd")
    if not (sleep and ldd):
        raise ClusterError("the real kubelet's sandbox image needs `sleep` and `ldd` on PATH")
    libraries = re.findall(r"(/\S+) \(0x", (await run(ldd, sleep))[1])
    for path in (sleep, *libraries):
        (copy := root / os.path.abspath(path).lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    search = ":".join(sorted({os.path.dirname(path) for path in libraries}))
    return {"Entrypoint": [sleep, "2147483647"], "Env": [f"LD_LIBRARY_PATH={search}"]}
