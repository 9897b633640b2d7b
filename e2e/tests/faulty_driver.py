"""A DRA driver on the bare stubs. It is correct, but for the faults named as its arguments.

With `rich` it also has partitions, NUMA nodes, an unhealthy device, and a status for each device.
"""

import asyncio
import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import grpc

from kubeletkit.internal.kube import ApiError, connect
from kubeletkit.proto.dra.v1 import api_pb2, api_pb2_grpc
from kubeletkit.proto.dra_health.v1 import api_pb2 as health_pb2
from kubeletkit.proto.dra_health.v1 import api_pb2_grpc as health_grpc
from kubeletkit.proto.pluginregistration.v1 import api_pb2 as registration_pb2
from kubeletkit.proto.pluginregistration.v1 import api_pb2_grpc as registration_grpc

FAULTS = set(sys.argv[1:])
ROOT, CDI = Path(os.environ["KUBELET_ROOT"]), Path(os.environ["CDI_ROOT"])
NODE, INSTANCE = os.environ["NODE_NAME"], os.environ["POD_UID"][:8]
NAME = "faulty.example.com"
API = "/apis/resource.k8s.io/v1"
STATE = ROOT / "plugins" / NAME
UNIQUE = f"{time.time():.0f}" if "clock_socket" in FAULTS else INSTANCE
SUFFIX = "" if FAULTS & {"fixed_socket", "trips_on_leftover"} else f"-{UNIQUE}"
ENDPOINT = STATE / f"dra{SUFFIX}.sock"
REGISTRATION = ROOT / "plugins_registry" / f"faulty{SUFFIX}.sock"


def unless(fault, right, wrong):
    return wrong if fault in FAULTS else right


DEVICES = [unless("random_names", f"d{n}", f"d{n}-{INSTANCE}") for n in range(2)]
DEVICES += unless("rich", [], ["whole", "broken"])
HALVES = {"d0": 1, "d1": 1, "whole": 2}


def halves(count):
    return {"halves": {"value": str(count)}}


def described(name):
    device = {"name": name}
    if "rich" in FAULTS:
        numa = {"int": unless("numa_absent", 0, 4096)}
        device["attributes"] = {"resource.kubernetes.io/numaNode": numa}
        if name in HALVES:
            device["consumesCounters"] = [{"counterSet": "card", "counters": halves(HALVES[name])}]
        elif "no_taint" not in FAULTS:
            device["taints"] = [{"key": f"{NAME}/broken", "effect": "NoExecute"}]
    if "binds" in FAULTS:
        device |= {"bindingConditions": ["Attached"], "bindingFailureConditions": ["Failed"]}
    return device | unless("shares", {}, {"allowMultipleAllocations": True})


class Driver:
    def __init__(self, client):
        self.client = client
        self.known = set()
        self.busy = False
        self.registered = asyncio.Event()
        self.prompted = asyncio.Event()

    async def GetInfo(self, request, context):
        if "one_info" in FAULTS and self.registered.is_set():
            await context.abort(grpc.StatusCode.UNAVAILABLE, "already registered")
        versions = ["v1.DRAPlugin", "v1.DRAResourceHealth"]
        versions += unless("unserved_version", [], ["v1beta1.DRAPlugin"])
        return registration_pb2.PluginInfo(
            type=unless("wrong_type", "DRAPlugin", "CSIPlugin"),
            name=unless("bad_name", NAME, "example.com/faulty"),
            endpoint=unless("relative_endpoint", str(ENDPOINT), ENDPOINT.name),
            supported_versions=unless("old_version", versions, ["1.0.0"]),
        )

    async def NotifyRegistrationStatus(self, request, context):
        if "no_notice" in FAULTS:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "no such method")
        self.registered.set()
        self.prompted.set()
        return registration_pb2.RegistrationStatusResponse()

    async def NodePrepareResources(self, request, context):
        reply = api_pb2.NodePrepareResourcesResponse()
        if "no_lock" in FAULTS and self.busy:
            await context.abort(grpc.StatusCode.INTERNAL, "the device is busy")
        self.busy = True
        for claim in unless("first_only", request.claims, request.claims[:1]):
            entry = reply.claims[unless("keyed_by_name", claim.uid, claim.name)]
            try:
                entry.devices.extend(await self.prepare(claim))
            except (ApiError, ValueError) as error:
                if "all_or_nothing" in FAULTS:
                    await context.abort(grpc.StatusCode.INTERNAL, str(error))
                entry.error = str(error)
        self.busy = False
        return reply

    async def prepare(self, claim):
        if "hangs" in FAULTS:
            await asyncio.Event().wait()
        if "dies" in FAULTS:
            print("panic: nil map", flush=True)
            os._exit(2)
        if "no_lock" in FAULTS:
            await asyncio.sleep(0.5)
        found = await self.read(claim)
        if found["metadata"]["uid"] != claim.uid and "ignores_uid" not in FAULTS:
            raise ValueError("the claim was replaced")
        allocation = found["status"]["allocation"]["devices"]
        if "needs_setup" in FAULTS:
            (config,) = allocation.get("config") or [{"opaque": {"parameters": {"profile": "-"}}}]
            profile = config["opaque"]["parameters"]["profile"]
            await self.client.get(f"/apis/{NAME}/v1/namespaces/default/profiles/{profile}")
        record = STATE / self.key(claim)
        if "prepares_once" in FAULTS and record.exists():
            raise ValueError("already prepared")
        if "empty_answer" in FAULTS or ("answers_once" in FAULTS and record.exists()):
            return []
        results = [result for result in allocation["results"] if result["driver"] == NAME]
        wanted = [result["device"] for result in results]
        await self.check_free(wanted, record)
        label = claim.uid + unless("fresh_names", "", os.urandom(2).hex())
        if not (record.exists() and FAULTS & {"trusts_checkpoint", "keeps_record"}):
            self.write_cdi(claim, label)
        record.write_text(" ".join(wanted))
        self.known.add(claim.uid)
        if "rich" in FAULTS:
            await self.write_status(claim, results)
        return [
            api_pb2.Device(
                request_names=[unless("wrong_request", result["request"], claim.name)],
                pool_name=unless("no_pool", result["pool"], ""),
                device_name=result["device"],
                cdi_device_ids=[f"{NAME}/claim={label}"],
            )
            for result in results
        ]

    def held(self, but=None):
        """The name of the claim's record, by device."""
        records = (path for path in STATE.iterdir() if path.is_file() and path != but)
        return {device: path.name for path in records for device in path.read_text().split()}

    async def check_free(self, wanted, record):
        held = self.held(but=record)
        if "holds_in_memory" in FAULTS:
            held = {device: uid for device, uid in held.items() if uid in self.known}
        if "trusts_the_api" in FAULTS:
            claims = await self.client.list(f"{API}/resourceclaims")
            uids = {claim["metadata"]["uid"] for claim in claims}
            held = {device: uid for device, uid in held.items() if uid in uids}
        if held.keys() & wanted and "double_books" not in FAULTS:
            raise ValueError("the device is held")
        drawn = sum(HALVES.get(device, 0) for device in {*held, *wanted})
        if drawn > 2 and "ignores_counters" not in FAULTS:
            raise ValueError("the card is full")

    async def write_status(self, claim, results):
        entries = (await self.read(claim))["status"].get("devices", [])
        if "appends_status" not in FAULTS:
            entries = [e for e in unless("replaces_status", entries, []) if e["driver"] != NAME]
        for result in results:
            address = unless("bare_address", "192.0.2.5/24", "192.0.2.5")
            identity = {key: result[key] for key in ("driver", "pool", "device")}
            entries.append(identity | {"networkData": {"ips": [address]}})
        path = f"{API}/namespaces/default/resourceclaims/{claim.name}/status"
        with contextlib.suppress(ApiError):
            await self.client.patch(path, {"status": {"devices": entries}})

    async def NodeUnprepareResources(self, request, context):
        reply = api_pb2.NodeUnprepareResourcesResponse()
        for claim in request.claims:
            entry, record = reply.claims[claim.uid], STATE / self.key(claim)
            if "reads_again" in FAULTS:
                try:
                    await self.read(claim)
                except ApiError as error:
                    entry.error = str(error)
            if "must_know" in FAULTS and not record.exists():
                entry.error = "no such claim"
            if "state_in_memory" in FAULTS and claim.uid not in self.known:
                continue
            if "leaves_cdi" not in FAULTS:
                (CDI / f"{self.key(claim)}.json").unlink(missing_ok=True)
            if not FAULTS & {"keeps_record", "answers_once"}:
                record.unlink(missing_ok=True)
            elif record.exists():
                record.write_text("")  # It holds no device, so that this stays its only fault.
        return reply

    async def NodeWatchResources(self, request, context):
        message = health_pb2.NodeWatchResourcesResponse()
        for device in DEVICES:
            identity = {"pool_name": unless("health_pool", NODE, "other"), "device_name": device}
            health = "UNHEALTHY" if device == "broken" else "HEALTHY"
            message.devices.add(device=identity, health=health, health_check_timeout_seconds=5)
        yield message
        del message.devices[unless("reports_changes", len(DEVICES), 1) :]
        while "health_ends" not in FAULTS:
            await asyncio.sleep(unless("reports_once", 0.2, 3600))
            yield message

    def key(self, claim):
        return unless("state_by_name", claim.uid, claim.name)

    async def read(self, claim):
        return await self.client.get(f"{API}/namespaces/default/resourceclaims/{claim.name}")

    def write_cdi(self, claim, label):
        node = {"path": "/dev/x", "hostPath": unless("missing_device", "/dev/null", "/dev/no-such")}
        spec = {
            "cdiVersion": unless("old_cdi", "0.5.0", "0.3.0"),
            "kind": f"{NAME}/claim",
            "devices": [{"name": label, "containerEdits": {"deviceNodes": [node]}}],
        }
        draft = CDI / f"{INSTANCE}.tmp"
        draft.write_text(json.dumps(spec))
        draft.rename(CDI / f"{self.key(claim)}.json")

    async def publish(self):
        uid = (await self.client.get(f"/api/v1/nodes/{NODE}"))["metadata"]["uid"]
        owners = [{"apiVersion": "v1", "kind": "Node", "name": NODE, "uid": uid}]
        parts = unless("twice_listed", [DEVICES], [DEVICES, DEVICES[:1]])
        count = len(parts) + unless("wrong_count", 0, 1)
        first = True
        if "publishes_when_asked" in FAULTS:
            await self.prompted.wait()
        while True:
            self.prompted.clear()
            for position, part in enumerate(parts):
                hidden = unless("hides_held", (), self.held())
                listed = [name for name in unless("no_devices", part, []) if name not in hidden]
                metadata = {
                    "name": f"s{position}",
                    "ownerReferences": unless("no_owner", owners, []),
                }
                spec = {
                    "driver": unless("other_name", NAME, "other.example.com"),
                    "nodeName": unless("host_name", NODE, "my-laptop"),
                    "pool": {"name": NODE, "generation": 1, "resourceSliceCount": count},
                    "devices": [described(unless("bad_device", name, "D_0")) for name in listed],
                }
                if "rich" in FAULTS:
                    spec["sharedCounters"] = [{"name": "card", "counters": halves(2)}]
                try:
                    body = {"metadata": metadata, "spec": spec}
                    await self.client.create(f"{API}/resourceslices", body)
                except ApiError:
                    if first and "keeps_only_its_own" in FAULTS:
                        return
                    if first and "resets_taints" in FAULTS:
                        await self.client.patch(f"{API}/resourceslices/s{position}", {"spec": spec})
            first = False
            if "publishes_when_asked" in FAULTS:
                await self.prompted.wait()
            else:
                await asyncio.sleep(unless("publishes_once", 0.3, 3600))


async def main():
    if "trips_on_leftover" in FAULTS and ENDPOINT.exists():
        sys.exit("bind: address already in use")
    STATE.mkdir(exist_ok=True)
    if "clock_socket" in FAULTS:  # So the next instance starts in another second.
        await asyncio.sleep(1)
    stop = asyncio.Event()
    handle_sigterm = asyncio.get_running_loop().add_signal_handler
    if "no_handler" not in FAULTS:
        handle_sigterm(signal.SIGTERM, unless("slow_start", stop.set, lambda: os._exit(1)))
    async with connect(os.environ["KUBECONFIG"]) as client:
        driver, server = Driver(client), grpc.aio.server()
        api_pb2_grpc.add_DRAPluginServicer_to_server(driver, server)
        health_grpc.add_DRAResourceHealthServicer_to_server(driver, server)
        registration_grpc.add_RegistrationServicer_to_server(driver, server)
        for path in unless("silent", (ENDPOINT, REGISTRATION), ()):
            server.add_insecure_port(f"unix:{path}")
        await server.start()
        if "slow_start" in FAULTS:  # As Kubernetes' Go helper, which registers and then waits.
            await asyncio.sleep(1)
            handle_sigterm(signal.SIGTERM, stop.set)
        publishing = asyncio.create_task(driver.publish())
        await stop.wait()
        publishing.cancel()
    doomed = [*unless("leaves_socket", [REGISTRATION], []), ENDPOINT]
    doomed += unless("sweeps_sockets", [], STATE.glob("*.sock"))
    doomed += unless("sweeps_registry", [], REGISTRATION.parent.iterdir())
    doomed += unless("sweeps_cdi", [], CDI.iterdir())
    for path in doomed:
        path.unlink(missing_ok=True)
    os._exit(unless("exits_with_1", 0, 1))


asyncio.run(main())
