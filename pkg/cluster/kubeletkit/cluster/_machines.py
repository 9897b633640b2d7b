"""A cluster's own copies of its machine files, which outlast changes to the originals."""

import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path

from kubeletkit.cluster._components.nodes import back_ends
from kubeletkit.cluster._errors import ClusterError
from kubeletkit.cluster._options import ClusterOptions
from kubeletkit.cluster.folder import Folder
from kubeletkit.internal.store import write_atomic


def read(options: ClusterOptions, folder: Folder) -> tuple[ClusterOptions, dict[Path, bytes]]:
    """Checks the machines. Returns options that name the copies, and the copies for `write`.

    A copy is named after its content, so a node that refuses a new one still has the old.
    """
    specs = {options.machine, *options.machines.values()}
    if specs == {None}:
        return options, {}
    from kubeletkit.machine import file  # Late, so that a plain start is quick.

    copies, kept = {}, {spec: spec for spec in specs}
    for spec in (spec for spec in specs if spec is not None):
        if file.is_shape(spec):
            machine = file.load(spec)
        else:
            machine = file.parse(data := file.content(spec), spec)
            copy = folder.config(f"machine-{hashlib.sha256(data).hexdigest()[:12]}.yaml")
            copies[copy], kept[spec] = data, str(copy)
        for back_end in back_ends(options):
            back_end.check_machine(machine)
    machines = {name: kept[spec] for name, spec in options.machines.items()}
    return dataclasses.replace(options, machine=kept[options.machine], machines=machines), copies


def write(copies: Mapping[Path, bytes]) -> None:
    for path, data in copies.items():
        try:
            write_atomic(path, data, sync=False)
        except OSError as error:
            raise ClusterError(f"cannot write {path}: {error.strerror}") from None
