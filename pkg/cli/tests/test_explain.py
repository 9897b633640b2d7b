import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from kubeletkit.cli import main

METADATA = {"name": "train", "namespace": "ml", "uid": "u", "resourceVersion": "1"}
POD = {
    "metadata": METADATA,
    "spec": {"containers": [], "resourceClaims": [{"name": "g", "resourceClaimName": "train"}]},
}
CLAIM = {
    "metadata": METADATA,
    "spec": {"devices": {"requests": [{"name": "gpu", "deviceClassName": "gpus"}]}},
}
BETA = "/apis/resource.k8s.io/v1beta1"


@pytest.fixture
async def explain(tmp_path, capsys):
    """Runs the command against a server of 1.32, which has `resource.k8s.io/v1beta1` alone."""

    def listing(*items):
        return {"metadata": {"resourceVersion": "1"}, "items": items}

    version = {"version": "v1beta1", "groupVersion": BETA.removeprefix("/apis/")}
    replies = {
        "/version": {"minor": "32+"},
        "/apis/resource.k8s.io": {"versions": [version]},
        BETA: {"resources": []},
        "/api/v1/namespaces/ml/pods/train": POD,
        "/api/v1/namespaces/ml/pods": listing(POD),
        "/api/v1/nodes": listing({"metadata": METADATA}),
        f"{BETA}/namespaces/ml/resourceclaims/train": CLAIM,
        f"{BETA}/namespaces/ml/resourceclaims": listing(CLAIM),
        f"{BETA}/resourceclaims": listing(CLAIM),
        f"{BETA}/deviceclasses": listing(),
        f"{BETA}/resourceslices": listing(),
    }
    refused = []

    async def answer(request):
        status = 403 if request.path in refused else 200 if request.path in replies else 404
        return web.json_response(replies[request.path] if status == 200 else {}, status=status)

    app = web.Application()
    app.router.add_get("/{path:.*}", answer)
    async with TestServer(app) as server:
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "namespace": "ml"}}],
            "clusters": [{"name": "c", "cluster": {"server": str(server.make_url(""))}}],
        }
        (path := tmp_path / "kubeconfig").write_text(json.dumps(config))

        def call(words):
            with pytest.raises(SystemExit) as end:
                main(["explain", *words, f"--kubeconfig={path}"])
            return end.value.code, *capsys.readouterr()

        async def run(*words, forbid=()):
            refused[:] = forbid
            return await asyncio.to_thread(call, words)

        yield run


@pytest.mark.parametrize(
    "words",
    ["train", "pod/train", "po train", "claim/train", "resourceclaim.resource.k8s.io/train -n ml"],
)
async def test_it_takes_kubectls_names_and_the_contexts_namespace(explain, words):
    status, out, _ = await explain(*words.split())
    assert status == 0
    assert " ml/train is pending: there is no DeviceClass gpus, which request gpu " in out


async def test_it_says_what_it_could_not_read_and_what_it_can_tell_without(explain):
    _, out, _ = await explain("train", "-o", "json", forbid=[f"{BETA}/resourceclaims"])
    assert json.loads(out)["cause"] == "NoDeviceClass"
    assert json.loads(out)["unread"] == ["you may not list resourceclaims in all namespaces"]
    _, out, _ = await explain("train", forbid=[f"{BETA}/deviceclasses"])
    assert "cannot tell" in out
    assert out.endswith("Not seen: you may not list deviceclasses\n")


@pytest.mark.parametrize(
    ("word", "status", "message"),
    [
        ("other", 1, "there is no pod other in namespace ml"),
        ("deployment/train", 2, "give POD or claim/NAME"),
        ("claim/", 2, "give POD or claim/NAME"),
    ],
)
async def test_a_wrong_name_is_one_sentence(explain, word, status, message):
    code, out, err = await explain(word)
    assert (code, out, message in err) == (status, "", True)
