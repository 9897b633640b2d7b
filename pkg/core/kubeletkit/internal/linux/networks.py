"""Network namespaces, and the CNI plugins that link them.

A thread can leave the machine's network on its own, but without root it cannot return. So each
step inside a namespace gets a thread that ends with it.
"""

import json
import os
import socket
import subprocess
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from kubeletkit.core import KubeletKitError
from kubeletkit.internal import linux

T = TypeVar("T")

CNI_VERSION = "1.0.0"


class CniError(KubeletKitError):
    """A plugin failed, in its own words."""


@dataclass(frozen=True)
class NetworkNamespace:
    """One that is held by a descriptor. Its holder must `close` it."""

    descriptor: int

    @classmethod
    def create(cls, *addresses: str) -> Self:
        """A new one, whose only link is loopback, with these further addresses."""

        def inside() -> int:
            linux.unshare(linux.Namespace.NETWORK)
            linux.bring_up_loopback(*addresses)
            return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

        return cls(_in_own_thread(inside))

    @property
    def path(self) -> Path:
        """A name for it that our children can use."""
        return Path(f"/proc/{os.getpid()}/fd/{self.descriptor}")

    def call(self, work: Callable[[], T]) -> T:
        def inside() -> T:
            linux.setns(self.descriptor)
            return work()

        return _in_own_thread(inside)

    def open_socket(self, kind: socket.SocketKind = socket.SOCK_STREAM) -> socket.socket:
        """An IPv4 socket that does not block."""
        opened = self.call(lambda: socket.socket(socket.AF_INET, kind))
        opened.setblocking(False)
        return opened

    def cni(
        self, command: Literal["ADD", "DEL"], plugins: Path, config: Mapping[str, Any], peer: Path
    ) -> Any:
        """Have a plugin link the namespace at `peer` to this one, or unlink it. Blocks.

        The peer's end is its `eth0`, and its file's name is its id. Returns the plugin's result.
        """
        variables = {
            "CNI_COMMAND": command,
            "CNI_CONTAINERID": peer.name,
            "CNI_NETNS": str(peer),
            "CNI_IFNAME": "eth0",
            "CNI_PATH": str(plugins),
        }
        request = json.dumps({"cniVersion": CNI_VERSION, **config})
        done = self.call(
            lambda: subprocess.run(
                [plugins / config["type"]],
                input=request,
                env=variables,
                capture_output=True,
                text=True,
                check=False,
            )
        )
        if done.returncode:
            said = json.loads(done.stdout)["msg"] if done.stdout else done.stderr.strip()
            raise CniError(f'plugin type="{config["type"]}" failed ({command.lower()}): {said}')
        return json.loads(done.stdout or "null")

    def close(self) -> None:
        """Let go. It lasts for as long as a process, socket or mount holds it."""
        os.close(self.descriptor)


def _in_own_thread(work: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()
