"""Declares the PodGroup layer, `kubeletkit.podgroups`, and what its presence asks of the rest."""

import json
from pathlib import Path

from kubeletkit.cluster._components.component import (
    API_READY,
    Answers,
    Component,
    Condition,
    Withdrawn,
)
from kubeletkit.cluster._components.nodes import nodes
from kubeletkit.cluster._process import python
from kubeletkit.cluster.record import Setup
from kubeletkit.internal.releases import has, is_on
from kubeletkit.podgroups import names

SERVED = Answers(f"/apis/{names.API}/podgroups?limit=1")


def is_wanted(setup: Setup) -> bool:
    return _is_possible(setup) and is_on("GenericWorkload", setup.gates)


def _is_possible(setup: Setup) -> bool:
    ours = any(node.our_controllers for node in nodes(setup))
    return ours and not has("NativePodGroups", setup.release)


def layer(setup: Setup) -> Component:
    port = setup.ports["podgroups"]
    return Component(
        name="podgroups",
        command=python(
            "kubeletkit.podgroups",
            f"--kubeconfig={setup.folder.kubeconfig}",
            f"--pki={setup.folder.pki}",
            f"--port={port}",
            *(["--group-claims"] if is_on("DRAWorkloadResourceClaims", setup.gates) else []),
        ),
        after=(API_READY,),
        ready=(SERVED,),
    )


def before_controllers(setup: Setup) -> tuple[Condition, ...]:
    """What the controller manager waits for, since it acts on the APIs that it finds at its start.

    Where the layer is off, these withdraw what an earlier run registered, which would otherwise
    block pods and the deletion of namespaces. Stored objects are hidden, not lost.
    """
    if is_wanted(setup):
        return (SERVED,)
    if not _is_possible(setup):
        return ()
    hide = [{"op": "replace", "path": "/spec/versions/0/served", "value": False}]
    return (
        Withdrawn(names.WEBHOOKS_PATH),
        Withdrawn(names.API_SERVICE_PATH),
        *(Withdrawn(names.definition_path(resource), hide) for resource in names.KINDS),
    )


def admission_files(setup: Setup) -> dict[Path, str]:
    """Makes the API server show the webhooks its certificate. Its flag names the first."""
    pki, kubeconfig = setup.folder.pki, setup.folder.config("webhooks.kubeconfig")
    configuration = {
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "WebhookAdmissionConfiguration",
        "kubeConfigFile": str(kubeconfig),
    }
    admission = {
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "AdmissionConfiguration",
        "plugins": [{"name": "MutatingAdmissionWebhook", "configuration": configuration}],
    }
    identity = {
        "client-certificate": str(pki / "front-proxy-client.crt"),
        "client-key": str(pki / "front-proxy-client.key"),
    }
    users = [{"name": f"127.0.0.1:{setup.ports['podgroups']}", "user": identity}]
    return {
        setup.folder.config("admission.json"): json.dumps(admission),
        kubeconfig: json.dumps({"apiVersion": "v1", "kind": "Config", "users": users}),
    }
