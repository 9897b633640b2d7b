"""A kubelet that sends whatever a test tells it to, over real gRPC."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc

from kubeletkit.core import KubeletPaths
from kubeletkit.proto.podresources.v1 import api_pb2 as v1

LIST = "/v1.PodResourcesLister/List"
GET = "/v1.PodResourcesLister/Get"
ALLOCATABLE = "/v1.PodResourcesLister/GetAllocatableResources"
OLD_LIST = "/v1alpha1.PodResourcesLister/List"

RATE_LIMITED = grpc.StatusCode.RESOURCE_EXHAUSTED, "rejected by rate limit"
GPU = "example.com/gpu"


def entry(*ids, numa=None, resource=GPU):
    topology = None if numa is None else {"nodes": [{"ID": node} for node in numa]}
    return v1.ContainerDevices(resource_name=resource, device_ids=ids, topology=topology)


def block(size, *numa, kind="memory"):
    topology = {"nodes": [{"ID": node} for node in numa]}
    return v1.ContainerMemory(memory_type=kind, size=size, topology=topology)


def pod(name, *devices, namespace="default", **fields):
    container = v1.ContainerResources(name="main", devices=devices, **fields)
    return v1.PodResources(name=name, namespace=namespace, containers=[container])


class ScriptedKubelet(grpc.GenericRpcHandler):
    """`replies` has, by method, a message, bytes, a (code, text) pair, or a list of them."""

    def __init__(self, root):
        self.paths = KubeletPaths(root)
        self.replies = {}
        self.calls = Counter()
        self._called = threading.Condition()
        self._server = None
        self.lists()

    def lists(self, *pods):
        self.replies[LIST] = v1.ListPodResourcesResponse(pod_resources=pods)

    def start(self):
        self.paths.pod_resources.mkdir(parents=True, exist_ok=True)
        self._server = grpc.server(ThreadPoolExecutor(2), handlers=[self])
        self._server.add_insecure_port(f"unix:{self.paths.pod_resources_socket}")
        self._server.start()

    def stop(self):
        self._server.stop(None).wait()

    def await_polls(self, count):
        with self._called:
            goal = self.calls[LIST] + count
            assert self._called.wait_for(lambda: self.calls[LIST] >= goal, timeout=60)

    def service(self, handler_call_details):
        method = handler_call_details.method
        if method not in self.replies:
            return None
        return grpc.unary_unary_rpc_method_handler(lambda _, context: self._answer(method, context))

    def _answer(self, method, context):
        with self._called:
            reply = self.replies[method]
            if isinstance(reply, list):
                reply = reply.pop(0) if len(reply) > 1 else reply[0]
            self.calls[method] += 1
            self._called.notify_all()
        if isinstance(reply, tuple):
            context.abort(*reply)
        return reply if isinstance(reply, bytes) else reply.SerializeToString()
