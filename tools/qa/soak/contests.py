"""Faults that strike while one pod holds a device and another waits for it, or inside a hook.

Each brings pods of its own, and removes them. They only set the scene and see that the waiting pod
gets its turn: whether it got it too soon is for `owners` to say.
"""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Sequence

from kubeletkit.e2e.harness import (
    condition,
    container,
    container_status,
    eventually,
    is_ready,
    phase,
    together,
)
from kubeletkit.e2e.harness.pods import describe
from kubeletkit.e2e.harness.waiting import Hopeless, Objects
from kubeletkit.internal.kube import url
from tools.qa.soak.driver import SPARE_CARDS
from tools.qa.soak.plugin import GADGET, GADGETS
from tools.qa.soak.world import DRA_API, PLUGINS, World

# Time for a wrong thing to happen. A machine too slow for that misses a fault, but invents none.
_LINGER = 0.7

_numbers = itertools.count()


async def force_delete(world: World, *, kill: bool = False) -> None:
    """The holder's container outlives its API object. With `kill`, the node is down meanwhile."""
    card = SPARE_CARDS[0]
    async with _pod(world, card, GADGETS, stubborn=True) as holder:
        await _runs(world, holder)
        # After a restart the node rejects a pod whose plugin is not back yet.
        async with _pod(world, f"{card}-0", 0 if kill else GADGETS) as waiter:
            await _are_considered(world, waiter)
            delete = functools.partial(world.delete_pod, holder, force=True)
            await (
                world.cluster.restart_node(kill=True, while_stopped=delete) if kill else delete()
            )
            await _runs(world, waiter)


async def fail_partitions(world: World, *, kill: bool = False) -> None:
    """A held half or whole card fails, and pods ask for the other. `kill` is for the driver."""
    w, x, y, z = SPARE_CARDS
    cases = [  # what is held, how it fails, and what is then asked for
        (f"{w}-0", "unhealthy", w),
        (f"{x}-0", "missing", x),
        (y, "unhealthy", f"{y}-1"),
        (z, "missing", f"{z}-1"),
    ]
    async with contextlib.AsyncExitStack() as pods:
        holders = [await pods.enter_async_context(_pod(world, held)) for held, _, _ in cases]
        await _runs(world, *holders)
        with contextlib.ExitStack() as failures:
            for held, how, _ in cases:
                failures.enter_context(world.controls("driver").raised(f"{how}.{held}"))
            await _are_withdrawn(world, *(held for held, _, _ in cases))
            if kill:
                await world.restart("driver")
            waiters = [await pods.enter_async_context(_pod(world, asked)) for _, _, asked in cases]
            await _are_considered(world, *waiters)
            if kill:  # It has published again by the time that it serves a pod.
                async with _pod(world, "plain") as probe:
                    await _runs(world, probe)
            await asyncio.sleep(_LINGER)
            for holder in holders:
                await world.delete_pod(holder)
            await _runs(world, *waiters)


async def fail_in_handover(world: World) -> None:
    """A half fails between two owners: the old claim is still prepared, the new one not yet."""
    w, x, *_ = SPARE_CARDS
    cases = [(w, f"{w}-0", w), (f"{x}-0", f"{x}-0", x)]  # of the holder, its heir and a rival
    async with contextlib.AsyncExitStack() as pods:
        holders = [await pods.enter_async_context(_pod(world, held)) for held, _, _ in cases]
        await _runs(world, *holders)
        with contextlib.ExitStack() as failures:
            async with _hanging(world, ["driver"], "unprepare", kill=False):
                for holder in holders:
                    await world.delete_pod(holder, force=True)
                heirs = [await pods.enter_async_context(_pod(world, half)) for _, half, _ in cases]
                await _are_scheduled(world, *heirs)
                for _, half, _ in cases:
                    failures.enter_context(world.controls("driver").raised(f"missing.{half}"))
                await _are_withdrawn(world, *(half for _, half, _ in cases))
            await asyncio.sleep(_LINGER * 4)  # for slices that give the counters back
            rivals = [await pods.enter_async_context(_pod(world, card)) for _, _, card in cases]
            await _are_considered(world, *rivals)
        await _runs(world, *heirs)


async def hang_driver(world: World, *, kill: bool = False) -> None:
    """`devices` and `prepare` hang. Then `unprepare` does, with the next owner on the node."""
    card = SPARE_CARDS[0]
    async with contextlib.AsyncExitStack() as pods:
        async with _hanging(world, ["driver"], "devices", "prepare", kill=kill):
            holder = await pods.enter_async_context(_pod(world, f"{card}-0"))
        await _runs(world, holder)
        async with _hanging(world, ["driver"], "unprepare", kill=kill):
            await world.delete_pod(holder, force=True)
            waiter = await pods.enter_async_context(_pod(world, card))
            await _are_scheduled(world, waiter)
        await _runs(world, waiter)


async def hang_plugins(world: World, *, kill: bool = False) -> None:
    """`devices` and `pre_start` hang, and then `allocate` too, which holds up every admission."""
    async with contextlib.AsyncExitStack() as pods:
        async with _hanging(world, PLUGINS, "devices", "pre_start", kill=False):
            first = await pods.enter_async_context(_pod(world, None, gadgets=1))
            await world.pods.until(lambda pods: container_status(pods[first]), "its admission")
            async with _hanging(world, PLUGINS, "allocate", kill=kill):
                await pods.enter_async_context(_pod(world, None, gadgets=1))
        await _runs(world, first)


async def hang_all(world: World) -> None:
    await together(hang_driver(world), hang_plugins(world))


@contextlib.asynccontextmanager
async def _hanging(
    world: World, programs: Sequence[str], *hooks: str, kill: bool
) -> AsyncIterator[None]:
    """The block must cause a call of each hook. Soon after, they return or the programs die."""
    with contextlib.ExitStack() as flags:
        for program, hook in itertools.product(programs, hooks):
            flags.enter_context(world.controls(program).raised(f"hang.{hook}"))
        yield
        for hook in hooks:
            await _hangs(world, programs, hook)
        await asyncio.sleep(_LINGER)
        if kill:
            await world.restart(*programs)


async def _hangs(world: World, programs: Sequence[str], hook: str) -> None:
    async def attempt() -> None:
        assert any(world.controls(name).is_hanging(hook) for name in programs), "it is not called"

    await eventually(attempt, f"{hook} to hang")


@contextlib.asynccontextmanager
async def _pod(
    world: World, role: str | None, gadgets: int = 0, *, stubborn: bool = False
) -> AsyncIterator[str]:
    """A pod that claims a device of `role`, and asks the plugins for `gadgets`."""
    name = f"contestant-{next(_numbers)}"
    main = container(resources={GADGET: gadgets} if gadgets else {})
    if stubborn:  # A process 1 with no handler ignores SIGTERM, and runs until it is killed.
        main["command"] = ["sleep", "86400"]
    await world.create_pod(name, main, role=role)
    yield name
    await world.delete_pod(name)


async def _runs(world: World, *names: str) -> None:
    def all_run(pods: Objects) -> bool:
        for name in names:
            if phase(pods[name]) == "Failed":
                raise Hopeless(f"{name} is {describe(pods[name])}")
            assert is_ready(pods[name]), f"{name} is {describe(pods[name])}"
        return True

    await world.pods.until(all_run, f"{', '.join(names)} to run")


async def _are_scheduled(world: World, *names: str) -> None:
    await world.pods.until(
        lambda pods: all(pods[name]["spec"]["nodeName"] for name in names),
        f"{', '.join(names)} to be scheduled",
    )


async def _are_withdrawn(world: World, *devices: str) -> None:
    async def attempt() -> None:
        slices = await world.client.list(url("resourceslices", api=DRA_API))
        offered = {device["name"] for s in slices for device in s["spec"].get("devices", ())}
        assert offered.isdisjoint(devices), f"{offered.intersection(devices)} are on offer"

    await eventually(attempt, "failed devices to be withdrawn")


async def _are_considered(world: World, *names: str) -> None:
    await world.pods.until(
        lambda pods: all(condition(pods[name], "PodScheduled") for name in names),
        f"the scheduler's verdict on {', '.join(names)}",
    )
