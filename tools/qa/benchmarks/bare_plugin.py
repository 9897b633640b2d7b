"""The same `Allocate` with nothing around it, on the socket that the argument names."""

import asyncio
import sys

import grpc

from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2


async def allocate(request: api_pb2.AllocateRequest, _context: object) -> api_pb2.AllocateResponse:
    return api_pb2.AllocateResponse(
        container_responses=[
            api_pb2.ContainerAllocateResponse(envs={"WIDGETS": ",".join(each.devices_ids)})
            for each in request.container_requests
        ]
    )


async def serve(socket: str) -> None:
    handler = grpc.unary_unary_rpc_method_handler(
        allocate, api_pb2.AllocateRequest.FromString, api_pb2.AllocateResponse.SerializeToString
    )
    service = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", {"Allocate": handler})
    server = grpc.aio.server(handlers=[service])
    server.add_insecure_port(f"unix:{socket}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))
