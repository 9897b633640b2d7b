"""`Quantity` and `plan` beside the real API server, on seeded random inputs."""

import asyncio
import copy
import random
import re
from collections import Counter

import pytest

from kubeletkit.cluster import ClusterOptions, local_cluster
from kubeletkit.core import Quantity
from kubeletkit.internal.kube import ApiError, connect, url
from kubeletkit.resize import AsyncClient, plan

INPUTS = 2000


@pytest.fixture(scope="module")
def kubeconfig():
    # Each test has an event loop of its own, so the cluster gets one too.
    with asyncio.Runner() as runner:
        context = local_cluster(ClusterOptions(node=None))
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
    for text in (random_spelling(rng) for _ in range(INPUTS)):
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
}


def random_policy(rng):
    choices = ["NotRequired", "RestartContainer"]
    resources = rng.sample(["cpu", "memory"], rng.randint(0, 2))
    return [{"resourceName": r, "restartPolicy": rng.choice(choices)} for r in resources]


def random_container(rng, name, qos):
    requests, limits = {}, {}
    for resource, amounts in AMOUNTS.items():
        low, high = sorted(rng.choices(amounts[qos == "Guaranteed" :], k=2), key=Quantity)
        if resource not in ("cpu", "memory"):
            if rng.random() < 0.15:
                requests[resource] = limits[resource] = low
        elif qos == "Guaranteed":
            requests[resource] = limits[resource] = low
        elif qos == "Burstable":
            requests |= {resource: low} if rng.random() < 0.8 else {}
            limits |= {resource: high} if rng.random() < 0.6 else {}
    return {"name": name, "image": "i", "resources": {"requests": requests, "limits": limits}}


def random_pod(rng, name):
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
        metadata["annotations"], spec["nodeName"] = {"kubernetes.io/config.mirror": "x"}, "n"
    elif oddity < 0.06:
        spec["os"] = {"name": "windows"}
    elif oddity < 0.09:
        spec["resources"] = {"limits": {"cpu": "64", "memory": "64Gi"}}
    elif oddity < 0.17:
        spec["resourceClaims"] = [{"name": "gpu", "resourceClaimName": "gpu"}]
        user = rng.choice(spec["containers"] + spec["initContainers"])
        user["resources"]["claims"] = [{"name": "gpu"}]
    return {"metadata": metadata, "spec": spec}


def randomly_changed(rng, pod):
    desired = copy.deepcopy(pod)
    for _ in range(rng.choice([1, 1, 2, 3])):
        lists = [desired["spec"]["containers"]] * 2 + [desired["spec"].get("initContainers")]
        members = rng.choice([each for each in lists if each])
        container, kind = rng.choice(members), rng.random()
        resource = rng.choices(list(AMOUNTS), [10, 10, 1, 1])[0]
        sides = rng.choice([["requests"], ["limits"], ["requests", "limits"]])
        amount = rng.choice(AMOUNTS[resource] * 8 + ["-1", "1500m"])
        if kind < 0.75:
            for side in sides:
                container["resources"].setdefault(side, {})[resource] = amount
        elif kind < 0.87:
            for side in sides:
                container["resources"].get(side, {}).pop(resource, None)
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
        if error.status != 422:
            raise
        return {f"{c['field']}: {c['message']}" for c in error.body["details"]["causes"]}
    return set()


async def create(api, rng, name):
    pod = await api.create(url("pods", "default"), random_pod(rng, name))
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
    version = (await api.get("/version"))["gitVersion"]
    async with AsyncClient(kubeconfig=kubeconfig) as client:
        for index in range(INPUTS):
            if index % 8 == 0:
                pod = await create(api, rng, f"p{index}")
            desired = randomly_changed(rng, pod)
            method = rng.choice(["patch", "replace"]) if names(pod) == names(desired) else "replace"
            theirs = await servers_errors(client, pod, desired, method)
            # As sets, since the server walks each list of resources in a random order.
            ours = set(plan(pod, desired, version=version).errors)
            assert ours == theirs, f"input {index}, by {method}: {desired['spec']}"
            tally[min(len(theirs), 2)] += 1
    print({"accepted": tally[0], "one error": tally[1], "several": tally[2]})
    assert min(tally[0], tally[1], tally[2]) > INPUTS / 10
