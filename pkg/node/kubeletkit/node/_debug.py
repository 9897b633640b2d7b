"""`/debug/tasks`: what the node is doing, as a kubelet's goroutine dump shows."""

import asyncio

from aiohttp import web


async def _tasks(_request: web.Request) -> web.Response:
    names = (getattr(task.get_coro(), "__qualname__", "?") for task in asyncio.all_tasks())
    return web.Response(text="".join(f"{name}\n" for name in sorted(names)))


ROUTES = [web.get("/debug/tasks", _tasks)]
