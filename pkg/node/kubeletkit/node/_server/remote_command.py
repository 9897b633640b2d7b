"""`kubectl exec` and `kubectl attach`: a process's streams, over a WebSocket or SPDY."""

import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial

from aiohttp import web

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.model import Json
from kubeletkit.internal.tasks import Tasks
from kubeletkit.node._server import spdy
from kubeletkit.node._server.channels import (
    Channel,
    WebSocketChannels,
    accept_websocket,
    first_of,
    is_websocket,
)
from kubeletkit.runtime import STDERR, STDOUT, Console, Container, Runtime, closes_input

Channels = Mapping[str, Channel]
"""Those that the client asked for, by their names in `_STREAMS`."""

_STREAMS = ("stdin", "stdout", "stderr", "error", "resize")  # A WebSocket numbers them so.
_QUERY_KEYS = {"stdin": "input", "stdout": "output", "stderr": "error", "resize": "tty"}
_OUTPUTS = {STDOUT: "stdout", STDERR: "stderr"}
_OVER_WEBSOCKET = [f"{v}channel.k8s.io" for v in ("v5.", "v4.", "v4.base64.", "", "base64.")]
_OVER_SPDY = [f"{v}channel.k8s.io" for v in ("v4.", "v3.", "v2.", "")]


async def serve_exec(
    runtime: Runtime, _pod: Json, _spec: Json, runs: list[Container], request: web.Request
) -> web.StreamResponse:
    container = _running(runs, request)
    command = request.query.getall("command", [])
    if not command or any("\0" in word for word in command):
        raise web.HTTPBadRequest(text="exec needs a command, with no NUL character in it")

    async def execute(channels: Channels) -> int:
        stdin, tty = "stdin" in channels, _asks_for(request, "tty")
        async with runtime.exec(container, command, stdin=stdin, tty=tty) as run, Tasks() as tasks:
            tasks.spawn(_copy_sizes(channels, run))
            if stdin:
                tasks.spawn(_copy_input(channels["stdin"], run))
            await run.copy_output(partial(_send, channels))
            return await run.wait()

    return await _serve(request, execute, "error executing command in container")


async def serve_attach(
    runtime: Runtime, _pod: Json, spec: Json, runs: list[Container], request: web.Request
) -> web.StreamResponse:
    container = _running(runs, request)

    async def attach(channels: Channels) -> int:
        async with runtime.attach_container(container) as console, Tasks() as tasks:
            tasks.spawn(_copy_sizes(channels, console))
            ends = [console.copy_output(partial(_send, channels))]
            if "stdin" in channels and spec.get("stdin"):
                copying = _copy_input(channels["stdin"], console)
                # As with containerd: if the container's input stays open, the client is detached.
                if closes_input(spec):
                    tasks.spawn(copying)
                else:
                    ends.append(copying)
            elif "stdin" in channels:
                channels["stdin"].discard_input()
            await first_of(*ends)
        return 0

    return await _serve(request, attach, "error attaching to container")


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


def _running(runs: list[Container], request: web.Request) -> Container:
    if not (runs and runs[-1].running):
        raise web.HTTPNotFound(text=f'container not found ("{request.match_info["container"]}")')
    return runs[-1]


def _asks_for(request: web.Request, key: str) -> bool:
    return request.query.get(key) in ("1", "true")


async def _serve(
    request: web.Request, run: Callable[[Channels], Awaitable[int]], failing: str
) -> web.StreamResponse:
    """Upgrade, `run` with the client's channels, and tell the client how that ended."""
    wanted = {"error", *(name for name, key in _QUERY_KEYS.items() if _asks_for(request, key))}
    if "resize" in wanted:  # A terminal has one output.
        wanted.discard("stderr")

    async def run_and_report(channels: Channels, protocol: str) -> None:
        for name in channels.keys() - {"stdin", "resize"}:
            channels[name].discard_input()
        try:
            status = exit_status(await run(channels))
        except (KubeletKitError, OSError) as error:
            message = f"Internal error occurred: {failing}: {error}"
            status = {"status": "Failure", "reason": "InternalError", "message": message}
        if protocol.startswith(("v4.", "v5.")):
            await channels["error"].write(json.dumps(status).encode())
        elif "message" in status:
            await channels["error"].write(status["message"].encode())

    if is_websocket(request):
        socket = await accept_websocket(request, _OVER_WEBSOCKET)
        numbered = WebSocketChannels(socket, len(_STREAMS))
        channels = dict(zip(_STREAMS, numbered.channels, strict=True))
        for name in channels.keys() - wanted:
            channels.pop(name).discard_input()
        # As the kubelet does, so that a client knows the streams are open.
        with suppress(ConnectionError):
            await (channels.get("stdout") or channels.get("stderr") or channels["error"]).write(b"")
        await numbered.serve(run_and_report(channels, socket.ws_protocol or ""))
        return socket

    response, connection, protocol = await spdy.upgrade(request, _OVER_SPDY)
    if not protocol.startswith(("v3.", "v4.")):
        wanted.discard("resize")

    async def gather_and_run() -> None:
        channels: dict[str, Channel] = {}
        while channels.keys() != wanted:
            headers, channel = await connection.accept()
            if (name := headers.get("streamtype", "")) in wanted:
                channels[name] = channel
            else:
                await channel.close()
        await run_and_report(channels, protocol)

    await connection.serve(gather_and_run())
    return response


async def _send(channels: Channels, stream: int, data: bytes) -> None:
    if channel := channels.get(_OUTPUTS[stream]):
        await channel.write(data)


async def _copy_input(channel: Channel, console: Console) -> None:
    while data := await channel.read():
        await console.write(data)
    await console.close_input()


async def _copy_sizes(channels: Channels, console: Console) -> None:
    while "resize" in channels and (data := await channels["resize"].read()):
        with suppress(ValueError, LookupError, TypeError, OverflowError, RecursionError):
            size = json.loads(data.splitlines()[-1])
            console.resize(int(size["Width"]) & 0xFFFF, int(size["Height"]) & 0xFFFF)
