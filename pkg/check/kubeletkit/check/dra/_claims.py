"""How the driver prepares and unprepares claims."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from pathlib import Path
from typing import TypeVar

from kubeletkit.check._common import check_path, quote_some, resolve_cdi
from kubeletkit.check.dra._api import Claim
from kubeletkit.check.dra._fixture import Fixture, unknown_claim
from kubeletkit.check.dra._kubelet import Answer
from kubeletkit.check.runner import CallFailure, Failure, Skip, advice, requirement
from kubeletkit.internal.cdi import ContainerEdits

T = TypeVar("T")

_AT_ONCE = 4


@requirement(
    "prepare",
    "prepares an allocated claim",
    then="keeps the pod in ContainerCreating, and tries again every minute or so",
    fix="answer with an entry under the claim's UID; if it needs configuration, pass --claim FILE",
)
async def prepare(fixture: Fixture) -> None:
    async for _ in _each_kind_of_claim(fixture):
        pass


@requirement(
    "devices",
    "answers with the devices and requests of the allocation",
    then="gives a container that names a request no device, and reports the wrong ones",
    fix="copy pool and device from the allocation, and its request up to any '/'",
)
async def devices(fixture: Fixture) -> None:
    answered = False
    async for claim, answer in _each_kind_of_claim(fixture):
        answered |= bool(answer)
        allocated: dict[str, set[str]] = {}
        results = claim.allocation["devices"].get("results", ())
        for result in (each for each in results if each["driver"] == fixture.driver):
            requests = allocated.setdefault(f"{result['pool']}/{result['device']}", set())
            requests.add(result["request"].partition("/")[0])
        for device in answer:
            key = f"{device.pool_name}/{device.device_name}"
            if key not in allocated:
                raise Failure(
                    f"it answered with {key!r}, but the claim has {quote_some(allocated)}"
                )
            if device.request_names and allocated[key].isdisjoint(device.request_names):
                raise Failure(
                    f"it gave {key} the request {quote_some(device.request_names)}, "
                    f"not {quote_some(allocated[key])}"
                )
    if not answered:
        raise Skip("it answers with no devices, so containers get nothing from it")


@requirement(
    "cdi-names",
    "returns CDI names that resolve",
    then='passes them on, and the runtime refuses the container: "unresolvable CDI devices"',
    fix="write a valid CDI file below CDI_ROOT before you answer, and return vendor/class=name",
)
async def cdi_names(fixture: Fixture) -> None:
    if not any([edits(fixture, answer) async for _, answer in _each_kind_of_claim(fixture)]):
        raise Skip("it returns no CDI names")


@requirement(
    "paths",
    "names host paths that exist",
    then="passes them on, and the runtime fails to create the container",
    fix="give each device file and mount its path on the host, and create it before you answer",
)
async def paths(fixture: Fixture) -> None:
    named = False
    async for _, answer in _each_kind_of_claim(fixture):
        found = edits(fixture, answer)
        named |= bool(found.device_nodes or found.mounts)
        for node in found.device_nodes:
            # With a type and a number, the runtime makes the file without looking at the host.
            if not (node.type == "p" or (node.type and node.major)):
                await check_path(fixture.host, node.host_path or node.path, device=True)
        for mount in found.mounts:
            if mount.type in (None, "bind"):
                await check_path(fixture.host, mount.host_path)
    if not named:
        raise Skip("it returns no mounts or device files")


@requirement(
    "prepare-again",
    "gives the same answer when a claim is prepared again",
    then="asks again after a restart or another claim's failure, and the pod would never start",
    fix="remember prepared claims by UID, and repeat the first answer",
)
async def prepare_again(fixture: Fixture) -> None:
    plugin, claim = await fixture.working(), await fixture.claim()
    first = await plugin.prepare(claim)
    second = await plugin.prepare(claim, when="the second time")
    check_same(fixture, first, second, "the second time")


@requirement(
    "one-answer",
    "answers once for each claim of a call",
    then='fails the whole pod, with "skipped N ResourceClaims" or "unknown claim UID"',
    fix="put an entry for every claim of the request into the reply, keyed by UID",
)
async def one_answer(fixture: Fixture) -> str | None:
    plugin, claims = await fixture.working(), await fixture.claims(2)
    await plugin.prepare_all(claims)
    await plugin.unprepare(*claims)
    return None if len(claims) > 1 else "its devices suffice for only one claim"


@advice(
    "failure-apart",
    "keeps one claim's failure from the others",
    then="cannot tell which claim was at fault, and the pod's event names none",
    fix="report a claim's failure in its own entry, and go on with the next",
)
async def failure_apart(fixture: Fixture) -> None:
    plugin, claim = await fixture.working(), await fixture.claim()
    results = (await plugin.call("NodePrepareResources", [unknown_claim(claim), claim])).claims
    if claim.uid not in results or results[claim.uid].error:
        raise Failure("a good claim was not prepared beside one that does not exist")


@requirement(
    "stale-uid",
    "tells a claim from an earlier one of the same name",
    then="sends only namespace, name and UID; a pod would get, or lose, another pod's devices",
    fix="compare the UID of the claim that you read with the request's, and keep state by UID",
)
async def stale_uid(fixture: Fixture) -> None:
    plugin, claim = await fixture.working(), await fixture.claim()
    earlier = unknown_claim(claim, same_name=True)
    try:
        await plugin.prepare(earlier)
    except CallFailure:
        pass
    else:
        raise Failure("it prepared a claim whose UID differs from the one in the API server")
    answer = await plugin.prepare(claim)
    edits(fixture, answer)
    await plugin.call("NodeUnprepareResources", [earlier])
    edits(fixture, answer, "after an earlier claim of the same name was unprepared")


@requirement(
    "unprepare",
    "unprepares a claim that is gone from the API server",
    then="cannot finish deleting the pod; after a forced deletion, the claim is already gone",
    fix="save what you need to undo a claim when you prepare it, and do not read it again",
)
async def unprepare(fixture: Fixture) -> None:
    plugin, claim = await fixture.working(), await fixture.claim()
    await plugin.prepare(claim)
    await fixture.api.release([claim.name])
    await plugin.unprepare(claim)


@requirement(
    "unprepare-again",
    "succeeds when a claim is unprepared again",
    then="repeats the call after another claim's failure, and the pod stays Terminating",
    fix="treat what is already gone as done",
)
async def unprepare_again(fixture: Fixture) -> None:
    plugin, claim = await fixture.working(), await fixture.claim()
    await plugin.prepare(claim)
    await plugin.unprepare(claim)
    await plugin.unprepare(claim, when="the second time")


@requirement(
    "unprepare-unknown",
    "succeeds in unpreparing a claim that it never prepared",
    then="unprepares even if prepare never succeeded, and the pod stays Terminating",
    fix="answer with an empty entry for a claim that you do not know",
)
async def unprepare_unknown(fixture: Fixture) -> None:
    plugin = await fixture.working()
    await plugin.unprepare(await fixture.claim())


@requirement(
    "prepare-anew",
    "prepares a claim again after unpreparing it",
    then="does so for each pod that uses a claim in turn, and the second would not start",
    fix="forget the claim's answer when you unprepare it",
)
async def prepare_anew(fixture: Fixture) -> None:
    plugin, claim = await fixture.working(), await fixture.claim()
    had_edits = bool(edits(fixture, await plugin.prepare(claim)))
    await plugin.unprepare(claim)
    answer = await plugin.prepare(claim, when="after unpreparing")
    if not edits(fixture, answer, "after unpreparing and preparing") and had_edits:
        raise Failure("after unpreparing, it reported success with no CDI names")


@advice(
    "removes-cdi-files",
    "removes a claim's CDI files when it unprepares it",
    then="leaves them, and the runtime reads every one at each container start",
    fix="delete the claim's file in NodeUnprepareResources",
)
async def removes_cdi_files(fixture: Fixture) -> None:
    plugin, claim = await fixture.working(), await fixture.claim()
    before = cdi_files(fixture)
    await plugin.prepare(claim)
    if not (made := cdi_files(fixture) - before):
        raise Skip("it writes no CDI file for a claim")
    await plugin.unprepare(claim)
    if left := made & cdi_files(fixture):
        raise Failure(f"it left {quote_some(path.name for path in left)}")


@requirement(
    "concurrent",
    "copes with calls that overlap",
    then="starts pods in parallel, and repeats a call that has timed out while it still runs",
    fix="hold a lock while you prepare or unprepare, for each claim or for all",
)
async def concurrent(fixture: Fixture) -> None:
    plugin, claims = await fixture.working(), await fixture.claims(2)
    when = f"in one of {_AT_ONCE * len(claims)} calls at once"
    answers = await _all(*(plugin.prepare(claim, when=when) for claim in claims * _AT_ONCE))
    for position, answer in enumerate(answers):
        check_same(fixture, answers[position % len(claims)], answer, when)
    await _all(*(plugin.unprepare(claim, when=when) for claim in claims * _AT_ONCE))


def edits(fixture: Fixture, answer: Answer, when: str = "") -> ContainerEdits:
    """What a container with all the devices of `answer` would get. Raises Failure."""
    return resolve_cdi(fixture.host, _names(answer), when)


def check_same(fixture: Fixture, first: Answer, later: Answer, when: str) -> None:
    if first != later:
        raise Failure(f"{when}, it answered {_brief(later)}, and not {_brief(first)} again")
    edits(fixture, later, when)


def cdi_files(fixture: Fixture) -> set[Path]:
    return {path for folder in fixture.host.cdi_directories for path in folder.glob("*")}


def _names(answer: Answer) -> list[str]:
    return [name for device in answer for name in device.cdi_device_ids]


def _brief(answer: Answer) -> str:
    return quote_some(_names(answer) or [device.device_name for device in answer]) or "no devices"


async def _each_kind_of_claim(fixture: Fixture) -> AsyncIterator[tuple[Claim, Answer]]:
    await fixture.registration()
    for position, spec in enumerate(fixture.specs()):
        plugin, claim = await fixture.working(), await fixture.claim(position)
        answer = await plugin.prepare(claim, when=f"for {spec.source}")
        yield claim, answer


async def _all(*calls: Awaitable[T]) -> list[T]:
    """Unlike a plain `gather`, it leaves no call running when one fails."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]
