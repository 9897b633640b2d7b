"""Running a command in a container, over the API server's WebSocket protocol."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.kube import Client

_STDOUT, _STDERR, _STATUS = 1, 2, 3


@dataclass(frozen=True)
class ExecResult:
    code: int
    stdout: str
    stderr: str


async def execute(client: Client, path: str, container: str, command: Sequence[str]) -> ExecResult:
    channels: defaultdict[int, bytes] = defaultdict(bytes)
    async with client.websocket(
        path,
        ["v5.channel.k8s.io", "v4.channel.k8s.io"],
        container=container,
        command=list(command),
        stdout="true",
        stderr="true",
    ) as socket:
        async for message in socket:
            if isinstance(message.data, bytes) and message.data:
                channels[message.data[0]] += message.data[1:]
    stdout, stderr = (channels[number].decode(errors="replace") for number in (_STDOUT, _STDERR))
    return ExecResult(exit_code(channels[_STATUS]), stdout, stderr)


def exit_code(status: bytes) -> int:
    if not status:
        raise KubeletKitError("the exec stream ended without a status")
    told = json.loads(status)
    if told.get("status") == "Success":
        return 0
    for cause in told.get("details", {}).get("causes", ()):
        if cause.get("reason") == "ExitCode":
            return int(cause["message"])
    raise KubeletKitError(f"exec failed: {told.get('message')}")
