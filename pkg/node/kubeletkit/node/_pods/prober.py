"""One probe of one container: when it is tried, and what its results add up to."""

import asyncio
from collections.abc import AsyncGenerator
from datetime import UTC, datetime

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.model import Json
from kubeletkit.node._environment import expand
from kubeletkit.node._pods.containers import RunningContainer
from kubeletkit.node._pods.handlers import Failure

# A kubelet also tries an unready container whenever it syncs the pod, which it does about once a
# second just after a start. Without that, a server that needs a moment would lose a whole period.
_EAGER_TRIES = 3


def first_delay(probe: Json, age: float, *, eager: bool) -> float:
    """The seconds until the first try, for a container that has run for `age`.

    A container that has something to lose gets `failureThreshold` whole periods.
    """
    least = 0 if eager else probe.get("periodSeconds", 10)
    return float(max(probe.get("initialDelaySeconds", 0) - age, least))


async def verdicts(
    container: RunningContainer, kind: str, *, eager: bool = False
) -> AsyncGenerator[bool, None]:
    """Probe for ever, and yield each result that has come often enough in a row to count."""
    probe, loop = container.spec[f"{kind}Probe"], asyncio.get_running_loop()
    needed = {True: probe.get("successThreshold", 1), False: probe.get("failureThreshold", 3)}
    age = (datetime.now(UTC) - container.run.started_at).total_seconds()
    due = loop.time() + first_delay(probe, age, eager=eager)
    quick = _EAGER_TRIES if eager else 0
    last, streak = None, 0
    while True:
        await asyncio.sleep(due - loop.time())
        began = loop.time()
        if (result := await _try(container, kind, probe)) is not None:
            last, streak = result, streak + 1 if result == last else 1
            if streak >= needed[result]:
                quick = 0 if result else quick
                yield result
        quick -= 1
        period = probe.get("periodSeconds", 10)
        due = began + (min(period, 1) if quick > 0 else period)


async def _try(container: RunningContainer, kind: str, probe: Json) -> bool | None:
    """None if the probe could not be run, which counts neither way."""
    title = f"{kind.title()} probe"
    try:
        if warning := await _ask(container, probe):
            container.event("Warning", "ProbeWarning", f"{title} warning: {warning}")
    except Failure as failure:
        container.event("Warning", "Unhealthy", f"{title} failed: {failure}")
        return False
    except (KubeletKitError, OSError) as error:
        message = f"{title} errored and resulted in unknown state: {error}"
        container.event("Warning", "Unhealthy", message)
        return None
    return True


async def _ask(container: RunningContainer, probe: Json) -> str | None:
    """Raises `Failure`. A success may come with a warning."""
    handlers, timeout = container.handlers, probe.get("timeoutSeconds", 1)
    if "exec" in probe:
        env = {each["name"]: each.get("value", "") for each in container.spec.get("env") or ()}
        command = [expand(word, env) for word in probe["exec"]["command"]]
        code, output = await handlers.exec(command, timeout)
        if code:
            raise Failure(output)
    elif "httpGet" in probe:
        status, body = await handlers.http_get(probe["httpGet"], timeout, "probe")
        if not 200 <= status < 400:
            raise Failure(f"HTTP probe failed with statuscode: {status}")
        if status >= 300:
            return f"Probe terminated redirects, Response body: {body}"
    elif "tcpSocket" in probe:
        await handlers.tcp_socket(probe["tcpSocket"], timeout)
    else:
        await handlers.grpc(probe["grpc"], timeout)
    return None
