"""The same prepare with nothing around it: one GET of the claim, and three durable writes.

The arguments are the socket, a folder for the files, and a kubeconfig in JSON.
"""

import asyncio
import base64
import json
import ssl
import sys
from pathlib import Path

import aiohttp
import grpc

from kubeletkit.internal.store import write_atomic
from kubeletkit.proto.dra.v1 import api_pb2, api_pb2_grpc

_KIND = "k8s.widgets.example.com/claim"


class Bare(api_pb2_grpc.DRAPluginServicer):
    def __init__(self, session: aiohttp.ClientSession, folder: Path) -> None:
        self._session = session
        self._folder = folder

    async def NodePrepareResources(
        self, request: api_pb2.NodePrepareResourcesRequest, context: object
    ) -> api_pb2.NodePrepareResourcesResponse:
        reply = api_pb2.NodePrepareResourcesResponse()
        for each in request.claims:
            path = (
                f"/apis/resource.k8s.io/v1/namespaces/{each.namespace}/resourceclaims/{each.name}"
            )
            async with self._session.get(path) as response:
                claim = await response.json()
            record = self._folder / f"{each.uid}.json"
            write_atomic(record, json.dumps({"claim": claim, "prepared": False}))
            devices = []
            for result in claim["status"]["allocation"]["devices"]["results"]:
                label, env = f"{each.uid}-{result['device']}", [f"WIDGET={result['device']}"]
                devices.append({"name": label, "containerEdits": {"env": env}})
                reply.claims[each.uid].devices.add(
                    request_names=[result["request"]],
                    pool_name=result["pool"],
                    device_name=result["device"],
                    cdi_device_ids=[f"{_KIND}={label}"],
                )
            spec = {"cdiVersion": "0.5.0", "kind": _KIND, "devices": devices}
            write_atomic(self._folder / f"{each.uid}.cdi.json", json.dumps(spec))
            write_atomic(record, json.dumps({"claim": claim, "prepared": True}))
        return reply

    async def NodeUnprepareResources(
        self, request: api_pb2.NodeUnprepareResourcesRequest, context: object
    ) -> api_pb2.NodeUnprepareResourcesResponse:
        for each in request.claims:
            for suffix in ("json", "cdi.json"):
                (self._folder / f"{each.uid}.{suffix}").unlink()
        return api_pb2.NodeUnprepareResourcesResponse()


def _session(kubeconfig: Path, folder: Path) -> aiohttp.ClientSession:
    config = json.loads(kubeconfig.read_bytes())
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    if not user:
        return aiohttp.ClientSession(cluster["server"])
    authority = base64.b64decode(cluster["certificate-authority-data"]).decode()
    (pem := folder / "client.pem").write_bytes(b"".join(map(base64.b64decode, user.values())))
    (tls := ssl.create_default_context(cadata=authority)).load_cert_chain(pem)
    return aiohttp.ClientSession(cluster["server"], connector=aiohttp.TCPConnector(ssl=tls))


async def serve(socket: str, folder: str, kubeconfig: str) -> None:
    async with _session(Path(kubeconfig), Path(folder)) as session:
        server = grpc.aio.server()
        api_pb2_grpc.add_DRAPluginServicer_to_server(Bare(session, Path(folder)), server)
        server.add_insecure_port(f"unix:{socket}")
        await server.start()
        await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
