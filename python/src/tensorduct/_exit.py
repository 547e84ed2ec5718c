"""Closes what a program has left open when it exits, in bounded time."""

import atexit
import os
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

from . import _housekeeping, _native, _threads
from ._errors import Error
from ._threads import logger

# How long groups have to leave, KV clients to flush and servers to answer, all together.
_WORK_SECONDS = 10.0
# How long endpoints then have for their last messages. It is a little over their default grace.
_ENDPOINT_SECONDS = 6.0
_THREAD_SECONDS = 2.0

Closer = Callable[[Any], "_native.Future[Any]"]


class _Open:
    def __init__(self, is_forked: bool = False) -> None:
        self.operations: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self.work: weakref.WeakKeyDictionary[Any, Closer] = weakref.WeakKeyDictionary()
        self.endpoints: weakref.WeakKeyDictionary[Any, Closer] = weakref.WeakKeyDictionary()
        self.needs_finalizer = is_forked


_open = _Open()
os.register_at_fork(after_in_child=lambda: _Open.__init__(_open, is_forked=True))


def note_operation(operation: Any) -> None:
    """Has `operation` cancelled at the exit, if it is still alive."""
    _open.operations[operation] = None


def note_work(owner: object, close: Closer) -> None:
    """Has the future `close(owner)` run at the exit, if `owner` is still alive."""
    _open.work[owner] = close
    _watch_for_exit()


def note_endpoint(owner: object, close: Closer) -> None:
    """As `note_work`, but after all work has ended."""
    _open.endpoints[owner] = close
    _watch_for_exit()


def _watch_for_exit() -> None:
    # A child that `multiprocessing` has forked runs its own finalizers, and not those of `atexit`.
    util = sys.modules.get("multiprocessing.util")
    if _open.needs_finalizer and util:
        _open.needs_finalizer = False
        util.Finalize(None, _close_all, exitpriority=-100)


@atexit.register
def _close_all() -> None:
    _native.begin_exit()
    try:
        for operation, _ in _alive(_open.operations):
            operation.cancel()
        _close(_open.work, _WORK_SECONDS)
        deadline = time.monotonic() + _ENDPOINT_SECONDS
        _close(_open.endpoints, _ENDPOINT_SECONDS)
        # Endpoints that were dropped just now are closing by themselves.
        while time.monotonic() < deadline:
            running, in_use = _native.running_networks()
            if running <= in_use:
                break
            time.sleep(0.005)
    finally:
        _housekeeping.stop()
        _threads.join_all(_THREAD_SECONDS)


def _alive(owners: "weakref.WeakKeyDictionary[Any, Any]") -> list[tuple[Any, Any]]:
    # Other threads may be adding to it, and `keyrefs` takes them all in one step.
    found = (reference() for reference in owners.keyrefs())
    return [(owner, owners.pop(owner, None)) for owner in found if owner is not None]


def _close(owners: "weakref.WeakKeyDictionary[Any, Closer]", seconds: float) -> None:
    deadline = time.monotonic() + seconds
    closing = [(type(owner).__name__, close(owner)) for owner, close in _alive(owners)]
    for _, future in closing:
        future.wait(0)
    for name, future in closing:
        try:
            future.run(max(deadline - time.monotonic(), 0))
        except Error as error:
            logger.warning(
                "a %s was still open at the exit, and closing it failed: %s", name, error
            )
