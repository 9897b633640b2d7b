"""What a failed case leaves to go on: its pods, their events and logs, and the node's log."""

import asyncio
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from kubeletkit.core import KubeletKitError
from kubeletkit.e2e.harness import pods
from kubeletkit.e2e.harness.case import Case
from kubeletkit.internal.model import Json, name, uid

_LINES = 15
_LINE_LENGTH = 400
_LOG_BYTES = 4 << 20
_SECONDS = 20
_TROUBLE = re.compile(r"^[EWF][0-9]{4} |\b(WARNING|ERROR|CRITICAL|Traceback)\b")


async def collect(case: Case) -> str:
    """Never raises: the cluster may be as broken as the case."""
    present = list(case.pods.objects.values())
    sections = [_section("pods", (f"{name(pod)}: {pods.describe(pod)}" for pod in present))]
    try:
        async with asyncio.timeout(_SECONDS):
            events = sorted(await case.events(), key=lambda e: e["metadata"]["creationTimestamp"])
            sections.append(_section("events", map(_event, events[-2 * _LINES :])))
            for pod in present:
                sections += [await _log(case, pod, c["name"]) for c in pods.container_statuses(pod)]
    except (KubeletKitError, TimeoutError) as error:
        sections.append(f"no more could be read: {error or 'out of time'}")
    words = [case.namespace, *map(uid, present)]
    for component, path in case.node.target.logs.items():
        lines = _lines_since(path, case.log_offsets[component])
        sections.append(_section(f"{component} log", relevant(lines, words)))
    return "\n\n".join(filter(None, sections))


def relevant(lines: Iterable[str], words: Collection[str]) -> Sequence[str]:
    """The last lines that mention one of `words` or report trouble."""
    kept = [line for line in lines if _TROUBLE.search(line) or any(word in line for word in words)]
    return kept[-2 * _LINES :]


def _event(event: Json) -> str:
    about = event["involvedObject"].get("name")
    return f"{about}: {event.get('type')} {event.get('reason')}: {event.get('message')}"


async def _log(case: Case, pod: Json, container: str) -> str:
    path = case.url("pods", name(pod), "log")
    try:
        text = await case.client.text(path, container=container, tailLines=_LINES)
    except KubeletKitError:  # It never started, which its state already says.
        return ""
    return _section(f"log of {name(pod)}/{container}", text.splitlines())


def _lines_since(path: Path, offset: int) -> list[str]:
    try:
        with path.open("rb") as log:
            log.seek(max(offset, path.stat().st_size - _LOG_BYTES))
            return log.read().decode(errors="replace").splitlines()
    except OSError:
        return []


def _section(title: str, lines: Iterable[str]) -> str:
    body = "".join(f"\n  {line[:_LINE_LENGTH]}" for line in lines)
    return f"{title}:{body}" if body else ""
