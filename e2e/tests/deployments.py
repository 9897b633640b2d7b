"""Runs every mode of deploy/chart side by side, from whichever images the caller has."""

import functools
import json
import os
from pathlib import Path

import yaml

from kubeletkit.cluster import ClusterOptions

from .clusters import PATIENCE, helm, kubectl, run_pod, until

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "deploy/chart"
OPTIONS = ClusterOptions(node=os.environ.get("KUBELETKIT_E2E_NODE", "builtin"))
TIMEOUT = f"--timeout={PATIENCE}s"
QUICK = {"minReadySeconds": 0, "readinessProbe": {"periodSeconds": 1}}

CLAIM = """
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: claimed}
spec: {devices: {requests: [{name: main, exactly: {deviceClassName: by-dra.example.com}}]}}
"""


def host_devices(name, count=1, **flags):
    """Offers /dev/zero as /dev/NAME, which a container has only if it was given it."""
    group = {"name": "zero", "members": [{"path": "/dev/zero", "containerPath": f"/dev/{name}"}]}
    resource = {"name": f"example.com/{name}", "groups": [group], "count": count}
    return {"mode": "host-devices", "hostDevices": {"resources": [resource], **flags}}


def install(cluster, release, values):
    words = ("upgrade", "--install", "-nkube-system", release, CHART, "-f-")
    helm(cluster, *words, stdin=json.dumps(QUICK | values))


def rolled_out(cluster, release):
    kubectl(cluster, "-nkube-system", "rollout", "status", f"daemonset/{release}", TIMEOUT)


def apply_the_plain_exporter(cluster, values):
    manifest = yaml.safe_load((ROOT / "deploy/exporter.yaml").read_text())
    (container,) = manifest["spec"]["template"]["spec"]["containers"]
    container["image"] = values["image"]
    container["command"][:1] = values.get("command", ["kubeletkit"])
    container["readinessProbe"] = {"tcpSocket": {"port": "metrics"}, "periodSeconds": 1}
    kubectl(cluster, "apply", "-f-", stdin=json.dumps(manifest))


async def scrapes(cluster):
    """What each exporter serves once it has heard from the kubelet."""

    def scrape(pod):
        url = f"/api/v1/namespaces/kube-system/pods/{pod.removeprefix('pod/')}:9402/proxy/metrics"
        metrics = kubectl(cluster, "get", "--raw", url)
        return "\nkubeletkit_podresources_up 1" in metrics and metrics

    label = "-lapp.kubernetes.io/name=kubeletkit-exporter"
    pods = kubectl(cluster, "-nkube-system", "get", "pods", label, "-oname").split()
    return [await until(functools.partial(scrape, pod)) for pod in pods]


async def serve_every_mode(cluster, *, ours, plugin, driver):
    """The last three are the values that run kubeletkit, the example plugin and its driver."""
    other_root = {"kubelet": {"root": str(cluster.paths.root)}}  # The node has it there too.
    releases = {
        "plain": ours | host_devices("plain"),
        "cdi": ours | host_devices("by-cdi", cdi=True),
        "dra": ours | host_devices("By_dra", dra=True),
        "plugin": plugin | {"mode": "device-plugin"},
        "driver": driver | {"mode": "dra-driver", "driver": {"names": ["widgets.example.com"]}},
    }
    releases["driver"] |= other_root
    for release, values in releases.items():
        install(cluster, release, values)
    for release in releases:
        rolled_out(cluster, release)

    kubectl(cluster, "apply", "-f-", stdin=CLAIM)
    limits = dict.fromkeys(("example.com/plain", "example.com/by-cdi", "example.com/widget"), 1)
    run_pod(
        cluster,
        spec={"resourceClaims": [{"name": "c", "resourceClaimName": "claimed"}]},
        resources={"limits": limits, "claims": [{"name": "c"}]},
    )
    read = "for f in plain by-cdi By_dra; do head -c1 /dev/$f; done; echo $WIDGETS"
    assert kubectl(cluster, "exec", "p", "--", "sh", "-ec", read) in ("\0\0\0w0\n", "\0\0\0w1\n")

    # These start after the pod, so that their first poll sees it.
    install(cluster, "exporter", ours | other_root)
    apply_the_plain_exporter(cluster, ours)
    install(cluster, "plain", ours | host_devices("plain", count=3))

    kubectl(cluster, "apply", f"-f{ROOT}/examples/dra-driver/pod.yaml")
    kubectl(
        cluster, "wait", "--for=jsonpath={.status.phase}=Succeeded", "pod/widget-claimer", TIMEOUT
    )
    assert kubectl(cluster, "logs", "widget-claimer") == "I have /dev/widget2 in mode fast\n"

    rolled_out(cluster, "exporter")
    rolled_out(cluster, "kubeletkit-exporter")
    first, second = await scrapes(cluster)
    for metrics in (first, second):
        held = "\n".join(line for line in metrics.splitlines() if 'pod="p"' in line)
        for name in (*limits, "by-dra.example.com"):
            assert f'"{name}"' in held, metrics

    rolled_out(cluster, "plain")
    three = r"--for=jsonpath={.status.allocatable.example\.com/plain}=3"
    kubectl(cluster, "wait", three, f"node/{cluster.node_name}", TIMEOUT)

    for release in ("dra", "driver"):
        log = kubectl(cluster, "-nkube-system", "logs", f"daemonset/{release}")
        assert "forbidden" not in log.lower(), log
