"""Declares what serves Services: each node's kube-proxy, and CoreDNS. Both start on demand."""

import json

from kubeletkit.cluster._components.component import (
    API_READY,
    DNS_IP,
    DOMAIN,
    POD_RANGE,
    SERVICE_IP,
    Component,
)
from kubeletkit.cluster._components.node import Node
from kubeletkit.cluster.record import Setup

SWITCH = "switch"
"""The network that links the nodes' networks, and holds CoreDNS."""

PROXY, DNS = "kube-proxy", "coredns"

NFT_PATH = "/usr/sbin:/sbin"
"""Where `nft` is looked for after PATH, which for an ordinary user often lacks these."""

# The supervisor answers at two Service addresses by itself. Untracked, their packets pass by the
# rules of kube-proxy, which would refuse them for want of endpoints.
_OURS = f"{{ {SERVICE_IP}, {DNS_IP} }}"
_RULES = "table ip kubeletkit\nflush table ip kubeletkit\n" + "".join(
    f"add chain ip kubeletkit {hook} {{ type filter hook {hook} priority raw; }}\n"
    f"add rule ip kubeletkit {hook} ip daddr {_OURS} notrack\n"
    f"add rule ip kubeletkit {hook} ip saddr {_OURS} notrack\n"
    for hook in ("prerouting", "output")
)


def kube_proxy(setup: Setup, node: Node) -> Component:
    path, rules = node.folder.config("kube-proxy.json"), node.folder.config("rules.nft")
    configuration = {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": str(setup.folder.kubeconfig), "qps": 100, "burst": 200},
        "hostnameOverride": node.name,
        "bindAddress": node.address,
        "clusterCIDR": POD_RANGE,
        "mode": "nftables",
        "nftables": {"minSyncPeriod": "10ms"},
        # Zero leaves each alone. The size of the connection table is the whole machine's.
        "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
        "oomScoreAdj": 0,
        "featureGates": {"NFTablesProxyMode": True} if setup.release < (1, 31) else {},
    }
    script = f'export PATH="$PATH:{NFT_PATH}"; nft -f "$0" && exec "$@"'
    return Component(
        name=node.named(PROXY),
        command=("/bin/sh", "-c", script, str(rules), setup.programs[PROXY], f"--config={path}"),
        files={path: json.dumps(configuration), rules: _RULES},
        after=(API_READY,),
        network=node.name,
        demand=PROXY,
        grace=1.0,
    )


def coredns(setup: Setup) -> Component:
    path, options = setup.folder.config("Corefile"), setup.options
    chosen = (each.get("clusterDomain") for each in (options.config, *options.configs.values()))
    domains = " ".join(dict.fromkeys((DOMAIN, *map(str, filter(None, chosen)))))
    # It runs in the folder, since a Corefile cannot quote every path.
    corefile = f"""
        {domains} in-addr.arpa {{
            bind 127.0.0.1
            errors
            kubernetes {domains} in-addr.arpa {{
                kubeconfig kubeconfig kubeletkit
                pods insecure
            }}
        }}
        . {{
            bind 127.0.0.1
            template ANY ANY {{
                rcode NXDOMAIN
            }}
        }}
    """
    return Component(
        name=DNS,
        command=(setup.programs[DNS], f"-conf={path}"),
        files={path: corefile},
        directory=setup.folder.path,
        after=(API_READY,),
        network=SWITCH,
        demand=DNS,
        grace=1.0,
    )
