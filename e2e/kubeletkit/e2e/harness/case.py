"""One run of a scenario: its namespace, its pods under a watch, and what it must undo."""

import asyncio
import contextlib
import re
import secrets
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Literal, TypeVar

from kubeletkit.e2e.harness import cgroups, pods
from kubeletkit.e2e.harness.api import ExecResult, ignoring, url
from kubeletkit.e2e.harness.node import Node
from kubeletkit.e2e.harness.versions import KnownFault, KnownFaultSeen
from kubeletkit.e2e.harness.waiting import (
    PATIENCE,
    Hopeless,
    Objects,
    Watched,
    eventually,
    together,
)
from kubeletkit.internal.cgroups import Cgroup
from kubeletkit.internal.model import Json, name, uid
from kubeletkit.internal.tasks import Tasks

T = TypeVar("T")
Security = Literal["privileged", "baseline", "restricted"]
PodRef = Json | str
"""A pod of this case, or its name."""

OWNER_LABEL = {"app.kubernetes.io/managed-by": "kubeletkit-e2e"}
_CLUSTER_SCOPED = frozenset(
    {"ClusterRole", "ClusterRoleBinding", "DeviceClass", "PriorityClass", "ResourceSlice"}
)


class Case:
    """What a scenario receives.

    When it ends, however it ends: its pods are deleted, plugins last; then what it deferred is
    undone, latest first; then the node's configuration is restored.
    """

    def __init__(self, node: Node, id: str, security: Security = "privileged") -> None:
        self.node = node
        self.client = node.client
        stem = re.sub("[^a-z0-9]+", "-", id.lower())[:30].strip("-")
        self.namespace = f"e2e-{stem}-{secrets.token_hex(3)}"
        self.hold_seconds = node.hold_seconds
        self.pods = Watched(self.client, self.url("pods"))
        self.failed_step = ""
        self.notes: list[str] = []
        self.unchecked: dict[str, str] = {}
        self.log_offsets = {
            component: path.stat().st_size if path.exists() else 0
            for component, path in node.target.logs.items()
        }
        self._security = security
        self._tasks = Tasks()
        self._undo: list[Callable[[], Awaitable[object]]] = []
        self._opened = False

    # Steps and remarks

    @contextlib.contextmanager
    def step(self, what: str, *, known_fault: KnownFault | None = None) -> Iterator[None]:
        """Name a step for the report.

        On a kubelet that `known_fault` affects the step must fail, which ends the case as a known
        fault. If it passes there, the case fails, so the list of faults cannot go stale.
        """
        expected = known_fault if known_fault and known_fault.affects(self.node.version) else None
        version = self.node.version_text
        try:
            yield
            if expected:
                fault, expected = expected, None
                raise AssertionError(f"passed, but {version} is known to fail here: {fault.what}")
        except BaseException as error:
            if expected and isinstance(error, AssertionError) and expected.explains(error):
                fix = f" (fixed in {expected.fixed_in})" if expected.fixed_in else ""
                raise KnownFaultSeen(f'at "{what}": {version} {expected.what}{fix}') from error
            self.failed_step = self.failed_step or what
            raise

    def skip_check(self, what: str, why: str) -> None:
        """Record that part of the case could not be checked. It then does not count as passed."""
        self.unchecked[what] = why

    def note(self, text: str) -> None:
        """Add a remark, such as a measurement, to the case's line."""
        if text not in self.notes:
            self.notes.append(text)

    # Pods

    def placed(self, manifest: Json) -> Json:
        """The pod as `create` sends it: with the image, the node and this case's security level."""
        restricted = self._security == "restricted"
        return pods.placed(
            manifest, node=self.node.name, image=self.node.target.image, restricted=restricted
        )

    async def create(self, manifest: Json) -> Json:
        """Create a pod for the node under test, and do not wait for it."""
        created = await self.client.create(self.url("pods"), self.placed(manifest))
        await self.pods.until(
            lambda all: uid(all[name(created)]) == uid(created), f"pod {name(created)} to be listed"
        )
        return created

    async def start(self, manifest: Json) -> Json:
        """Create a pod, and return it once it is Ready."""
        return await self.ready(await self.create(manifest))

    async def ready(self, pod: PodRef) -> Json:
        def check(now: Json) -> bool:
            if pods.phase(now) in ("Failed", "Succeeded"):
                raise Hopeless(f"it is {pods.describe(now)}")
            return pods.phase(now) == "Running" and pods.is_ready(now)

        return await self.until(pod, check, "Ready")

    async def finished(self, pod: PodRef) -> Json:
        """The pod once it has Succeeded or Failed."""
        return await self.until(pod, lambda now: pods.phase(now) in ("Succeeded", "Failed"), "done")

    async def until(
        self, pod: PodRef, check: Callable[[Json], object], what: str, *, within: float = PATIENCE
    ) -> Json:
        """The pod as it is when `check(pod)` is first true. A failed `assert` means "not yet"."""
        return await self.pods.until(
            _about(pod, check), f"pod {_name(pod)} to be {what}", within=within
        )

    async def hold(
        self,
        pod: PodRef,
        check: Callable[[Json], object],
        what: str,
        *,
        seconds: float | None = None,
    ) -> None:
        """Fail if `check(pod)` is ever false, for `seconds` or else for `--hold`."""
        seconds = self.hold_seconds if seconds is None else seconds
        await self.pods.hold(_about(pod, check), f"pod {_name(pod)} is {what}", seconds=seconds)

    async def get(self, pod: PodRef) -> Json:
        """The pod, fresh from the API server."""
        return await self.client.get(self.url("pods", _name(pod)))

    async def delete(self, *doomed: PodRef, grace: int | None = None, wait: bool = True) -> None:
        """Delete pods, if they exist, and wait until they are gone."""
        names = [_name(pod) for pod in doomed]
        options = {} if grace is None else {"gracePeriodSeconds": grace}
        await together(*(self.client.delete(self.url("pods", each), options) for each in names))
        if wait:
            await self.gone(*names)

    async def gone(self, *doomed: PodRef) -> None:
        names = [_name(pod) for pod in doomed]
        await self.pods.until(
            lambda all: all.keys().isdisjoint(names), f"the removal of {', '.join(names)}"
        )

    async def run(self, pod: PodRef, *command: str, container: str | None = None) -> ExecResult:
        """Run a command in a container, the first by default."""
        container = container or self.pods.objects[_name(pod)]["spec"]["containers"][0]["name"]
        return await self.client.exec(self.url("pods", _name(pod), "exec"), container, command)

    async def exec(self, pod: PodRef, *command: str, container: str | None = None) -> str:
        """The output of a command that must succeed."""
        result = await self.run(pod, *command, container=container)
        assert result.code == 0, f"{command} in {_name(pod)} exited {result.code}: {result.stderr}"
        return result.stdout

    async def env(self, pod: PodRef, container: str | None = None) -> dict[str, str]:
        lines = (await self.exec(pod, "env", container=container)).splitlines()
        return {key: value for key, _, value in (line.partition("=") for line in lines)}

    async def logs(
        self, pod: PodRef, container: str | None = None, *, previous: bool = False
    ) -> str:
        path = self.url("pods", _name(pod), "log")
        return await self.client.text(path, container=container, previous=previous)

    async def logged(
        self, pod: PodRef, text: str, container: str | None = None, *, times: int = 1
    ) -> str:
        """The pod's log, once it contains `text` at least so many times."""

        async def look() -> str:
            log = await self.logs(pod, container)
            assert log.count(text) >= times, f"it ends with {log[-300:]!r}"
            return log

        return await eventually(look, f"{text!r} in the log of {_name(pod)}")

    async def events(self, pod: PodRef | None = None) -> Sequence[Json]:
        """The events so far, of one pod or of the whole case."""
        selector = None if pod is None else f"involvedObject.name={_name(pod)}"
        return await self.client.list(self.url("events"), fieldSelector=selector)

    async def event(self, pod: PodRef, reason: str, text: str = "") -> Json:
        """Wait for an event of the pod with this reason and with `text` in its message."""

        def matching(events: Objects) -> Json | None:
            wanted = (e for e in events.values() if e["reason"] == reason and text in e["message"])
            return next(wanted, None)

        events = await self.watch("events", fieldSelector=f"involvedObject.name={_name(pod)}")
        return await events.until(matching, f"a {reason} event of {_name(pod)} saying {text!r}")

    def cgroup(self, pod: Json, container: str | None = None) -> Cgroup | None:
        """The cgroup of a container that this object shows running, or of the pod itself.

        None where the node enforces no limits, which the report then says.
        """
        root = self.node.target.cgroup
        if root is None:
            self.skip_check("cgroups", self.node.target.lacks["cgroups"])
            return None
        id = pods.container_status(pod, container)["containerID"] if container else None
        found = cgroups.find(root, uid(pod), id and id.rpartition("/")[2])
        assert found, f"{name(pod)} has no cgroup for {container or 'the pod'}"
        return found

    # Other objects

    def url(
        self,
        resource: str,
        name: str | None = None,
        subresource: str | None = None,
        api: str = "v1",
    ) -> str:
        """The API path of something in this case's namespace."""
        return url(resource, self.namespace, name, subresource, api=api)

    async def apply(self, manifest: Json) -> Json:
        """Create an object in this case's namespace. One that has none is deleted afterwards."""
        kind = manifest["kind"]
        plural = kind.lower() + ("es" if kind.endswith("s") else "s")
        namespace = None if kind in _CLUSTER_SCOPED else self.namespace
        api = manifest["apiVersion"]
        metadata = manifest["metadata"]
        owned = metadata | {"labels": metadata.get("labels", {}) | OWNER_LABEL}
        request = self.client.create(
            url(plural, namespace, api=api), manifest | {"metadata": owned}
        )
        if namespace is not None:
            return await request
        # An interrupt must not come between the object's creation and our knowing of it.
        creating = asyncio.ensure_future(request)

        async def undo() -> None:
            await asyncio.wait([creating])
            if creating.exception() is None:
                await self.client.delete(url(plural, None, name(creating.result()), api=api))

        self.defer(undo)
        return await asyncio.shield(creating)

    async def watch(
        self, resource: str, api: str = "v1", *, namespaced: bool = True, **query: str
    ) -> Watched:
        """A collection under a watch until the case ends."""
        path = url(resource, self.namespace if namespaced else None, api=api)
        watched = Watched(self.client, path, **query)
        self._tasks.spawn(watched.run())
        await watched.synced.wait()
        return watched

    async def service_account(self, rules: Sequence[Json], account: str = "plugin") -> str:
        """The name of a new service account that has these RBAC rules in the whole cluster."""
        rbac = "rbac.authorization.k8s.io"
        role = f"{self.namespace}-{account}"
        head = {"apiVersion": f"{rbac}/v1", "metadata": {"name": role}}
        binding = {
            "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", "namespace": self.namespace, "name": account}],
        }
        await self.client.create(self.url("serviceaccounts"), {"metadata": {"name": account}})
        await self.apply(head | {"kind": "ClusterRole", "rules": list(rules)})
        await self.apply(head | {"kind": "ClusterRoleBinding"} | binding)
        return account

    # Beginning and end

    def defer(self, undo: Callable[[], Awaitable[object]]) -> None:
        """Await `undo()` when the case ends, after its pods are gone."""
        self._undo.append(undo)

    async def enter(self, context: AbstractAsyncContextManager[T]) -> T:
        """Stay inside `context` until the case ends, as `defer` does."""
        stack = contextlib.AsyncExitStack()
        self.defer(stack.aclose)
        return await stack.enter_async_context(context)

    async def open(self) -> None:
        labels = {**OWNER_LABEL, "pod-security.kubernetes.io/enforce": self._security}
        self._opened = True
        await self.client.create(
            url("namespaces"), {"metadata": {"name": self.namespace, "labels": labels}}
        )
        self._tasks.spawn(self.pods.run())
        with ignoring(409):
            # Pods are refused until it exists, and its controller may be slow or absent.
            await self.client.create(self.url("serviceaccounts"), {"metadata": {"name": "default"}})
        await self.pods.synced.wait()

    async def close(self, *, tidy: bool = True) -> list[str]:
        """Undo everything, past any failure, and return what could not be undone."""
        problems = []
        steps: list[Callable[[], Awaitable[object]]] = [
            lambda: self._delete_pods(f"!{pods.PLUGIN_LABEL}"),
            lambda: self._delete_pods(pods.PLUGIN_LABEL),
            *reversed(self._undo),
            self.node.restore,
            lambda: self.client.delete(url("namespaces", name=self.namespace)),
        ]
        async with self._tasks:
            for step in steps if self._opened and tidy else ():
                try:
                    await step()
                except Exception as error:
                    problems.append(f"while cleaning up: {error or type(error).__name__}")
        return problems

    async def _delete_pods(self, selector: str) -> None:
        doomed = await self.client.list(self.url("pods"), labelSelector=selector)
        try:
            await self.delete(*doomed)
        except AssertionError:
            await self.delete(*doomed, grace=0, wait=False)
            raise


def _name(pod: PodRef) -> str:
    return pod if isinstance(pod, str) else name(pod)


def _about(pod: PodRef, check: Callable[[Json], object]) -> Callable[[Objects], Json]:
    def look(all: Objects) -> Json:
        if _name(pod) not in all:
            raise Hopeless("it is gone")
        now = all[_name(pod)]
        assert check(now), f"it is {pods.describe(now)}"
        return now

    return look
