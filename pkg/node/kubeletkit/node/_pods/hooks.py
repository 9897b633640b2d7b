"""The lifecycle hooks, and the stopping of a container, of which `preStop` is the first step."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import suppress

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.model import Json, name, namespace, uid
from kubeletkit.internal.tasks import Tasks
from kubeletkit.node._pods.containers import RunningContainer
from kubeletkit.node._pods.handlers import Failure, NotTls
from kubeletkit.runtime import Container

log = logging.getLogger(__name__)

# As on a kubelet, even a grace period of 0 leaves a container this long after SIGTERM.
_LEAST_GRACE = 2.0


async def run_hook(container: RunningContainer, which: str) -> str | None:
    """Returns what went wrong. A hook has no time-out of its own."""
    hook = container.spec["lifecycle"][which]
    try:
        if "exec" in hook:
            command = hook["exec"]["command"]
            what = f"Exec lifecycle hook ([{' '.join(command)}])"
            code, output = await container.handlers.exec(command, None)
            if code:
                raise Failure(f"command '{' '.join(command)}' exited with {code}: {output}")
        elif "httpGet" in hook:
            what = f"HTTP lifecycle hook ({hook['httpGet'].get('path', '')})"
            await _http_get(container, hook["httpGet"])
        elif "sleep" in hook:
            await asyncio.sleep(hook["sleep"]["seconds"])
        else:
            return f"Cannot run handler: invalid handler: {', '.join(hook)}"
    except (Failure, KubeletKitError, OSError) as error:
        pod = f"{name(container.pod)}_{namespace(container.pod)}({uid(container.pod)})"
        said = f'{what} for Container "{container.run.name}" in Pod "{pod}" failed - error: {error}'
        log.warning("%s", said)  # The events leave out the cause, which may hold a secret.
        return said
    return None


async def _http_get(container: RunningContainer, action: Json) -> None:
    """Any answer will do, whatever its status."""
    try:
        await container.handlers.http_get(action, None, "lifecycle")
    except NotTls:
        given = action.get("httpHeaders") or ()
        headers = [each for each in given if each["name"].lower() != "authorization"]
        plain = action | {"scheme": "HTTP", "httpHeaders": headers}
        await container.handlers.http_get(plain, None, "lifecycle")
        message = "request to HTTPS lifecycle hook got HTTP response, retry with HTTP succeeded"
        container.deps.events.emit(container.pod, "Warning", "LifecycleHTTPFallback", message)


class Stopper:
    """Stops the containers of one pod.

    A stop may be cancelled and begun again with an earlier deadline, as when the pod is deleted a
    second time. The hook runs on meanwhile, so that it runs only once.
    """

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._hooks: dict[str, tuple[str, asyncio.Task[None]]] = {}
        """By container name, the ID of the run that was last stopped, and its hook."""

    async def stop(
        self,
        container: RunningContainer,
        message: str,
        deadline: float,
        after: Collection[Container] = (),
    ) -> None:
        """Run `preStop`, wait for those that go first, and signal. `deadline` is the loop's."""
        runtime, run = container.deps.runtime, container.run
        container.event("Normal", "Killing", message)
        hook = self._hook(container) if "preStop" in container.spec.get("lifecycle", ()) else None
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                if hook:
                    await asyncio.wait([hook])
                for other in after:
                    await runtime.wait_container(other)
        if hook:
            hook.cancel()
        await runtime.stop_container(run, max(deadline - _now(), _LEAST_GRACE))

    def _hook(self, container: RunningContainer) -> asyncio.Task[None]:
        async def pre_stop() -> None:
            if await run_hook(container, "preStop"):
                container.event("Warning", "FailedPreStopHook", "PreStopHook failed")

        run = container.run
        if run.name not in self._hooks or self._hooks[run.name][0] != run.id:
            self._hooks[run.name] = run.id, self._tasks.spawn(container.while_running(pre_stop))
        return self._hooks[run.name][1]


def _now() -> float:
    return asyncio.get_running_loop().time()
