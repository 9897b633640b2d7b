"""A real node's KubeletConfiguration, given whole."""

from pathlib import Path

import pytest

from kubeletkit.cluster import ClusterOptions
from kubeletkit.cluster._handle.adapt import adapt_options
from kubeletkit.core import UsageError
from kubeletkit.internal.documents import load_document

REAL = Path(__file__).parent / "real_nodes"
MAX_PODS = {
    "kubeadm.yaml": 61,
    "eks-configz.json": 29,
    "gke.yaml": 32,
    "aks.json": 30,
    "openshift.yaml": 250,
}
HELP = """
    RotateKubeletServerCertificate=true|false (BETA - default=true)
    kube:KubeletCrashLoopBackOffMax=true|false (ALPHA - default=false)
"""


@pytest.fixture
def adapted(caplog, tmp_path):
    (kubelet := tmp_path / "kubelet").write_text(f"#!/bin/sh\necho '{HELP}'")
    kubelet.chmod(0o755)

    async def adapt(config, node="builtin", **more):
        """Returns what is kept, and the names of the rest."""
        caplog.clear()
        options = ClusterOptions(node=node, config=config, adapt_config=True, **more)
        options = await adapt_options(options, {"kubelet": kubelet} if node == "kubelet" else {})
        named = {key for line in caplog.messages for key in line.rpartition(": ")[2].split(", ")}
        return options.config, named

    return adapt


def entries(config):
    """The keys that have values, and those one level down."""
    keys = {key for key, value in config.items() if value is not None}
    return keys | {f"{k}.{inner}" for k in keys if type(config[k]) is dict for inner in config[k]}


@pytest.mark.parametrize("name", MAX_PODS)
def test_without_the_flag_the_refusal_names_it(name):
    with pytest.raises(UsageError, match="--adapt-config"):
        ClusterOptions(config=load_document(REAL / name))


@pytest.mark.parametrize("node", ["builtin", "kubelet"])
@pytest.mark.parametrize("name", MAX_PODS)
async def test_each_key_is_either_kept_or_named(adapted, name, node):
    document = load_document(REAL / name)
    kept, named = await adapted(document, node)
    lost = entries(document.get("kubeletconfig", document)) - entries(kept)
    assert {key for key in lost if key.partition(".")[0] not in named} | named == named
    assert named <= lost
    assert kept["maxPods"] == MAX_PODS[name]
    assert not [value for value in kept.values() if str(value).startswith(("/", "unix:", "aws:"))]
    assert document == load_document(REAL / name)


async def test_memory_and_cpu_are_still_held_back_but_not_the_disk(adapted):
    kept, _ = await adapted(load_document(REAL / "gke.yaml"))
    assert kept["evictionHard"] == {"memory.available": "100Mi", "pid.available": "10%"}
    assert kept["kubeReserved"] == {"cpu": "60m", "memory": "1019Mi"}
    merged = {"evictionHard": {"nodefs.available": "5%"}, "mergeDefaultEvictionSettings": True}
    assert (await adapted(merged))[0] == {"evictionHard": {"memory.available": "100Mi"}}


@pytest.mark.parametrize(("enforced", "stays"), [(["none"], True), (["system-reserved"], False)])
async def test_only_enforcement_on_reserved_cgroups_goes(adapted, enforced, stays):
    kept, _ = await adapted({"enforceNodeAllocatable": enforced}, "kubelet")
    assert bool(kept) == stays


async def test_the_kubelet_gets_only_the_gates_that_it_offers_and_their_fields(adapted):
    config = {
        "featureGates": {"Gone": True, "RotateKubeletServerCertificate": False},
        "crashLoopBackOff": {"maxContainerRestartPeriod": "5s"},
    }
    assert await adapted(config, "kubelet") == (
        {"featureGates": {"RotateKubeletServerCertificate": False}},
        {"featureGates.Gone", "crashLoopBackOff"},
    )
    gates = {"KubeletCrashLoopBackOffMax": True}
    assert (await adapted(config, "kubelet", feature_gates=gates))[1] == {"featureGates.Gone"}


async def test_what_only_the_built_in_node_lacks_stays_for_the_kubelet(adapted):
    config = {"podPidsLimit": 4096, "registerWithTaints": [{"key": "a", "effect": "NoSchedule"}]}
    assert await adapted(config, "kubelet") == (config, set())
    gates = {"MemoryQoS": True, "KubeletPodResourcesGet": False}
    assert await adapted(config | {"featureGates": gates}) == (
        {"featureGates": {"KubeletPodResourcesGet": False}},
        {"podPidsLimit", "registerWithTaints", "featureGates.MemoryQoS"},
    )


async def test_kubeadms_config_map_is_opened(adapted):
    wrapped = {"kind": "ConfigMap", "data": {"kubelet": "maxPods: 7\nport: 10250"}}
    assert await adapted(wrapped) == ({"maxPods": 7}, {"port"})


async def test_each_nodes_own_configuration_is_adapted():
    configs = {"kubeletkit-2": {"port": 1, "maxPods": 7}}
    options = await adapt_options(ClusterOptions(nodes=2, configs=configs, adapt_config=True), {})
    assert options == ClusterOptions(nodes=2, configs={"kubeletkit-2": {"maxPods": 7}})


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"maxPods": "lots"}, "maxPods"),
        ({"maxPod": 1}, "maxPods"),
        ({"evictionHard": 5}, "evictionHard"),
        ({"featureGates": ["A"]}, "feature gates must be a mapping"),
        ({"kubeletconfig": []}, "must be a mapping"),
        ({"kind": "ClusterConfiguration"}, "not a KubeletConfiguration"),
    ],
)
async def test_a_mistake_is_still_refused(adapted, config, cause):
    with pytest.raises(UsageError, match=cause):
        await adapted(config)


async def test_a_policy_option_may_have_its_gate_from_the_cluster(adapted):
    config = {"cpuManagerPolicy": "static", "cpuManagerPolicyOptions": {"align-by-socket": "true"}}
    gates = {"CPUManagerPolicyAlphaOptions": True, "DRADeviceTaints": True}
    assert await adapted(config | {"port": 1}, feature_gates=gates) == (config, {"port"})
