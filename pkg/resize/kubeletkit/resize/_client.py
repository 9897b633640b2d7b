"""Resizing over the Kubernetes API."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Literal, Self
from urllib.parse import quote

from kubeletkit.core import KubeletKitError, StrPath, UsageError
from kubeletkit.internal import kube, model
from kubeletkit.internal.blocking import Blocking, blocking
from kubeletkit.internal.cgroups import Reading
from kubeletkit.internal.kube import ApiError, expected_shape, url
from kubeletkit.internal.model import Json
from kubeletkit.resize import refusals
from kubeletkit.resize._batch import Batch, Result
from kubeletkit.resize._plan import Plan
from kubeletkit.resize._replies import checked_pod
from kubeletkit.resize._rules import Rules
from kubeletkit.resize._sizes import as_pod, is_running, statuses
from kubeletkit.resize._verdict import Outcome, Verdict
from kubeletkit.resize._views import READ_CGROUP, Views, parse_cgroup, views
from kubeletkit.resize._waiting import Wait
from kubeletkit.resize._watch import PodWatch
from kubeletkit.resize.changes import strategic_patch
from kubeletkit.resize.dry_run import Planner
from kubeletkit.resize.workloads import PODS, owned_pods, parse_target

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
        self._batches: set[asyncio.Task[list[Result]]] = set()

    async def __aenter__(self) -> Self:
        api, kubeconfig, context = self._source
        self._connection = await self._stack.enter_async_context(
            kube.connect(kubeconfig, context) if api is None else kube.Client.like(api)
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            # Ctrl-C ends a blocking call at once, while its reverts still need the connection.
            for batch in self._batches:
                if not batch.cancelling():
                    batch.cancel()
            await asyncio.gather(*self._batches, return_exceptions=True)
        finally:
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

    async def pods(
        self,
        target: str | None = None,
        namespace: str | None = None,
        *,
        selector: str | None = None,
    ) -> list[Json]:
        """Lists the pods of `target`, such as "deploy/web", or those that match a label `selector`.

        A target is a pod, Deployment, StatefulSet, DaemonSet, ReplicaSet or Job, named as in
        kubectl. A workload's pods are those that it owns, finished and terminating ones too.
        """
        where = self._api.namespace if namespace is None else namespace
        if target is not None and selector is None:
            kind, name = parse_target(target)
            if kind is PODS:
                return [await self.get(name, where)]
            found: Sequence[Json] = await owned_pods(self._api, kind, where, name)
        elif target is None and selector and selector.strip():  # An empty one would match all.
            found = await self._api.list(url("pods", where), labelSelector=selector)
        else:
            raise UsageError("give either a pod, a KIND/NAME or a label selector that is not empty")
        return [checked_pod(pod) for pod in found]

    async def plan(self, pod: object, desired: object) -> Plan:
        """Like the function `plan`, with the server's version and the pod's node filled in.

        `fit` is None for a pod on no node, or a caller who may not read the node and its pods.
        """
        current, wanted = as_pod(pod), as_pod(desired)
        return await Planner(self._api, await self._version()).plan(current, wanted)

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
        return await Wait(PodWatch(self._api, [pod]), pod, through, on_change).run(timeout)

    async def resize_all(
        self,
        pods: Iterable[object],
        change: Callable[[Json], object],
        *,
        parallel: int = 10,
        timeout: float | None = 300,
        through: Collection[Outcome] = (),
        revert_on_failure: bool = False,
        dry_run: bool = False,
        on_result: Callable[[Result], object] | None = None,
    ) -> list[Result]:
        """Resizes pods over one watch, and returns a result for each, in their order.

        `change(pod)` returns the desired pod, as `resized` does. It gets the newest copy when that
        pod's turn comes, again after a conflict, and must leave that copy as it is. At most
        `parallel` pods are under way at a time. `timeout` and `through` are those of `wait`, for
        each pod. A pod's failure does not stop the others. No workload's template is changed.

        `revert_on_failure` gives a pod that did not complete its old amounts back, unless someone
        else has resized it since. A `dry_run` counts the pods that share a node together.

        `on_result` gets each result as it comes. Neither function may block. After a cancellation
        or Ctrl-C, no more pods are begun, and those under way are reverted if that was asked for,
        and given to `on_result`. Closing the client waits for that.
        """
        if parallel < 1:
            raise UsageError(f"parallel must be at least 1, not {parallel}")
        given = [as_pod(pod) for pod in pods]
        uids = {(pod.get("metadata") or {}).get("uid") for pod in given}
        if not all(uids) or len(uids) < len(given):
            raise UsageError("resize_all needs pods that were read from the cluster, each once")
        if not given:
            return []
        watch, reverts = PodWatch(self._api, given), revert_on_failure and not dry_run
        planner = Planner(self._api, await self._version()) if dry_run else None
        batch = Batch(self, watch, change, timeout, through, reverts, planner, on_result)
        running = asyncio.create_task(batch.run(given, parallel))
        self._batches.add(running)
        running.add_done_callback(self._batches.discard)
        return await running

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
    pods = blocking(AsyncClient.pods)
    plan = blocking(AsyncClient.plan)
    apply = blocking(AsyncClient.apply)
    wait = blocking(AsyncClient.wait)
    resize_all = blocking(AsyncClient.resize_all)
    views = blocking(AsyncClient.views)
    allocated_pods = blocking(AsyncClient.allocated_pods)
    allocated_pod = blocking(AsyncClient.allocated_pod)
