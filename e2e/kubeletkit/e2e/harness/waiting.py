"""Waits and holds. They see every change through a watch; only `eventually` polls."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import TypeVar

from kubeletkit.core import KubeletKitError
from kubeletkit.e2e.harness.api import ApiError, Client
from kubeletkit.internal.model import Json, name
from kubeletkit.internal.tasks import Backoff

log = logging.getLogger(__name__)

T = TypeVar("T")
Objects = Mapping[str, Json]

PATIENCE = 120.0
"""Seconds to wait for something that should happen."""

patience_factor = ContextVar("patience_factor", default=1.0)
"""Multiplies each `within`. Holds keep their length."""

# A check may assert, and may index into a status that is not there yet.
_NOT_SO = (AssertionError, LookupError)


class Hopeless(AssertionError):
    """A check raises it to end a wait at once, as what it waits for can no longer happen."""


class Watched:
    """The objects of one collection by name, kept current while `run` runs."""

    def __init__(self, client: Client, path: str, **query: str) -> None:
        self.objects: dict[str, Json] = {}
        self._observers: set[Callable[[], None]] = set()
        self.synced = asyncio.Event()
        self._client, self._path, self._query = client, path, query

    async def run(self) -> None:
        """List, then watch. A broken watch resumes where it was, so that a hold misses nothing."""
        version = None
        while True:
            try:
                version = version or await self._list()
                async with self._client.watch(
                    self._path, resourceVersion=version, allowWatchBookmarks=True, **self._query
                ) as changes:
                    async for kind, obj in changes:
                        version = obj["metadata"]["resourceVersion"]
                        if kind != "BOOKMARK":
                            self._changed(kind, obj)
            except ApiError as error:
                log.warning("watching %s: %s", self._path, error)
                if error.status in (410, 504):  # The version is too old for the server, or too new.
                    version = None
            await asyncio.sleep(0.2)

    async def _list(self) -> str:
        listing = await self._client.get(self._path, **self._query)
        self.objects.clear()
        self.objects.update((name(obj), obj) for obj in listing["items"] or ())
        self.synced.set()
        self._notify()
        return str(listing["metadata"]["resourceVersion"])

    async def until(
        self, check: Callable[[Objects], T | None], what: str, *, within: float = PATIENCE
    ) -> T:
        """The first true value of `check(objects)`. A failed `assert` in it means "not yet"."""
        found: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        within *= patience_factor.get()
        last = ""

        def look() -> None:
            nonlocal last
            try:
                if value := check(self.objects):
                    found.set_result(value)
            except Hopeless as error:
                raise AssertionError(f"expected {what}, but {error}") from None
            except _NOT_SO as error:
                last = _detail(error)

        with self._observing(look, found):
            await asyncio.wait([found], timeout=within)
        if not found.done():
            raise AssertionError(f"waited {within:g} s for {what}{last}")
        return found.result()

    async def hold(
        self,
        check: Callable[[Objects], object],
        what: str,
        *,
        seconds: float,
        through: Awaitable[object] | None = None,
    ) -> None:
        """Fail if `check(objects)` is ever false or fails an `assert`, for this long.

        With `through`, the hold begins before that is awaited, and the seconds count from its end.
        """
        broken: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def look() -> None:
            try:
                if check(self.objects):
                    return
                detail = ""
            except _NOT_SO as error:
                detail = _detail(error)
            raise AssertionError(f"did not hold: {what}{detail}")

        with self._observing(look, broken):
            if through:
                await through
            await asyncio.wait([broken], timeout=seconds)
        if broken.done():
            broken.result()

    @contextlib.contextmanager
    def _observing(self, look: Callable[[], None], verdict: asyncio.Future[T]) -> Iterator[None]:
        def observer() -> None:
            try:
                if not verdict.done():
                    look()
            except Exception as error:  # It belongs to the one who waits, not to the watch.
                verdict.set_exception(error)

        self._observers.add(observer)
        try:
            observer()
            yield
        finally:
            self._observers.discard(observer)

    def _changed(self, kind: str, obj: Json) -> None:
        if kind == "DELETED":
            self.objects.pop(name(obj), None)
        else:
            self.objects[name(obj)] = obj
        self._notify()

    def _notify(self) -> None:
        for observer in list(self._observers):
            observer()


def _detail(error: Exception) -> str:
    return f": {error}" if isinstance(error, AssertionError) else f": there is no {error}"


async def eventually(
    attempt: Callable[[], Awaitable[T]], what: str, *, within: float = PATIENCE
) -> T:
    """Call `attempt` until it stops failing, and return its value. For peers that offer no watch.

    Only a failed `assert`, a missing key or one of our own errors is tried again.
    """
    loop = asyncio.get_running_loop()
    within *= patience_factor.get()
    deadline = loop.time() + within
    backoff = Backoff(first=0.05, most=0.5)
    while True:
        try:
            return await attempt()
        except Hopeless as error:
            raise AssertionError(f"expected {what}, but {error}") from None
        except (*_NOT_SO, KubeletKitError) as error:
            if loop.time() > deadline:
                raise AssertionError(f"waited {within:g} s for {what}: {error}") from error
        await backoff.sleep()


async def together(*steps: Awaitable[T]) -> list[T]:
    """Await all at once. The first failure cancels the rest, and is raised as it is."""
    tasks = [asyncio.ensure_future(step) for step in steps]
    try:
        return list(await asyncio.gather(*tasks))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
