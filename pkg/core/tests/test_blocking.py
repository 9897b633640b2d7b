import asyncio
import gc
import inspect
import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from unittest import mock

import pytest

from kubeletkit.core import UsageError
from kubeletkit.internal.blocking import Blocking, blocking


class AsyncDoor:
    def __init__(self, fault=None):
        self.fault, self.log = fault, []
        self.waiting, self.cancelled = threading.Event(), threading.Event()

    async def __aenter__(self):
        self.log.append(threading.current_thread())
        if self.fault:
            raise self.fault

    async def __aexit__(self, *_):
        self.log.append("closed")

    async def thread(self, *, unused: int = 1) -> threading.Thread:
        """Where calls run."""
        return threading.current_thread()

    async def hang(self):
        try:
            self.waiting.set()
            await asyncio.Event().wait()
        finally:
            self.cancelled.set()


class Door(Blocking[AsyncDoor]):
    thread = blocking(AsyncDoor.thread)
    hang = blocking(AsyncDoor.hang)


def test_a_method_keeps_its_signature_and_docstring():
    assert inspect.signature(Door.thread) == inspect.signature(AsyncDoor.thread)
    assert Door.thread.__doc__ == "Where calls run."


def test_calls_share_one_thread_that_ends_with_the_block():
    inner = AsyncDoor()
    with Door(inner) as door:
        thread = door.thread()
    assert inner.log == [thread, "closed"]
    assert not thread.is_alive()
    with pytest.raises(UsageError, match="the door is not open"):
        door.thread()


def test_a_failure_to_enter_leaves_no_thread():
    inner = AsyncDoor(OSError("stuck"))
    with pytest.raises(OSError, match="stuck"), Door(inner):
        pass
    [thread] = inner.log
    assert not thread.is_alive()


def test_the_thread_ends_when_an_unclosed_object_is_dropped():
    thread = Door(AsyncDoor(), needs_with=False).thread()
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()


def test_closing_ends_the_call_of_another_thread():
    inner = AsyncDoor()
    with ThreadPoolExecutor() as pool:
        with Door(inner) as door:
            call = pool.submit(door.hang)
            assert inner.waiting.wait(60)
        assert isinstance(call.exception(60), CancelledError)


def test_ctrl_c_cancels_the_work():
    inner = AsyncDoor()

    def interrupted(_):
        inner.waiting.wait()
        raise KeyboardInterrupt

    with Door(inner) as door:
        with mock.patch.object(Future, "result", interrupted), pytest.raises(KeyboardInterrupt):
            door.hang()
        assert inner.cancelled.wait(60)
