"""A device plugin on the bare stubs. Each argument switches on one fault, or one quirk."""

import contextlib
import itertools
import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2, api_pb2_grpc

FAULTS = set(sys.argv[1:])
DIRECTORY = Path(os.environ["KUBELET_ROOT"], "device-plugins")
CDI_FILE = Path(os.environ["CDI_ROOT"], "widget.json")
stopping = threading.Event()
counter = itertools.count()


def pick(usual, **faulty):
    return next((value for fault, value in faulty.items() if fault in FAULTS), usual)


class Plugin(api_pb2_grpc.DevicePluginServicer):
    def __init__(self, resource, empty):
        self.resource, self.path, self.server = resource, None, None
        self.streams, self.dropped, self.used, self.started = 0, False, set(), False
        ids = pick(
            ["a", "b", "c"],
            one_at_a_time=["a", "b"],
            duplicate_id=["a", "a"],
            long_id=["a" * 64],
            random_ids=[os.urandom(4).hex()],
            huge_list=[f"{n:01000}" for n in range(4300 * ("huge_list" in FAULTS))],
        )
        self.health = [(id_, pick("Healthy", lower_case="healthy")) for id_ in ids]
        self.health = [] if empty else [*self.health, ("broken", "Unhealthy")]

    def GetDevicePluginOptions(self, request, context):
        if "no_options" in FAULTS:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "no options")
        return api_pb2.DevicePluginOptions(
            pre_start_required=pick(True, options_differ=False),
            get_preferred_allocation_available=True,
        )

    def ListAndWatch(self, request, context):
        if self.streams and "one_stream" in FAULTS:
            return
        self.streams += 1
        ended = threading.Event()
        context.add_callback(ended.set)
        try:
            topology = {"nodes": [{"ID": pick(0, numa_minus_one=-1, numa_absent=4096)}]}
            devices = [{"ID": i, "health": h, "topology": topology} for i, h in self.health]
            if "no_list" not in FAULTS:
                yield api_pb2.ListAndWatchResponse(devices=devices)
            while "stream_ends" not in FAULTS and not ended.wait(0.01):
                if stopping.is_set() and "last_list" in FAULTS:
                    yield api_pb2.ListAndWatchResponse()
                    return
        finally:
            self.streams -= 1
            self.dropped = not self.streams and not FAULTS & {"stream_ends", "huge_list"}

    def Allocate(self, request, context):
        ids = request.container_requests[0].devices_ids
        if len(ids) > 1 and "one_at_a_time" in FAULTS:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "one device at a time")
        for id_ in ids:
            health = dict(self.health).get(id_)
            if health is None and "dies_of_unknown" in FAULTS:
                print("panic: nil map", flush=True)
                os._exit(2)
            if health is None and "takes_unknown" not in FAULTS:
                context.abort(grpc.StatusCode.NOT_FOUND, "unknown")
            if health == "Unhealthy" and "takes_unhealthy" not in FAULTS:
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, "unhealthy")
            if id_ in self.used and "allocates_once" in FAULTS:
                context.abort(grpc.StatusCode.ALREADY_EXISTS, "in use")
        self.used.update(ids)
        time.sleep(pick(0, slow_allocate=1.05, stuck_allocate=600))
        device = pick("/dev/null", missing_device="/dev/no-such", plain_file=str(CDI_FILE))
        reply = {
            "envs": {"IDS": ",".join(ids), "N": str(pick(0, counts=next(counter)))},
            "devices": [{"host_path": device, "container_path": "/dev/w", "permissions": "rw"}],
            "mounts": [
                {"host_path": str(CDI_FILE.parent), "container_path": pick("/m", relative="m")}
            ],
            "cdi_devices": [{"name": "example.com/widget=" + pick("w", wrong_cdi="x")}],
        }
        return api_pb2.AllocateResponse(container_responses=[reply] * pick(1, no_response=0))

    def GetPreferredAllocation(self, request, context):
        asked = request.container_requests[0]
        required = pick(asked.must_include_deviceIDs, ignores_required=[])
        ids = list(dict.fromkeys([*required, *asked.available_deviceIDs]))[: asked.allocation_size]
        return api_pb2.PreferredAllocationResponse(container_responses=[{"deviceIDs": ids}])

    def PreStartContainer(self, request, context):
        if self.started and "pre_starts_once" in FAULTS:
            context.abort(grpc.StatusCode.UNKNOWN, "already reset")
        self.started = True
        return api_pb2.PreStartContainerResponse()

    def lost(self):
        if self.path is None:
            return True
        gone = not self.path.exists() and "ignores_restart" not in FAULTS
        lost = gone or (self.dropped and not FAULTS & {"ignores_drop", "ignores_restart"})
        time.sleep(pick(0, slow_to_notice=6 * lost))
        return lost

    def connect(self):
        self.close()
        suffix = pick(os.urandom(4).hex(), fixed_name="", clock_name=f"-{time.time():.0f}")
        name = self.resource.rpartition("/")[2] + suffix
        self.path = DIRECTORY / f"{name}.sock"
        if "trips_on_leftover" in FAULTS and list(DIRECTORY.glob("widget*.sock")):
            sys.exit("bind: address already in use")
        self.server = grpc.server(ThreadPoolExecutor(8))
        api_pb2_grpc.add_DevicePluginServicer_to_server(self, self.server)
        if "registers_first" not in FAULTS:
            self.server.add_insecure_port(f"unix:{self.path}")
        self.server.start()
        request = api_pb2.RegisterRequest(
            version=pick("v1beta1", old_version="v1alpha"),
            endpoint=pick(self.path.name, full_path=str(self.path)),
            resource_name=self.resource,
            options={"pre_start_required": True},
        )
        options = [("grpc.use_local_subchannel_pool", 1)]
        if "listens_once" in FAULTS:
            print("listening")
            while not (DIRECTORY / "kubelet.sock").exists():
                time.sleep(0.01)
        with grpc.insecure_channel(f"unix:{DIRECTORY}/kubelet.sock", options) as channel:
            try:
                api_pb2_grpc.RegistrationStub(channel).Register(request)
            except grpc.RpcError as error:
                if "gives_up" in FAULTS:
                    sys.exit(f"cannot register: {error.details()}")
                self.path = None
                time.sleep(0.05)
            if "registers_twice" in FAULTS:
                with contextlib.suppress(grpc.RpcError):
                    api_pb2_grpc.RegistrationStub(channel).Register(request)

    def close(self):
        if self.server:
            self.server.stop(0.05).wait()
        while self.streams:
            time.sleep(0.01)
        self.dropped = False


def die_of(number, _):
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def main():
    handler = pick(lambda *_: stopping.set(), ignores_term=signal.SIG_IGN, reraises=die_of)
    signal.signal(signal.SIGTERM, pick(handler, no_handler=signal.SIG_DFL))
    device = {"name": "w", "containerEdits": {"env": ["W=1"]}}
    spec = {"cdiVersion": "0.6.0", "kind": "example.com/widget", "devices": [device]}
    CDI_FILE.write_text(json.dumps(spec))
    plugins = [Plugin(pick("example.com/widget", no_domain="widget"), empty="empty" in FAULTS)]
    if "five_resources" in FAULTS:
        plugins += [Plugin(f"example.com/other{n}", empty=n > 1) for n in range(4)]
    while not stopping.wait(0.01):
        for plugin in plugins:
            if plugin.lost() and "silent" not in FAULTS:
                plugin.connect()
    if "leaves_socket" in FAULTS:
        os._exit(0)
    while "last_list" in FAULTS and plugins[0].streams:
        time.sleep(0.01)
    for plugin in plugins:
        plugin.close()
    if "removes_cdi" in FAULTS:
        CDI_FILE.unlink()
    sys.exit(pick(0, exits_with_1=1))


main()
