"""`Quantity` and `plan` beside the real API server, on seeded random inputs.

To compare `plan` with another server, set KUBELETKIT_PLAN_KUBERNETES to a version or a folder of
programs, and KUBELETKIT_PLAN_GATES to its gates. KUBELETKIT_PLAN_INPUTS is the count.
"""

import asyncio
import copy
import json
import os
import random
import re
from collections import Counter

import pytest

from kubeletkit.cluster import ClusterOptions, local_cluster
from kubeletkit.core import Quantity
from kubeletkit.internal.kube import ApiError, connect, url
from kubeletkit.internal.releases import has, parse_gates, parse_release
from kubeletkit.resize import AsyncClient, plan

SPELLINGS = 2000
INPUTS = int(os.environ.get("KUBELETKIT_PLAN_INPUTS", "600"))
KUBERNETES = os.environ.get("KUBELETKIT_PLAN_KUBERNETES")
GATES = parse_gates(os.environ.get("KUBELETKIT_PLAN_GATES", ""))


@pytest.fixture(scope="module")
def kubeconfig():
    source = "kubernetes_bin" if "/" in (KUBERNETES or "") else "kubernetes"
    chosen = {source: KUBERNETES} if KUBERNETES else {}
    # Each test has an event loop of its own, so the cluster gets one too.
    with asyncio.Runner() as runner:
        context = local_cluster(ClusterOptions(node=None, feature_gates=GATES, **chosen))
        cluster = runner.run(context.__aenter__())
        try:
            yield cluster.kubeconfig
        finally:
            runner.run(context.__aexit__(None, None, None))


@pytest.fixture
async def api(kubeconfig):
    async with connect(kubeconfig) as client:
        yield client


def random_spelling(rng):
    def digits():
        return "".join(rng.choices("0001234589", k=rng.choice([0, 1, 1, 1, 2, 3, 4, 9, 19])))

    suffixes = ["", "", *"numkMGTPE", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]
    exponent = rng.choice("eE") + rng.choice(["", "+", "-"]) + str(rng.randrange(25))
    text = rng.choice(["", "", "", "", "+", "-"]) + digits() + rng.choice(["", "." + digits()])
    text += exponent if rng.random() < 0.2 else rng.choice(suffixes)
    if rng.random() < 0.25:
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice([*" .,_+-eiKbBx", "NaN"]) + text[at:]
    return text


async def servers_text(api, text):
    """How the server prints `text`, or None if it cannot parse it.

    A device's capacity is a quantity that it neither rounds nor restricts.
    """
    spec = {
        "driver": "example.com",
        "allNodes": True,
        "pool": {"name": "p", "resourceSliceCount": 1},
        "devices": [{"name": "d", "capacity": {"c": {"value": text}}}],
    }
    path = url("resourceslices", api="resource.k8s.io/v1")
    try:
        reply = await api.create(path, {"metadata": {"name": "q"}, "spec": spec}, dryRun="All")
    except ApiError as error:
        if error.status == 400:
            return None
        raise
    return reply["spec"]["devices"][0]["capacity"]["c"]["value"]


def padded(text):
    """The same amount with so many zeros that the server must work out its canonical text."""
    return re.sub(r"(?=[0-9.])([0-9]*)\.?([0-9]*)", r"\1.\g<2>" + "0" * 20, text, count=1)


async def test_quantity_agrees_on_what_parses_on_values_and_on_text(api):
    rng, tally = random.Random(1), Counter()
    for text in (random_spelling(rng) for _ in range(SPELLINGS)):
        theirs = await servers_text(api, text)
        try:
            ours = Quantity(text)
        except ValueError:
            assert theirs is None, text
            tally["refused"] += 1
            continue
        kind = "canonical"
        if theirs == text.strip() != str(ours):
            kind, theirs = "echoed", await servers_text(api, padded(text))
        if str(ours).endswith("000E"):
            # Having no suffix above E, the server prints the digits alone: 1000E becomes 1.
            kind, theirs = "misprinted", theirs and theirs + re.findall("(?:000)+E", str(ours))[-1]
        assert theirs == str(ours), text
        tally[kind] += 1
    print(dict(tally))
    assert tally["canonical"] > 1000
    assert min(tally["refused"], tally["echoed"]) > 20


AMOUNTS = {
    "cpu": ["0", "100u", "1m", "20m", "0.5", "500m", "1", "2"],
    "memory": ["0", "10Ki", "20Mi", "20971520", "1G", "1Gi", "1.5Gi"],
    "ephemeral-storage": ["1", "1Gi"],
    "example.com/widget": ["1", "2"],
    "hugepages-2Mi": ["2Mi", "4Mi"],
}
POD_AMOUNTS = AMOUNTS | {
    "cpu": ["0", "20m", "1", "2500m", "6", "10", "12"],
    "memory": ["0", "20Mi", "1Gi", "3G", "6Gi", "8Gi", "9Gi"],
    "hugepages-2Mi": ["2Mi", "20Mi"],
}
FEATURES = ["InPlacePodLevelResourcesVerticalScaling", "InPlacePodVerticalScalingInitContainers"]
NODES = {"current": ("linux", FEATURES), "old": ("linux", []), "windows": ("windows", FEATURES)}


def random_policy(rng):
    choices = ["NotRequired", "RestartContainer"]
    resources = rng.sample(["cpu", "memory"], rng.randint(0, 2))
    return [{"resourceName": r, "restartPolicy": rng.choice(choices)} for r in resources]


def random_container(rng, name, qos):
    requests, limits = {}, {}
    for resource, amounts in AMOUNTS.items():
        low, high = sorted(rng.choices(amounts[qos == "Guaranteed" :], k=2), key=Quantity)
        if resource not in ("cpu", "memory"):
            sized = any(r in requests | limits for r in ("cpu", "memory"))
            if rng.random() < 0.12 and (sized or resource != "hugepages-2Mi"):
                requests[resource] = limits[resource] = low
        elif qos == "Guaranteed":
            requests[resource] = limits[resource] = low
        elif qos == "Burstable":
            requests |= {resource: low} if rng.random() < 0.8 else {}
            limits |= {resource: high} if rng.random() < 0.6 else {}
    return {"name": name, "image": "i", "resources": {"requests": requests, "limits": limits}}


def random_pod_level(rng):
    """Large enough for any containers."""
    block, equal = {}, rng.random() < 0.3
    for resource in rng.choice([["cpu"], ["memory"], ["cpu", "memory"], ["cpu", "memory"]]):
        low, high = POD_AMOUNTS[resource][-2:]
        for side in rng.choice([["requests"], ["limits"], ["requests", "limits"]]):
            block.setdefault(side, {})[resource] = low if equal or side == "requests" else high
        if equal:
            block |= {
                side: block.get(side, {}) | {resource: low} for side in ("requests", "limits")
            }
    return block


def random_pod(rng, name, pod_level_share):
    qos = rng.choice(["Guaranteed", "Burstable", "Burstable", "Burstable", "BestEffort"])
    spec = {
        "restartPolicy": rng.choice(["Always", "OnFailure", "Never"]),
        "containers": [random_container(rng, f"c{i}", qos) for i in range(rng.randint(1, 3))],
        "initContainers": [random_container(rng, f"i{i}", qos) for i in range(rng.randint(0, 2))],
        "automountServiceAccountToken": False,
    }
    sidecars = [c for c in spec["initContainers"] if rng.random() < 0.6]
    for sidecar in sidecars:
        sidecar["restartPolicy"] = "Always"
    if spec["restartPolicy"] != "Never":
        for container in spec["containers"] + sidecars:
            container["resizePolicy"] = random_policy(rng)
    metadata, oddity = {"name": name}, rng.random()
    if oddity < 0.03:
        metadata["annotations"], spec["nodeName"] = {"kubernetes.io/config.mirror": "x"}, "old"
    elif oddity < 0.06:
        spec["os"] = {"name": "windows"}
    elif oddity < 0.14:
        spec["resourceClaims"] = [{"name": "gpu", "resourceClaimName": "gpu"}]
        user = rng.choice(spec["containers"] + spec["initContainers"])
        user["resources"]["claims"] = [{"name": "gpu"}]
    if "os" not in spec and rng.random() < pod_level_share:
        spec["resources"] = random_pod_level(rng)
        # The server would default the pod's request to a sum of unrounded amounts, and refuse it.
        spec = json.loads(json.dumps(spec).replace('"100u"', '"1m"'))
    if rng.random() < 0.4:
        spec["nodeName"] = rng.choices(list(NODES), [5, 4, 1])[0]
    return {"metadata": metadata, "spec": spec}


def change_pod_level(rng, spec):
    kind = rng.random()
    if kind < 0.06:
        spec.pop("resources", None)
    elif kind < 0.1 or (kind < 0.5 and not spec.get("resources")):
        spec["resources"] = random_pod_level(rng)
    else:
        change_amount(rng, spec.setdefault("resources", {}), POD_AMOUNTS)


def change_amount(rng, block, amounts):
    resource = rng.choices(list(amounts), [10, 10, 1, 1, 1])[0]
    invalid = [] if resource == "hugepages-2Mi" else ["-1", "1500m"]
    amount = rng.choice(amounts[resource] * 8 + invalid) if rng.random() < 0.86 else None
    for side in rng.choice([["requests"], ["limits"], ["requests", "limits"]]):
        if amount:
            block.setdefault(side, {})[resource] = amount
        else:
            block.get(side, {}).pop(resource, None)


def randomly_changed(rng, pod):
    desired = copy.deepcopy(pod)
    for _ in range(rng.choice([1, 1, 2, 3])):
        if "os" not in pod["spec"] and rng.random() < (0.6 if "resources" in pod["spec"] else 0.1):
            change_pod_level(rng, desired["spec"])
            continue
        lists = [desired["spec"]["containers"]] * 2 + [desired["spec"].get("initContainers")]
        members = rng.choice([each for each in lists if each])
        container, kind = rng.choice(members), rng.random()
        if kind < 0.87:
            change_amount(rng, container["resources"], AMOUNTS)
        elif kind < 0.92:
            container["resizePolicy"] = random_policy(rng)
        elif kind < 0.94:
            container["image"] = "another"
        elif kind < 0.96:
            members.reverse()
        elif kind < 0.98:
            container["name"] += "x"
        else:
            members.append(random_container(rng, f"new{rng.getrandbits(32)}", "Burstable"))
    return desired


async def servers_errors(client, pod, desired, method):
    try:
        await client.apply(pod, desired, method=method, dry_run=True)
    except ApiError as error:
        if error.status not in (403, 422):
            raise
        if error.status == 403 or not error.body:
            return {error.message.split("is forbidden: ")[-1]}
        return {f"{c['field']}: {c['message']}" for c in error.body["details"]["causes"]}
    return set()


async def create_nodes(api):
    nodes = {}
    for name, (system, features) in NODES.items():
        room = {"cpu": "10", "memory": "8Gi"}
        status = {"capacity": room, "allocatable": room, "declaredFeatures": features}
        metadata = {"name": name, "labels": {"kubernetes.io/os": system}}
        nodes[name] = await api.create(url("nodes"), {"metadata": metadata, "status": status})
    return nodes


async def create(api, rng, name, pod_level_share):
    pod = await api.create(url("pods", "default"), random_pod(rng, name, pod_level_share))
    if rng.random() < 0.3:
        status = {"name": "c0", "state": {"running": {}}}
        status |= {"resources": {}} if rng.random() < 0.7 else {}
        patch = {"status": {"containerStatuses": [status]}}
        pod = await api.patch(url("pods", "default", name, "status"), patch)
    return pod


def names(pod):
    return [[c["name"] for c in pod["spec"].get(k, ())] for k in ("initContainers", "containers")]


async def test_plan_agrees_with_a_dry_run_on_verdict_and_messages(api, kubeconfig):
    rng, tally = random.Random(1), Counter()
    version, nodes = (await api.get("/version"))["gitVersion"], await create_nodes(api)
    resizes_pod_level = has(FEATURES[0], parse_release(version), GATES)
    pod_level_share = 0.4 if resizes_pod_level else 0.08  # Otherwise all get the same refusal.
    disagreements = []
    async with AsyncClient(kubeconfig=kubeconfig) as client:
        for index in range(INPUTS):
            if index % 5 == 0:
                pod = await create(api, rng, f"p{index}", pod_level_share)
            desired = randomly_changed(rng, pod)
            # A patch cannot say that a block is empty, nor change the lists of containers.
            block = desired["spec"].get("resources")
            patchable = names(pod) == names(desired) and (block is None or any(block.values()))
            method = rng.choice(["patch", "replace"]) if patchable else "replace"
            theirs = await servers_errors(client, pod, desired, method)
            node = nodes.get(pod["spec"].get("nodeName"))
            forecast = plan(pod, desired, version=version, node=node, feature_gates=GATES)
            # As sets, since the server walks each list of resources in a random order.
            if (ours := set(forecast.errors)) != theirs:
                disagreements.append(
                    f"{index} by {method}: ours {ours - theirs}, theirs {theirs - ours}"
                )
            tally[["accepted", "one error", "several"][min(len(theirs), 2)]] += 1
            if block != pod["spec"].get("resources"):
                tally["pod-level refused" if theirs else "pod-level accepted"] += 1
    print(version, dict(tally))
    assert not disagreements, "\n".join(disagreements)
    assert min(tally["accepted"], tally["one error"], tally["several"]) > INPUTS / 10
    assert tally["pod-level accepted"] > INPUTS / 25 or not resizes_pod_level
