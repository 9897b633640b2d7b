"""The files that the instances of one plugin keep in the kubelet's directory."""

import contextlib
import logging
import os
import re
import socket
import zlib
from pathlib import Path

from kubeletkit.internal.rpc import MAX_SOCKET_PATH, check_socket_path

_log = logging.getLogger(__package__)

_SUFFIX = re.compile(r"-[0-9a-f]{8}\.sock")
_SUFFIX_LENGTH = len("-00000000.sock")


class PluginDirectory:
    """Names an instance's sockets, and lets its peers notice when it ends.

    Every instance holds `peers_file` open for writing. However it ends, SIGKILL included, the
    kernel closes the file, and inotify tells the others.
    """

    def __init__(self, path: Path, resource: str) -> None:
        self.path = path
        name = resource.partition("/")[2]
        room = MAX_SOCKET_PATH - len(os.fsencode(path)) - len("/") - _SUFFIX_LENGTH
        self._stem = name[: max(room, 1)]
        check_socket_path(self.new_socket())
        # A kubelet takes a file here for a checkpoint, unless its name begins with a dot.
        self.peers_file = path / f".{name}-{zlib.crc32(resource.encode()):08x}.peers"
        self._held: int | None = None

    def new_socket(self) -> Path:
        """A path that no kubelet can have on record as connected."""
        return self.path / f"{self._stem}-{os.urandom(4).hex()}.sock"

    def join(self) -> None:
        """Hold the peers' file, if that is not done or the file has been replaced since."""
        with contextlib.suppress(OSError):
            if self._held is not None and os.path.samestat(
                os.fstat(self._held), self.peers_file.stat()
            ):
                return
        self.leave()
        try:
            self._held = os.open(self.peers_file, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o660)
        except OSError as error:
            _log.warning("other instances will not notice when this one stops: %s", error)

    def leave(self) -> None:
        if self._held is not None:
            os.close(self._held)
            self._held = None

    def sweep(self) -> None:
        """Remove the sockets of instances that were killed. A kubelet would dial them for ever."""
        for path in self.path.glob(f"{self._stem}-*.sock"):
            ours = _SUFFIX.fullmatch(path.name.removeprefix(self._stem)) and path.is_socket()
            if ours and isinstance(connect_error(path), ConnectionRefusedError):
                with contextlib.suppress(OSError):
                    path.unlink()


def connect_error(path: Path) -> OSError | None:
    """Why nothing accepts connections at `path`, or None if something does."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(os.fsencode(path))
        except OSError as error:
            return error
    return None
