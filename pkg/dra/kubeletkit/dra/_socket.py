"""An instance's socket in `plugins_registry`, which serves registration and the DRA API alike.

Its name is new for every process, so instances never displace each other during a rolling upgrade.
"""

import contextlib
import hashlib
import os
import socket
from pathlib import Path

from kubeletkit.internal.rpc import MAX_SOCKET_PATH

_SUFFIX = "-{}-reg.sock"
_ID_DIGITS = 8


def fresh_path(directory: Path, driver: str) -> Path:
    return directory / (
        _stem(directory, driver) + _SUFFIX.format(os.urandom(_ID_DIGITS // 2).hex())
    )


def remove_abandoned(directory: Path, driver: str) -> None:
    """Remove the sockets of killed instances, which a kubelet would go on dialling for ever."""
    for path in directory.glob(_stem(directory, driver) + _SUFFIX.format("[0-9a-f]" * _ID_DIGITS)):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            try:
                probe.connect(os.fspath(path))
            except ConnectionRefusedError:
                path.unlink()


def _stem(directory: Path, driver: str) -> str:
    longest = directory / (driver + _SUFFIX.format("0" * _ID_DIGITS))
    if len(os.fsencode(longest)) <= MAX_SOCKET_PATH:
        return driver
    return hashlib.sha256(driver.encode()).hexdigest()[:8]
