"""What the node says about itself on its HTTPS port."""

import asyncio

from aiohttp import web

from kubeletkit.node.config import KubeletConfig


def routes(config: KubeletConfig) -> list[web.RouteDef]:
    async def configz(_request: web.Request) -> web.Response:
        """The settings that decide what a pod gets, under the kubelet's names."""
        settings = {
            "cpuManagerPolicy": config.cpu_manager_policy,
            "memoryManagerPolicy": "None",
            "topologyManagerPolicy": config.topology_manager_policy,
            "topologyManagerScope": config.topology_manager_scope,
            "maxPods": config.max_pods,
            "featureGates": dict(config.feature_gates),
        }
        return web.json_response({"kubeletconfig": settings})

    async def tasks(_request: web.Request) -> web.Response:
        """What the node is doing, as a kubelet's goroutine dump shows."""
        names = (getattr(task.get_coro(), "__qualname__", "?") for task in asyncio.all_tasks())
        return web.Response(text="".join(f"{name}\n" for name in sorted(names)))

    return [web.get("/configz", configz), web.get("/debug/tasks", tasks)]
