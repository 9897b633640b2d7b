"""`/holdings`: what the exporter would serve, so that `resources` and `explain` need none."""

from dataclasses import replace

from aiohttp import web

from kubeletkit.core import KubeletKitError, KubeletPaths
from kubeletkit.node.config import KubeletConfig
from kubeletkit.podresources import AsyncClient
from kubeletkit.podresources.numa import cpu_topology
from kubeletkit.podresources.report import PATH, take_report


def holdings_route(paths: KubeletPaths, config: KubeletConfig) -> web.RouteDef:
    async def holdings(_request: web.Request) -> web.Response:
        try:
            async with AsyncClient(paths) as kubelet:
                report = await take_report(kubelet, cpu_topology(paths.root))
        except KubeletKitError as error:
            raise web.HTTPServiceUnavailable(text=str(error)) from None
        policy, scope = config.topology_manager_policy, config.topology_manager_scope
        report = replace(report, topology_policy=policy, topology_scope=scope)
        return web.json_response(report.to_json())

    return web.get(PATH, holdings)
