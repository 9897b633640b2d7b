"""A cluster's state folder: its layout, the proof that it is ours, and its removal.

The proof is the record, a file that names its own folder and belongs to the current user. No
process id is ever stored: a running cluster is reached through its socket, and every one of its
processes holds the folder's lock, so a free lock means that none is left.
"""

import contextlib
import errno
import fcntl
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kubeletkit.cluster._errors import ClusterError
from kubeletkit.core import KubeletPaths, UsageError
from kubeletkit.internal.linux.trees import remove_tree
from kubeletkit.internal.store import write_atomic

_KIND = "kubeletkit.cluster"
_VERSION = 2  # Version 1 is the same with a single node, so it is read as it is.
_RECORD = "cluster.json"
_MAX_RECORD = 1 << 20
_MAX_SOCKET_PATH = 107
_SYNTAX = '"#%,:?\\'
# The node has folders of its own at these paths.
_COVERED = ("/etc/cdi", "/run/cdi", "/run/kubeletkit", "/var/lib/kubelet")

# All that a cluster puts in its folder. Anything else there is the user's, and is left alone.
_FOLDERS = ("bin", "cdi", "config", "etcd", "images", "kubelet", "logs", "node", "pki", "run")
_FILES = ("kubeconfig",)


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def kubeconfig(self) -> Path:
        return self.path / "kubeconfig"

    @property
    def paths(self) -> KubeletPaths:
        return KubeletPaths(self.path / "kubelet", cdi=self.path / "cdi")

    @property
    def images(self) -> Path:
        return self.path / "images"

    @property
    def pki(self) -> Path:
        return self.path / "pki"

    @property
    def control_socket(self) -> Path:
        return self.path / "run/control.sock"

    @property
    def egress_socket(self) -> Path:
        return self.path / "run/egress.sock"

    @property
    def pull_socket(self) -> Path:
        return self.path / "run/pull.sock"

    @property
    def record(self) -> Path:
        return self.path / _RECORD

    def config(self, name: str) -> Path:
        return self.path / "config" / name

    def log(self, component: str) -> Path:
        return self.path / "logs" / f"{component}.log"

    def of_node(self, number: int) -> "Folder":
        """The first node shares the cluster's folder, and each other has one like it inside."""
        return self if number == 1 else Folder(self.path / f"node/{number}")

    def check_path(self, nodes: int = 1) -> None:
        """Refuses a folder whose sockets and layers could not be named, or the node not see."""
        for covered in _COVERED:
            if self.path.is_relative_to(os.path.realpath(covered)):
                raise UsageError(
                    f"the node has a {covered} of its own, so a cluster cannot be kept there; "
                    "choose another folder"
                )
        if odd := [char for char in str(self.path) if char in _SYNTAX or not char.isprintable()]:
            raise UsageError(
                f"the path {str(self.path)!r} has a {odd[0]!r}, which socket addresses and mount "
                "options cannot hold; choose another folder"
            )
        excess = len(os.fsencode(self.of_node(nodes).paths.kubelet_socket)) - _MAX_SOCKET_PATH
        if excess > 0:
            raise UsageError(
                f"{self.path} is {excess} bytes too long for the unix sockets inside it; "
                "choose a shorter folder"
            )

    def try_lock(self) -> int | None:
        """Returns a descriptor that holds the lock, or None while a cluster's process has it."""
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        if try_flock(descriptor):
            return descriptor
        os.close(descriptor)
        return None

    def claim(self, record: dict[str, Any]) -> None:
        """Takes an empty folder of this user's, or a killed cluster's. The caller has the lock."""
        if self.path.stat().st_uid != os.geteuid():
            raise UsageError(f"{self.path} belongs to another user; choose a folder of your own")
        if os.path.lexists(self.record):
            self.read()
            self.remove(keep_empty=True)
        elif any(self.path.iterdir()):
            raise UsageError(
                f"{self.path} holds files that are not a cluster's; choose an empty or new folder"
            )
        self.path.chmod(0o700)
        self.write(record)
        self.create()

    def create(self) -> None:
        for name in ("", *_FOLDERS):
            (self.path / name).mkdir(mode=0o700, exist_ok=True)

    def write(self, record: dict[str, Any]) -> None:
        head = {"kind": _KIND, "version": _VERSION, "folder": str(self.path)}
        write_atomic(self.record, json.dumps(record | head, indent=1).encode(), sync=False)

    def read(self) -> dict[str, Any]:
        """Returns the record. Raises unless it proves that this folder is our cluster's."""
        try:
            descriptor = os.open(self.record, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            with open(descriptor, "rb") as file:
                owner = os.fstat(descriptor).st_uid
                record = json.loads(file.read(_MAX_RECORD) or b"")
        except (FileNotFoundError, NotADirectoryError):
            raise ClusterError(
                f"there is no cluster in {self.path}; `kubeletkit cluster up` starts one"
            ) from None
        except OSError as error:
            raise ClusterError(f"cannot read {self.record}: {self.cause(error)}") from None
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict) or record.get("kind") != _KIND:
            raise ClusterError(f"{self.record} is not a cluster's record, so it is left alone")
        if owner != os.geteuid():
            raise ClusterError(f"the cluster in {self.path} belongs to user {owner}; be that user")
        if record.get("version") not in (1, _VERSION):
            raise ClusterError(
                f"the cluster in {self.path} has format {record.get('version')!r:.20}, not "
                f"{_VERSION}; use the kubeletkit release that started it"
            )
        if record.get("folder") != str(self.path):
            raise ClusterError(
                f"{self.path} was copied or moved from {record.get('folder')!r:.200}, so it is "
                "left alone; move it back, or delete it by hand"
            )
        return record

    def cause(self, error: OSError) -> str:
        """Says why something in the folder could not be used, and what may help."""
        with contextlib.suppress(OSError):
            if error.errno == errno.EACCES and (owner := self.path.stat().st_uid) != os.geteuid():
                return f"the folder belongs to user {owner}; be that user, or choose another folder"
        return error.strerror or str(error)

    def empty_cdi(self) -> None:
        _remove(self.paths.cdi)
        self.paths.cdi.mkdir(mode=0o700, exist_ok=True)

    def remove(self, *, keep_empty: bool) -> None:
        """Deletes what the cluster made. The record goes last, so a failure can be retried."""
        for name in (*_FOLDERS, *_FILES, _RECORD):
            _remove(self.path / name)
        if not keep_empty:
            with contextlib.suppress(OSError):  # The user has put files of their own there.
                self.path.rmdir()


def try_flock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _remove(path: Path) -> None:
    try:
        remove_tree(path)
    except OSError as error:
        raise ClusterError(f"cannot delete {error.filename}: {error.strerror}") from None
