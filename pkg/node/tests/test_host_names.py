import pytest

from kubeletkit.node._environment import hostname, hosts_file
from kubeletkit.node._node_status import NodeInfo
from kubeletkit.runtime import StartFailure

NODE = NodeInfo("n", "10.0.0.1", 1, "b", {}, {}, True)
FULL = "h.peers.ns.svc.cluster.local"


def pod(**spec):
    return {"metadata": {"name": "p", "namespace": "ns"}, "spec": spec}


@pytest.mark.parametrize(
    ("spec", "kernel", "listed"),
    [
        ({}, "p", "p"),
        ({"hostNetwork": True}, "n", "n"),
        ({"hostname": "h", "setHostnameAsFQDN": True}, "h", "h"),
        ({"hostname": "h", "subdomain": "peers"}, "h", f"{FULL}\th"),
        ({"hostname": "h", "subdomain": "peers", "setHostnameAsFQDN": True}, FULL, f"{FULL}\th"),
        ({"hostname": "h", "subdomain": "peers", "hostnameOverride": "a.b"}, "a.b", "a.b"),
    ],
)
def test_a_pod_has_the_kubelets_names(spec, kernel, listed):
    assert hostname(pod(**spec), NODE) == kernel
    text = hosts_file(pod(**spec), NODE)
    assert text.startswith("# Kubernetes-managed hosts file")
    assert text.endswith(f"\n127.0.0.1\t{listed}\n")


def test_a_full_name_that_the_kernel_cannot_hold_fails_the_sandbox():
    with pytest.raises(StartFailure, match="64 characters is the max, 65 characters requested"):
        hostname(pod(hostname="h" * 38, subdomain="peers", setHostnameAsFQDN=True), NODE)
