"""Declares etcd, the API server, the scheduler and the controller manager."""

import json

from kubeletkit.cluster._components import podgroups
from kubeletkit.cluster._components.component import (
    API_READY,
    SERVICE_RANGE,
    Answers,
    Component,
    Exists,
    Listens,
)
from kubeletkit.cluster._components.nodes import nodes
from kubeletkit.cluster._process import python
from kubeletkit.cluster.record import Setup
from kubeletkit.internal.releases import apis, controllers, gates_flag, has, is_on

# etcd opens no port. It wants a host and a port even in a unix URL, and takes the two for the
# name of a socket in its working folder, which only this user can enter.
_ETCD_CLIENTS = "etcd:2379"
_ETCD_PEERS = "etcd:2380"

# Those that need no cloud, storage or metrics. The node lifecycle controller is left out so that
# a test can stop a node without its pods being evicted.
_CONTROLLERS = (
    "clusterrole-aggregation-controller",
    "cronjob-controller",
    "daemonset-controller",
    "deployment-controller",
    "disruption-controller",
    "endpoints-controller",
    "endpointslice-controller",
    "endpointslice-mirroring-controller",
    "garbage-collector-controller",
    "job-controller",
    "namespace-controller",
    "replicaset-controller",
    "replicationcontroller-controller",
    "resourcequota-controller",
    "root-ca-certificate-publisher-controller",
    "serviceaccount-controller",
    "serviceaccount-token-controller",
    "statefulset-controller",
    "taint-eviction-controller",
    "ttl-after-finished-controller",
)


# A pod that started before this Service exists would not be told where the API server is.
_API_SERVICE = Answers("/api/v1/namespaces/default/services/kubernetes")
# With these a pod can be created at once, while the controller manager is still starting.
_SERVICE_ACCOUNTS = [
    Exists(f"/api/v1/namespaces/{namespace}/serviceaccounts", {"metadata": {"name": "default"}})
    for namespace in ("default", "kube-system")
]


def etcd(setup: Setup) -> Component:
    run = setup.folder.path / "run"
    return Component(
        name="etcd",
        command=(
            setup.programs["etcd"],
            f"--data-dir={setup.folder.path / 'etcd'}",
            f"--listen-client-urls=unix://{_ETCD_CLIENTS}",
            f"--advertise-client-urls=unix://{_ETCD_CLIENTS}",
            f"--listen-peer-urls=unix://{_ETCD_PEERS}",
            f"--initial-advertise-peer-urls=unix://{_ETCD_PEERS}",
            f"--initial-cluster=default=unix://{_ETCD_PEERS}",
            "--enable-grpc-gateway=false",
            "--logger=zap",
            "--log-level=warn",
            # A lone member need not wait for others, and its data need not outlive the machine.
            "--heartbeat-interval=10",
            "--election-timeout=100",
            "--unsafe-no-fsync",
        ),
        directory=run,
        leftovers=(run / _ETCD_CLIENTS, run / _ETCD_PEERS),
        ready=(Listens(run / _ETCD_CLIENTS),),
        grace=1.0,
    )


def api_server(setup: Setup) -> Component:
    pki, run = setup.folder.pki, setup.folder.path / "run"
    egress = setup.folder.config("egress.json")
    admission = podgroups.admission_files(setup)
    connection = {
        "proxyProtocol": "HTTPConnect",
        "transport": {"uds": {"udsName": str(setup.folder.egress_socket)}},
    }
    selector = {
        "apiVersion": "apiserver.k8s.io/v1beta1",
        "kind": "EgressSelectorConfiguration",
        "egressSelections": [{"name": "cluster", "connection": connection}],
    }
    gates = setup.kubernetes_gates
    for node in nodes(setup):
        gates |= node.api_server_gates
    return Component(
        name="apiserver",
        command=(
            setup.programs["kube-apiserver"],
            f"--etcd-servers=unix://{_ETCD_CLIENTS}",
            # The cache needs progress notifications that etcd 3.4 lacks.
            "--watch-cache=false",
            "--bind-address=127.0.0.1",
            f"--secure-port={setup.ports['apiserver']}",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--service-cluster-ip-range={SERVICE_RANGE}",
            f"--tls-cert-file={pki / 'apiserver.crt'}",
            f"--tls-private-key-file={pki / 'apiserver.key'}",
            f"--client-ca-file={pki / 'ca.crt'}",
            "--anonymous-auth=false",
            "--authorization-mode=Node,RBAC",
            "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
            f"--service-account-key-file={pki / 'service-account.key'}",
            f"--service-account-signing-key-file={pki / 'service-account.key'}",
            f"--kubelet-certificate-authority={pki / 'ca.crt'}",
            f"--kubelet-client-certificate={pki / 'admin.crt'}",
            f"--kubelet-client-key={pki / 'admin.key'}",
            "--kubelet-preferred-address-types=InternalIP",
            f"--egress-selector-config-file={egress}",
            f"--requestheader-client-ca-file={pki / 'front-proxy-ca.crt'}",
            "--requestheader-allowed-names=front-proxy-client",
            "--requestheader-username-headers=X-Remote-User",
            "--requestheader-group-headers=X-Remote-Group",
            "--requestheader-extra-headers-prefix=X-Remote-Extra-",
            f"--proxy-client-cert-file={pki / 'front-proxy-client.crt'}",
            f"--proxy-client-key-file={pki / 'front-proxy-client.key'}",
            f"--admission-control-config-file={next(iter(admission))}",
            "--allow-privileged",
            # Only the node lifecycle controller would lift this plugin's taint.
            "--disable-admission-plugins=TaintNodesByCondition",
            "--enable-priority-and-fairness=false",
            "--profiling=false",
            *(
                f"--runtime-config={api}=true"
                for api in apis(setup.kubernetes_gates, setup.release)
            ),
            *gates_flag(gates),
        ),
        files={egress: json.dumps(selector), **admission},
        directory=run,
        after=(Listens(run / _ETCD_CLIENTS),),
        ready=(API_READY, _API_SERVICE, *_SERVICE_ACCOUNTS),
        grace=1.0,  # It keeps no state, and would wait a minute for open watches to end.
    )


def scheduler(setup: Setup) -> Component:
    path = setup.folder.config("scheduler.json")
    configuration = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {
            "kubeconfig": str(setup.folder.kubeconfig),
            "qps": 2000,
            "burst": 4000,
        },
        "leaderElection": {"leaderElect": False},
    }
    return Component(
        name="scheduler",
        command=(
            setup.programs["kube-scheduler"],
            f"--config={path}",
            "--secure-port=0",
            *gates_flag(setup.kubernetes_gates),
        ),
        files={path: json.dumps(configuration)},
        after=(Answers("/version"),),
        grace=1.0,
    )


def controller_manager(setup: Setup) -> Component:
    names = list(_CONTROLLERS)
    if not has_our_claim_controller(setup):
        names.append("resourceclaim-controller")
    names += controllers(setup.kubernetes_gates, setup.release)
    return Component(
        name="controller-manager",
        command=(
            setup.programs["kube-controller-manager"],
            f"--kubeconfig={setup.folder.kubeconfig}",
            f"--controllers={','.join(names)}",
            f"--root-ca-file={setup.folder.pki / 'ca.crt'}",
            f"--service-account-private-key-file={setup.folder.pki / 'service-account.key'}",
            "--kube-api-qps=2000",
            "--kube-api-burst=4000",
            "--leader-elect=false",
            "--secure-port=0",
            *gates_flag(setup.kubernetes_gates),
        ),
        after=(*podgroups.before_controllers(setup), API_READY),
        grace=1.0,
    )


def has_our_claim_controller(setup: Setup) -> bool:
    """Beside the real kubelet upstream's runs, so that parity judges ours."""
    ours = any(node.our_controllers for node in nodes(setup))
    return ours and has("ResourceAPI", setup.release)


def claim_controller(setup: Setup) -> Component:
    groups = is_on("GenericWorkload", setup.gates)
    flags = {
        "--groups": groups,
        "--group-claims": groups and is_on("DRAWorkloadResourceClaims", setup.gates),
        "--no-admin-access": not is_on("DRAAdminAccess", setup.gates),
    }
    return Component(
        name="claim-controller",
        command=python(
            "kubeletkit.dra.controller",
            f"--kubeconfig={setup.folder.kubeconfig}",
            *(flag for flag, on in flags.items() if on),
        ),
        after=(podgroups.SERVED if groups else API_READY,),
        grace=1.0,
    )
