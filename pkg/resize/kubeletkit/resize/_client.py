"""Resizing over the Kubernetes API."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Literal, Self
from urllib.parse import quote

from kubeletkit.core import KubeletKitError, StrPath, UsageError
from kubeletkit.internal import kube, model
from kubeletkit.internal.blocking import Blocking, blocking
from kubeletkit.internal.cgroups import Reading
from kubeletkit.internal.kube import ApiError, expected_shape, url
from kubeletkit.internal.model import Json
from kubeletkit.resize import refusals
from kubeletkit.resize._plan import Plan, plan
from kubeletkit.resize._replies import checked_pod
from kubeletkit.resize._rules import Rules
from kubeletkit.resize._sizes import as_pod, is_running, statuses
from kubeletkit.resize._verdict import Outcome, Verdict
from kubeletkit.resize._views import READ_CGROUP, Views, parse_cgroup, views
from kubeletkit.resize._waiting import Wait
from kubeletkit.resize.changes import strategic_patch

_STDOUT = b"\x01"
_MAX_EXEC_BYTES = 4096
_EXEC_SECONDS = 30


class AsyncClient:
    """A connection to a cluster, as an async context manager. A refusal raises `ApiError`.

    `api` is an `ApiClient` or `CoreV1Api` of the official client, blocking or async, whose address
    and credentials are then used. Otherwise the cluster is found as kubectl finds it.
    """

    def __init__(
        self, api: object = None, *, kubeconfig: StrPath | None = None, context: str | None = None
    ) -> None:
        if api is not None and not hasattr(getattr(api, "api_client", api), "configuration"):
            raise UsageError("api must be an ApiClient or a CoreV1Api; give a file as kubeconfig=")
        self._source = api, kubeconfig, context
        self._stack = contextlib.AsyncExitStack()
        self._connection: kube.Client | None = None

    async def __aenter__(self) -> Self:
        api, kubeconfig, context = self._source
        self._connection = await self._stack.enter_async_context(
            kube.connect(kubeconfig, context) if api is None else kube.Client.like(api)
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        self._connection = None
        await self._stack.aclose()

    @property
    def _api(self) -> kube.Client:
        if self._connection is None:
            raise UsageError("the client is not open: use it in an `async with` block")
        return self._connection

    async def get(self, name: str, namespace: str | None = None) -> Json:
        """Reads a pod, by default from the namespace of the current context."""
        where = self._api.namespace if namespace is None else namespace
        return checked_pod(await self._api.get(url("pods", where, name)))

    async def plan(self, pod: object, desired: object) -> Plan:
        """Like the function `plan`, with the server's version and the pod's node filled in.

        `fit` is None for a pod on no node, or a caller who may not read the node and its pods.
        """
        forecast = functools.partial(plan, pod, desired, version=await self._version())
        if not (node_name := as_pod(pod)["spec"].get("nodeName")):
            return forecast()
        try:
            node = await self._api.get(url("nodes", None, node_name))
            pods = await self._api.list(url("pods"), fieldSelector=f"spec.nodeName={node_name}")
        except ApiError as error:
            if error.status not in (403, 404):
                raise
            return forecast()
        static = await self._pins_cpus(node_name)
        return forecast(node=node, node_pods=pods, static_cpu_policy=static)

    async def apply(
        self,
        pod: object,
        desired: object,
        *,
        method: Literal["patch", "replace"] = "patch",
        resource_version: str | None = None,
        dry_run: bool = False,
    ) -> Json:
        """Asks for the resources of `desired`, and returns the pod that the server stored.

        "patch" sends only what differs from `pod`; "replace" sets every container's resources.
        With `resource_version`, the server refuses with status 409 if the pod has changed at all.
        Pod-level resources that the server would ignore are refused with status 422.
        """
        current, wanted = as_pod(pod), as_pod(desired)
        send = functools.partial(self._send, current, wanted, method, resource_version)
        adds_pod_level = model.has_pod_level(wanted) and not model.has_pod_level(current)
        try:
            # An older server would take the rest, and drop these without a word.
            if adds_pod_level and not model.has_pod_level(await send(dry_run=True)):
                raise ApiError(422, refusals.POD_LEVEL_UNSERVED)
            return await send(dry_run=dry_run)
        except ApiError as error:
            # A 404 that names no object is about the subresource.
            if error.status != 404 or (error.body.get("details") or {}).get("name"):
                raise
            if Rules.of(version := await self._version()).serves_resize:
                raise
            message = f"{refusals.UNSERVED}, and this is {version}: {error.message}"
            raise ApiError(404, message, error.body) from error

    async def _send(
        self, current: Json, wanted: Json, method: str, resource_version: str | None, dry_run: bool
    ) -> Json:
        path = self._path(current, "resize")
        known = {"uid": current["metadata"].get("uid"), "resourceVersion": resource_version}
        preconditions = {key: value for key, value in known.items() if value}
        flag = "All" if dry_run else None
        if method == "patch":
            patch = strategic_patch(current, wanted) | {"metadata": preconditions}
            return checked_pod(await self._api.patch(path, patch, "strategic", dryRun=flag))
        if method == "replace":
            metadata = {"name": model.name(current)} | preconditions
            body = wanted | {"metadata": metadata}
            return checked_pod(await self._api.replace(path, body, dryRun=flag))
        raise UsageError(f"method must be 'patch' or 'replace', not {method!r}")

    async def wait(
        self,
        applied: object,
        *,
        timeout: float | None = 300,
        through: Collection[Outcome] = (),
        on_change: Callable[[Verdict], object] | None = None,
    ) -> Verdict:
        """Watches for the outcome of the resize that `apply` returned `applied` for.

        Any outcome but `WAITING` ends the wait, unless it is in `through`: `DEFERRED` and `ERROR`
        make sense there, since the node retries both. `on_change` gets each new verdict and must
        not block. An outage of the API server is waited out. A timeout undoes nothing.

        A 1.33 kubelet does not say which resize it has seen, so a verdict that it may have reached
        before this one counts only once it has stood for 10 seconds.
        """
        pod = as_pod(applied)
        if not (pod.get("metadata") or {}).get("uid"):
            raise UsageError("wait needs the pod that apply returned, not a manifest")
        return await Wait(self._api, pod, through, on_change).run(timeout)

    async def views(
        self, pod: object, *, cgroups: bool = False, pod_level: bool = False
    ) -> dict[str, Views]:
        """Reads the pod afresh, and returns its views as the function `views` does.

        With `cgroups`, it runs `grep` in each running container to read the files. A view that
        the node, the image or the caller's rights do not allow is None.
        """
        current = checked_pod(await self._api.get(self._path(as_pod(pod))))
        allocated = None
        with contextlib.suppress(KubeletKitError):
            allocated = await self.allocated_pod(current)
        readings = {}
        for name, status in statuses(current).items():
            if cgroups and is_running(status) and (read := await self._read_cgroup(current, name)):
                readings[name] = read
        return views(current, allocated, readings, pod_level=pod_level)

    async def allocated_pods(self, node: str) -> list[Json]:
        """Lists a node's pods with the resources that it admitted, from `/allocatedPods`.

        Raises `KubeletKitError` if the kubelet lacks the endpoint.
        """
        return list((await self._ask_kubelet(node) or {}).get("items") or ())

    async def allocated_pod(self, pod: object) -> Json | None:
        """Like `allocated_pods` for one pod. None if its node holds nothing for it."""
        current = as_pod(pod)
        if not (node := current["spec"].get("nodeName")):
            return None
        identity = model.namespace(current), model.name(current), model.uid(current)
        return await self._ask_kubelet(node, *identity)

    async def _version(self) -> str:
        reply = await self._api.get("/version")
        with expected_shape():
            return str(reply["gitVersion"].strip())

    async def _ask_kubelet(self, node: str, *identity: str) -> Json | None:
        parts = ["proxy", "allocatedPods", *(quote(part, safe="") for part in identity)]
        try:
            return await self._api.get(url("nodes", None, node, "/".join(parts)))
        except ApiError as error:
            if error.status != 404 or error.body:  # A Status object is the API server's own.
                raise
            if error.message == "pod not found":
                return None
            raise KubeletKitError(
                f"node {node} does not serve /allocatedPods: that needs Kubernetes 1.37 and the "
                "kubelet's feature gate KubeletAllocatedPodsEndpoint"
            ) from error

    async def _pins_cpus(self, node: str) -> bool:
        """The Node object does not tell, and few callers may ask the kubelet."""
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(2):
                reply = await self._api.get(url("nodes", None, node, "proxy/configz"))
                with expected_shape():
                    return bool(reply["kubeletconfig"]["cpuManagerPolicy"] == "static")
        return False

    async def _read_cgroup(self, pod: Json, container: str) -> Reading | None:
        output = b""
        with contextlib.suppress(ApiError, TimeoutError):
            async with (
                asyncio.timeout(_EXEC_SECONDS),
                self._api.websocket(
                    self._path(pod, "exec"),
                    ["v4.channel.k8s.io"],
                    container=container,
                    command=READ_CGROUP,
                    stdout="true",
                ) as socket,
            ):
                async for frame in socket:
                    if isinstance(frame.data, bytes) and frame.data.startswith(_STDOUT):
                        output += frame.data[1:]
                    if len(output) > _MAX_EXEC_BYTES:
                        return None
        return parse_cgroup(output.decode(errors="replace"))

    def _path(self, pod: Json, subresource: str | None = None) -> str:
        metadata = pod.get("metadata") or {}
        namespace = metadata.get("namespace") or self._api.namespace
        return url("pods", namespace, metadata.get("name") or "", subresource)


class Client(Blocking[AsyncClient]):
    """`AsyncClient` with methods that block, as a context manager.

    The work runs on a thread of its own, so any thread may call it, even one with an event loop.
    """

    def __init__(
        self, api: object = None, *, kubeconfig: StrPath | None = None, context: str | None = None
    ) -> None:
        super().__init__(AsyncClient(api, kubeconfig=kubeconfig, context=context))

    get = blocking(AsyncClient.get)
    plan = blocking(AsyncClient.plan)
    apply = blocking(AsyncClient.apply)
    wait = blocking(AsyncClient.wait)
    views = blocking(AsyncClient.views)
    allocated_pods = blocking(AsyncClient.allocated_pods)
    allocated_pod = blocking(AsyncClient.allocated_pod)
