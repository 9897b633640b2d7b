"""Servers that have only a beta version of resource.k8s.io."""

import pytest

from kubeletkit.dra import Device
from kubeletkit.internal.kube import connect, resource_api, url

from .drivers import Widgets
from .fakes import pod, until

CLAIM = url("resourceclaims", "ns", "c", api="resource.k8s.io/v1")
ATTRIBUTES = {"attributes": {"slot": {"int": 1}}}


@pytest.mark.parametrize(
    ("version", "stored"),
    [("v1beta2", {"name": "w0", **ATTRIBUTES}), ("v1beta1", {"name": "w0", "basic": ATTRIBUTES})],
)
async def test_a_driver_and_a_kubelet_use_the_version_that_is_served(node, version, stored):
    node.api.versions = [version]
    node.api.claim()
    driver = Widgets([Device("w0", attributes={"slot": 1})])
    async with node.kubelet() as manager, node.serve(driver):
        await until(node.api.offered)
        await node.connected()
        await manager.prepare(pod())
        (published,) = node.api.slices.values()
        assert published["apiVersion"] == f"resource.k8s.io/{version}"
        assert published["spec"]["devices"] == [stored]
    assert driver.calls == [("prepare", "c")]
    assert node.api.writes.count("PUT") == 0


async def test_a_version_that_goes_away_does_not_make_a_claim_look_deleted(node):
    node.api.claim()
    async with connect(node.kubeconfig) as client:
        for versions in (["v1beta1"], ["v1beta2", "v1"], ["v1beta1", "v1beta2"]):
            node.api.versions = versions
            assert (await client.find(CLAIM))["metadata"]["uid"] == "uid-c"
        del node.api.claims["c"]
        assert await client.find(CLAIM) is None


def test_the_requests_of_a_template_are_flat_in_v1beta1():
    def template(version, *requests):
        spec = {"spec": {"devices": {"requests": list(requests)}}}
        return {"apiVersion": f"resource.k8s.io/{version}", "spec": spec}

    either = {"name": "b", "firstAvailable": [{"name": "x", "deviceClassName": "gpu"}]}
    new = template("v1", {"name": "a", "exactly": {"deviceClassName": "gpu", "count": 2}}, either)
    flat = {"name": "a", "deviceClassName": "gpu", "count": 2}
    sent = resource_api.from_v1("v1beta1", "resourceclaimtemplates", new)
    assert sent == template("v1beta1", flat, either)
    listed = {"items": [template("v1beta1", flat, either | {"deviceClassName": ""})]}
    assert resource_api.to_v1("v1beta1", "resourceclaimtemplates", listed) == {"items": [new]}
