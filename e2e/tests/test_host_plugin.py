"""Host devices in real containers: restarts after a replug, and CDI's permissions.

KUBELETKIT_E2E_NODE=kubelet runs this on the real kubelet.
"""

import asyncio
import json
import os
import stat
import sys
from pathlib import Path

import pytest
import yaml

from kubeletkit.cluster import ClusterOptions, local_cluster
from kubeletkit.deviceplugin import Allocation, Device, DevicePlugin
from kubeletkit.deviceplugin.host import HostResource, UsbMatch, host_plugin
from kubeletkit.internal.cdi import ContainerEdits, DeviceNode
from kubeletkit.internal.cdi.files import load_spec, write_spec
from kubeletkit.internal.cdi.spec import Spec

from .clusters import PATIENCE, ROOT_ONLY, container_status, kubectl, run_pod

NODE = os.environ.get("KUBELETKIT_E2E_NODE", "builtin")
# Made-up device files lead to these two, which a container tells apart by their numbers.
OURS, OURS_NUMBER, OTHER = "/dev/zero", "1:5", "/dev/full"


@pytest.fixture(scope="module")
def cluster():
    running = local_cluster(ClusterOptions(node=NODE))
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        yield runner.run(running.__aenter__())
        runner.run(running.__aexit__(None, None, None))


def plug(root, port, address, vendor, node):
    (folder := root / "sys/bus/usb/devices" / port).mkdir(parents=True, exist_ok=True)
    facts = {"idVendor": vendor, "idProduct": "089a", "busnum": 1, "devnum": address}
    for name, value in facts.items():
        (folder / name).write_text(f"{value}\n")
    (path := root / f"dev/bus/usb/001/{address:03}").parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(node)


async def eventually(look):
    """The plugin answers on this event loop, so kubectl must not block it."""
    async with asyncio.timeout(PATIENCE):
        while not (result := await asyncio.to_thread(look)):
            await asyncio.sleep(0.2)
    return result


class Holder:
    """A pod that asks for one stick."""

    def __init__(self, cluster, root, name):
        self.cluster, self.root, self.name = cluster, root, name
        self.resource = f"example.com/{name}"

    def plugin(self, **options):
        paths = self.cluster.paths
        resource = HostResource(self.resource, usb=(UsbMatch("1a6e"),))
        plugin = host_plugin(resource, self.root, state=paths.device_plugins, **options)
        return plugin.serve(paths=paths)

    def offered(self):
        node = json.loads(kubectl(self.cluster, "get", "node", self.cluster.node_name, "-ojson"))
        return node["status"]["allocatable"].get(self.resource) == "1"

    async def start(self):
        await eventually(self.offered)
        await asyncio.to_thread(
            run_pod,
            self.cluster,
            self.name,
            command=["sh", "-c", "trap exit TERM; sleep 3600 & wait"],
            resources={"limits": {self.resource: 1}},
        )

    def run(self, script):
        return kubectl(self.cluster, "exec", self.name, "--", "sh", "-c", script)

    def devices(self):
        listed = self.run(f"cd {self.root}/dev/bus/usb/001 && stat -c '%n %t:%T' *")
        return dict(map(str.split, listed.splitlines()))

    def crash(self):
        self.run("(sleep 1; kill 1) >/dev/null 2>&1 &")

    def restarted(self):
        status = container_status(self.cluster, self.name)
        return status["restartCount"] and "running" in status["state"]

    def refusals(self):
        selector = f"--field-selector=involvedObject.name={self.name},type=Warning"
        events = json.loads(kubectl(self.cluster, "get", "events", selector, "-ojson"))["items"]
        return [event["message"] for event in events if "has moved" in event["message"]]


def replug(root):
    plug(root, "1-3", 5, "dead", OTHER)
    plug(root, "1-2", 6, "1a6e", OURS)


async def test_without_cdi_the_restart_is_refused_until_the_stick_is_back(cluster, short_tmp):
    holder = Holder(cluster, short_tmp, "plain")
    plug(short_tmp, "1-2", 5, "1a6e", OURS)
    async with holder.plugin():
        await holder.start()
        assert holder.devices() == {"005": OURS_NUMBER}
    replug(short_tmp)
    async with holder.plugin():
        holder.crash()
        message, *_ = await eventually(holder.refusals)
        assert f"from {short_tmp}/dev/bus/usb/001/005 to {short_tmp}/dev/bus/usb/001/006" in message
        assert "running" not in container_status(cluster, holder.name)["state"]
        plug(short_tmp, "1-3", 7, "dead", OTHER)
        plug(short_tmp, "1-2", 5, "1a6e", OURS)
        await eventually(holder.restarted)
        assert holder.devices() == {"005": OURS_NUMBER}


async def test_with_cdi_the_restarted_container_gets_its_stick(cluster, short_tmp):
    holder = Holder(cluster, short_tmp, "followed")
    plug(short_tmp, "1-2", 5, "1a6e", OURS)
    async with holder.plugin(cdi=cluster.paths.cdi):
        await holder.start()
        assert holder.devices() == {"005": OURS_NUMBER}
    replug(short_tmp)
    async with holder.plugin(cdi=cluster.paths.cdi):
        holder.crash()
        await eventually(holder.restarted)
        assert holder.devices() == {"006": OURS_NUMBER}


def test_the_example_daemon_set_offers_a_device_by_cdi(cluster):
    example = Path(__file__).parents[2] / "examples/device-plugin/host-daemonset.yaml"
    daemon_set = yaml.safe_load(example.read_text())
    (container,) = daemon_set["spec"]["template"]["spec"]["containers"]
    container["image"], container["imagePullPolicy"] = "kubeletkit.invalid/host", "Never"
    container["command"] = [sys.executable, "-c", "from kubeletkit.cli import main; main()"]
    container["args"] = [a.replace("/dev/ttyUSB*", OURS) for a in container["args"]]
    container["args"].remove("--path=/dev/serial/by-id/*")
    kubectl(cluster, "create", "-f-", stdin=json.dumps(daemon_set))
    run_pod(cluster, "serial", resources={"limits": {"example.com/serial": 1}})
    (written,) = cluster.paths.cdi.glob("*example.com_serial*")
    (edits,) = load_spec(written).devices.values()
    assert [node.path for node in edits.device_nodes] == [OURS]


@ROOT_ONLY
@pytest.mark.parametrize(("permissions", "opens"), [("none", False), ("rw", True)])
async def test_a_cdi_device_opens_only_with_permission(cluster, short_tmp, permissions, opens):
    # Not one of the devices that every container may open. Merely opening it does nothing.
    os.mknod(source := short_tmp / "kmsg", stat.S_IFCHR | 0o666, os.makedev(1, 11))
    holder = Holder(cluster, short_tmp, permissions)
    node = DeviceNode("/dev/probe", host_path=source, permissions=permissions)
    spec = Spec(holder.resource, {"a": ContainerEdits(device_nodes=[node])})
    write_spec(cluster.paths.cdi, spec)
    (cluster.paths.cdi / f"{permissions}-loop.json").symlink_to(f"{permissions}-loop.json")

    class Probe(DevicePlugin):
        resource = holder.resource

        def devices(self):
            return [Device("a")]

        def allocate(self, devices):
            return Allocation(cdi_devices=[f"{self.resource}=a"])

    async with Probe().serve(paths=cluster.paths):
        await holder.start()
    script = "test -c /dev/probe && if (: >/dev/probe); then echo True; else echo False; fi"
    assert holder.run(script) == f"{opens}\n"


async def test_the_command_offers_a_group_to_a_claim_that_selects_by_attribute(cluster, short_tmp):
    groups = [
        {"name": name, "members": [{"path": path, "containerPath": "/dev/camera"}]}
        for name, path in {"other": OTHER, "ours": OURS}.items()
    ]
    config = short_tmp / "config.yaml"
    config.write_text(yaml.dump({"resources": [{"name": "example.com/cam", "groups": groups}]}))
    selector = "device.attributes['cam.example.com'].?group.orValue('') == 'ours'"
    request = {"name": "r", "exactly": {"deviceClassName": "cam"}}
    for kind, spec in {
        "DeviceClass": {"selectors": [{"cel": {"expression": selector}}]},
        "ResourceClaim": {"devices": {"requests": [request]}},
    }.items():
        head = {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": "cam"}}
        kubectl(cluster, "create", "-f-", stdin=json.dumps(head | {"spec": spec}))
    driver = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "kubeletkit.cli", "plugin", "--dra", f"--config={config}"),
        *(f"--node-name={cluster.node_name}", f"--kubeconfig={cluster.kubeconfig}"),
        env=os.environ | {"KUBELET_ROOT": cluster.paths.root, "CDI_ROOT": cluster.paths.cdi},
    )
    try:
        await eventually(lambda: list(cluster.paths.plugins_registry.glob("*cam*")))
        claims = [{"name": "cam", "resourceClaimName": "cam"}]
        run_pod(cluster, "cam", {"resourceClaims": claims}, resources={"claims": [{"name": "cam"}]})
        number = kubectl(cluster, "exec", "cam", "--", "stat", "-c%t:%T", "/dev/camera")
        assert number.strip() == OURS_NUMBER
        kubectl(cluster, "delete", "pod", "cam")
    finally:
        driver.terminate()
        assert await driver.wait() == 0
