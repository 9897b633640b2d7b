"""Both nodes pull from a registry on loopback. Each kind of node has one cluster for all cases."""

import asyncio
import contextlib
import json
import os
from pathlib import Path
from unittest import mock

import pytest

from kubeletkit.cluster import ClusterOptions, local_cluster
from kubeletkit.images.cache import ImageCache
from kubeletkit.images.crane import Crane
from kubeletkit.images.keyring import Credential
from kubeletkit.images.pull_socket import PullError, Request
from kubeletkit.images.puller import Puller
from kubeletkit.images.settings import PullSettings

from .clusters import NODES, PATIENCE, alive, family, kubectl, supervisor_pid, until
from .registry import PASSWORD, REFUSAL, USERNAME, docker_config, local_registry, tiny_image


def saying(word, **options):
    return tiny_image(
        {"/word": word}, Cmd=["sh", "-c", "cat /word; echo; exec sleep 3600"], **options
    )


class Pods:
    def __init__(self, cluster, registry):
        self.cluster, self.registry = cluster, registry

    def apply(self, kind, name, **fields):
        manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}
        kubectl(self.cluster, "create", "--validate=false", "-f-", stdin=json.dumps(manifest))

    def create(self, name, image, policy="IfNotPresent", secret=None, **spec):
        spec["containers"] = [{"name": "c", "image": image, "imagePullPolicy": policy}]
        spec["imagePullSecrets"] = [{"name": secret}] if secret else []
        self.apply("Pod", name, spec={"terminationGracePeriodSeconds": 1, **spec})

    def secret(self, name, password):
        data = {".dockerconfigjson": json.dumps(docker_config(self.registry.host, password))}
        self.apply("Secret", name, type="kubernetes.io/dockerconfigjson", stringData=data)

    def status(self, name):
        status = json.loads(kubectl(self.cluster, "get", "pod", name, "-ojson"))["status"]
        return status.get("containerStatuses", [{"state": {}}])[0]

    async def word(self, name):
        wait = "--for=condition=Ready", f"--timeout={PATIENCE}s"
        kubectl(self.cluster, "wait", f"pod/{name}", *wait)
        return await until(lambda: kubectl(self.cluster, "logs", name).strip())

    async def waiting(self, name, *reasons):
        def message():
            waiting = self.status(name)["state"].get("waiting", {})
            return waiting.get("reason") in reasons and waiting["message"]

        return await until(message)

    async def failure(self, name):
        return await self.waiting(name, "ErrImagePull", "ImagePullBackOff")

    async def events(self, name, *reasons):
        def seen():
            selector = f"--field-selector=involvedObject.name={name}"
            events = json.loads(kubectl(self.cluster, "get", "events", selector, "-ojson"))
            return set(reasons) <= {event["reason"] for event in events["items"]}

        await until(seen)


@pytest.fixture(scope="module", params=NODES)
def pods(request, tmp_path_factory):
    with (
        local_registry(tmp_path_factory.mktemp("registry")) as registry,
        asyncio.Runner() as runner,
    ):
        settings = {
            "KUBELETKIT_REGISTRY_MIRRORS": f"docker.io={registry.host}/hub",
            "KUBELETKIT_PULL_TIMEOUT": "1h",  # Only a deletion ends a pull that hangs.
        }
        stack = contextlib.AsyncExitStack()
        with mock.patch.dict(os.environ, settings):
            options = ClusterOptions(node=request.param)
            cluster = runner.run(stack.enter_async_context(local_cluster(options)))
        try:
            registry.push("stalled/app:1", saying("never"))
            pods = Pods(cluster, registry)
            pods.create("stalled", f"{registry.host}/stalled/app:1")  # It holds up no other case.
            pods.create("missing", f"{registry.host}/missing:1")
            yield pods
            processes = family(supervisor_pid(cluster))
        finally:
            runner.run(stack.aclose())
        assert not alive(processes)


async def test_an_index_gives_this_machines_image_by_short_name_or_digest(pods):
    registry = pods.registry
    name = registry.push(
        "hub/library/app:latest", saying("no", architecture="s390x"), saying("yes")
    )
    digest = registry.digest(name)
    pods.create("short", "app")
    assert await pods.word("short") == "yes"
    assert pods.status("short")["imageID"] == f"docker.io/library/app@{digest}"
    await pods.events("short", "Pulling", "Pulled")
    downloads = registry.downloads("hub/library/app")
    pods.create("pinned", f"app:ignored@{digest}", "Always")
    assert await pods.word("pinned") == "yes"
    assert registry.downloads("hub/library/app") == downloads


async def test_only_always_follows_a_tag_that_has_moved_and_a_loaded_image_beats_it(pods, tmp_path):
    name = pods.registry.push("moving:latest", saying("first"))
    pods.create("first", name)
    assert await pods.word("first") == "first"
    pods.registry.push("moving:latest", saying("second"))
    pods.create("present", name)
    assert await pods.word("present") == "first"
    pods.create("always", name, "Always")
    assert await pods.word("always") == "second"
    (tmp_path / "image.tar").write_bytes(saying("loaded"))
    await pods.cluster.load(tmp_path / "image.tar", name)
    pods.create("loaded", name, "Always")
    assert await pods.word("loaded") == "loaded"


async def test_a_private_image_takes_a_secret_or_a_login_and_neither_is_shown(pods):
    registry, wrong = pods.registry, "a-wrong-password"
    name = registry.push("private/app:1", saying("private"))
    pods.secret("right", PASSWORD)
    pods.secret("wrong", wrong)
    pods.apply("ServiceAccount", "member", imagePullSecrets=[{"name": "right"}])
    pods.create("member", name, serviceAccountName="member")
    assert await pods.word("member") == "private"
    pods.create("stranger", name, "Always", "wrong")
    assert REFUSAL in await pods.failure("stranger")

    (registry.folder / "auth.json").write_text(json.dumps(docker_config(registry.host)))
    pods.create("user", registry.push("private/other:1", saying("logged in")))
    assert await pods.word("user") == "logged in"

    files = [*pods.cluster.directory.glob("logs/*"), *registry.folder.glob("cache/*/*.json")]
    shown = kubectl(pods.cluster, "get", "events,pods", "-ojson") + "".join(
        map(Path.read_text, files)
    )
    for secret in (PASSWORD, wrong, Credential(USERNAME, PASSWORD).basic):
        assert secret not in shown


async def test_what_cannot_be_pulled_says_why(pods):
    pods.create("never", pods.registry.push("unwanted:1", saying("no")), "Never")
    pods.create("invalid", f"{pods.registry.host}/Capital")
    assert "pull policy of Never" in await pods.waiting("never", "ErrImageNeverPull")
    assert not any("unwanted" in request for request in pods.registry.requests)
    assert "must be lowercase" in await pods.waiting("invalid", "InvalidImageName")
    assert "NAME_UNKNOWN" in await pods.failure("missing")
    await pods.events("missing", "Pulling", "Failed", "BackOff")


async def test_a_pod_can_be_deleted_during_its_pull_which_then_leaves_nothing(pods):
    drafts = lambda: list(pods.registry.folder.glob("cache/*/*.partial"))  # noqa: E731
    await until(drafts)
    assert pods.status("stalled")["state"]["waiting"]["reason"] == "ContainerCreating"
    kubectl(pods.cluster, "delete", "pod", "stalled", f"--timeout={PATIENCE}s")
    await until(lambda: not drafts())


@pytest.fixture
def registry(tmp_path):
    with local_registry(tmp_path) as registry:
        yield registry


def new_puller(registry, **settings):
    """As each cluster has one of its own, on the same cache."""
    crane = Crane(mock.AsyncMock(return_value=registry.crane), registry.folder / "crane", {})
    cache, settings = ImageCache(registry.folder / "cache"), PullSettings(**settings)
    return Puller(cache, crane, settings, {"HOME": str(registry.folder)})


async def test_the_cache_serves_later_clusters_but_only_those_who_may_pull(registry):
    name = registry.push("private/app:1", tiny_image())
    right = Request(name, (Credential(USERNAME, PASSWORD),))
    wrong = Request(name, (Credential(USERNAME, "wrong"),))
    pinned = Request(name.replace("app:1", f"app@{registry.digest(name)}"))
    assert (await new_puller(registry).pull(right)).source == "registry"
    downloads = registry.downloads("private/app")
    assert (await new_puller(registry).pull(right)).source == "cache"
    assert registry.downloads("private/app") == downloads
    for request in (wrong, pinned):
        with pytest.raises(PullError, match=REFUSAL):
            await new_puller(registry).pull(request)
    registry.stop()
    assert (await new_puller(registry).pull(right)).source == "offline"
    with pytest.raises(PullError, match="connection refused"):
        await new_puller(registry).pull(wrong)


@pytest.mark.parametrize("shelf", ["silent", "stalled"])
async def test_a_registry_that_hangs_is_given_up(registry, shelf):
    request = Request(registry.push(f"{shelf}/app:1", tiny_image()))
    with pytest.raises(PullError, match=f"{registry.host} sent nothing for 1s"):
        await new_puller(registry, patience=1).pull(request)
