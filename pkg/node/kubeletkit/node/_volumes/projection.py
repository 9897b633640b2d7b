"""The files of ConfigMap, Secret, downward API and projected volumes."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.model import Json
from kubeletkit.node._environment import ObjectKey, Objects, downward, object_data
from kubeletkit.node._node_status import NodeInfo

KINDS = ("configMap", "secret", "downwardAPI", "projected")
_OBJECT_KINDS = {"configMap": "configmap", "secret": "secret"}
_MISSING_KEY = {"configmap": "config", "secret": "secret"}

TokenKey = tuple[str, int]
"""The audience, and the seconds until it expires."""


class File(NamedTuple):
    data: bytes
    mode: int


def sources(volume: Json) -> list[Json]:
    """Any of these volumes, as the sources of a projected one."""
    if "projected" in volume:
        return list(volume["projected"].get("sources") or ())
    if "secret" in volume:
        return [{"secret": volume["secret"] | {"name": volume["secret"]["secretName"]}}]
    return [{kind: volume[kind]} for kind in KINDS if kind in volume]


def needed_objects(volume: Json) -> set[ObjectKey]:
    return {
        (kind, source[field]["name"])
        for source in sources(volume)
        for field, kind in _OBJECT_KINDS.items()
        if field in source
    }


def needed_tokens(volume: Json) -> set[TokenKey]:
    return {_token_key(source) for source in sources(volume) if "serviceAccountToken" in source}


def files(
    pod: Json, volume: Json, node: NodeInfo, objects: Objects, tokens: Mapping[TokenKey, str]
) -> dict[str, File]:
    """What the volume holds, by relative path. No I/O."""
    default_mode = next(volume[kind] for kind in KINDS if kind in volume).get("defaultMode", 0o644)
    found: dict[str, File] = {}

    def add(item: Json, data: bytes) -> None:
        path = os.path.normpath(item["path"])
        if path.startswith(("/", "..")) or path == ".":
            raise KubeletKitError(f"invalid path: {item['path']!r} is not inside the volume")
        found[path] = File(data, item.get("mode", default_mode))

    for source in sources(volume):
        if "serviceAccountToken" in source:
            add(source["serviceAccountToken"], tokens[_token_key(source)].encode())
        for item in (source.get("downwardAPI") or {}).get("items") or ():
            add(item, downward(pod, item, node).encode())
        for field in _OBJECT_KINDS.keys() & source.keys():
            kind, ref = _OBJECT_KINDS[field], source[field]
            obj = objects[kind, ref["name"]]
            if obj is None and not ref.get("optional"):
                raise KubeletKitError(f'{kind} "{ref["name"]}" not found')
            data = object_data(kind, obj or {})
            for item in ref.get("items") or [{"key": key, "path": key} for key in data]:
                if item["key"] in data:
                    add(item, data[item["key"]])
                elif not ref.get("optional"):
                    what = f"non-existent {_MISSING_KEY[kind]} key: {item['key']}"
                    raise KubeletKitError(f"{kind} references {what}")
    return found


def publish(directory: Path, content: Mapping[str, File], group: int | None = None) -> None:
    """Swap in all files at once, through the `..data` link that reloading programs watch."""
    directory.mkdir(parents=True, exist_ok=True)
    directory.chmod(0o755)
    if _holds(directory / "..data", content):
        version = Path(os.readlink(directory / "..data"))
    else:
        version = Path(tempfile.mkdtemp(prefix="..", dir=directory))
        for path, file in content.items():
            (version / path).parent.mkdir(parents=True, exist_ok=True)
            (version / path).write_bytes(file.data)
            (version / path).chmod(file.mode | (0 if group is None else 0o440))
            if group is not None:
                os.chown(version / path, -1, group)
        for parent, _, _ in os.walk(version):
            os.chmod(parent, 0o755)
        (directory / "..data_tmp").unlink(missing_ok=True)
        (directory / "..data_tmp").symlink_to(version.name)
        (directory / "..data_tmp").replace(directory / "..data")
    visible = {path.split("/")[0] for path in content}
    for entry in directory.iterdir():
        if entry.name in visible:
            visible.remove(entry.name)
        elif entry.is_symlink() and entry.name != "..data":
            entry.unlink()
        elif entry.name.startswith("..") and entry.name not in ("..data", version.name):
            shutil.rmtree(entry)
    for name in visible:
        (directory / name).symlink_to(f"..data/{name}")


def _holds(version: Path, content: Mapping[str, File]) -> bool:
    present = {
        os.path.relpath(Path(parent, name), version): Path(parent, name).read_bytes()
        for parent, _, names in os.walk(version)
        for name in names
    }
    return version.exists() and present == {path: file.data for path, file in content.items()}


def _token_key(source: Json) -> TokenKey:
    token = source["serviceAccountToken"]
    return token.get("audience", ""), token.get("expirationSeconds", 3600)
