"""`kubectl exec`, over a WebSocket. The first byte of each message names its channel."""

import asyncio
import json
from contextlib import suppress

from aiohttp import WSMsgType, web

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.model import Json
from kubeletkit.internal.tasks import Tasks
from kubeletkit.runtime import Container, Runtime
from kubeletkit.runtime.execution import Execution

_PROTOCOLS = ("v5.channel.k8s.io", "v4.channel.k8s.io")
_STDIN, _STDOUT, _STDERR, _STATUS, _RESIZE = range(5)
_CLOSE = 255


async def serve_exec(
    runtime: Runtime, _pod: Json, runs: list[Container], request: web.Request
) -> web.StreamResponse:
    if not (runs and runs[-1].running):
        raise web.HTTPNotFound(text=f'container not found ("{request.match_info["container"]}")')
    command = request.query.getall("command", [])
    if not command or any("\0" in word for word in command):
        raise web.HTTPBadRequest(text="exec needs a command, with no NUL character in it")
    socket = web.WebSocketResponse(protocols=_PROTOCOLS, compress=False)
    if not socket.can_prepare(request).protocol:
        raise web.HTTPBadRequest(
            text=f"the built-in node serves exec only over WebSockets ({', '.join(_PROTOCOLS)}), "
            "not SPDY: use kubectl 1.30 or later"
        )
    stdin, stdout, stderr, tty = (
        request.query.get(key) in ("1", "true") for key in ("input", "output", "error", "tty")
    )
    await socket.prepare(request)
    with suppress(ConnectionError):
        # As the kubelet does, so that a client knows the streams are open.
        await socket.send_bytes(bytes([_STDOUT if stdout else _STDERR if stderr else _STATUS]))
        try:
            async with runtime.exec(runs[-1], command, stdin=stdin, tty=tty) as execution:
                code = await _stream(socket, execution, {_STDOUT: stdout, _STDERR: stderr})
            status = None if code is None else exit_status(code)
        except (KubeletKitError, OSError) as error:
            message = f"Internal error occurred: error executing command in container: {error}"
            status = {"status": "Failure", "reason": "InternalError", "message": message}
        if status:
            await socket.send_bytes(bytes([_STATUS]) + json.dumps(status).encode())
        await socket.close()
    return socket


def exit_status(code: int) -> Json:
    if code == 0:
        return {"metadata": {}, "status": "Success"}
    return {
        "metadata": {},
        "status": "Failure",
        "reason": "NonZeroExitCode",
        "message": f"command terminated with non-zero exit code: exit code {code}",
        "details": {"causes": [{"reason": "ExitCode", "message": str(code)}]},
    }


async def _stream(
    socket: web.WebSocketResponse, execution: Execution, wanted: dict[int, bool]
) -> int | None:
    """Returns the exit code, or None if the client left first."""

    async def send(channel: int) -> None:
        with suppress(ConnectionError):
            while data := await execution.read(channel):
                if wanted[channel]:
                    await socket.send_bytes(bytes([channel]) + data)
                await asyncio.sleep(0)  # A flood of output must not hold up the node.

    async def finish() -> None:
        await asyncio.wait(outputs)
        with suppress(KubeletKitError):
            await execution.wait()

    async with Tasks() as tasks:
        outputs = [tasks.spawn(send(channel)) for channel in wanted]
        finished = tasks.spawn(finish())
        left = tasks.spawn(_receive(socket, execution))
        await asyncio.wait([finished, left], return_when=asyncio.FIRST_COMPLETED)
        if not finished.done():
            return None
    return await execution.wait()


async def _receive(socket: web.WebSocketResponse, execution: Execution) -> None:
    async for message in socket:
        if message.type not in (WSMsgType.BINARY, WSMsgType.TEXT) or not message.data:
            continue
        data = message.data.encode() if isinstance(message.data, str) else message.data
        if data[0] == _STDIN:
            await execution.write(data[1:])
        elif data == bytes([_CLOSE, _STDIN]):
            await execution.close_input()
        elif data[0] == _RESIZE:
            with suppress(ValueError, LookupError, TypeError, OverflowError, RecursionError):
                size = json.loads(data[1:])
                execution.resize(int(size["Width"]) & 0xFFFF, int(size["Height"]) & 0xFFFF)
