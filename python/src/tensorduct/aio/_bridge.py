"""Awaits the native module's futures."""

import asyncio
import weakref
from typing import TypeVar

from .. import _native

T = TypeVar("T")


class _Alarms:
    """One event loop's bell, and what each of its tasks waits on until the bell rings for it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.bell = _native.Bell()
        self.waiters: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.bell.fileno(), self._wake)

    def _wake(self) -> None:
        for key in self.bell.take():
            waiter = self.waiters.get(key)
            if waiter is not None and not waiter.done():
                waiter.set_result(None)


_alarms: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Alarms]"
_alarms = weakref.WeakKeyDictionary()


async def run(future: "_native.Future[T]") -> T:
    """The result of `future`, which ends if the task is cancelled."""
    try:
        # A result that is ready is taken with no `await` after it, so a cancel cannot lose it.
        if not future.wait(0):
            await _until_done(future)
        return future.result(0)
    except BaseException:
        future.cancel()
        raise


async def _until_done(future: "_native.Future[T]") -> None:
    loop = asyncio.get_running_loop()
    alarms = _alarms.get(loop)
    if alarms is None:
        alarms = _alarms[loop] = _Alarms(loop)
    key = id(future)
    future.notify(alarms.bell, key)
    try:
        while not future.wait(0):
            waiter = alarms.waiters[key] = loop.create_future()
            await waiter
    finally:
        alarms.waiters.pop(key, None)
