"""Closes what a program has left open when it exits, in bounded time."""

import atexit
import os
import sys
import threading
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

# In the first stage, RPC servers answer their last calls. Their handlers may still use the rest.
_SERVERS_STAGE = 1
_LAST_STAGE = 2

Closer = Callable[[Any], "_native.Future[Any]"]


class _Open:
    def __init__(self) -> None:
        self.servers: weakref.WeakKeyDictionary[Any, Closer] = weakref.WeakKeyDictionary()
        self.operations: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self.work: weakref.WeakKeyDictionary[Any, Closer] = weakref.WeakKeyDictionary()
        self.has_finalizer = False


_open = _Open()
os.register_at_fork(after_in_child=lambda: _Open.__init__(_open))


def note_server(server: _native.RpcServer) -> None:
    """Has the calls that are in flight at the exit answered."""
    _open.servers[server] = lambda server: server.close(None)


def spare_handler_thread() -> None:
    """Lets the calling thread go on while the servers answer their last calls."""
    _native.outlast_exit_stage(_SERVERS_STAGE)


def note_operation(operation: Any) -> None:
    """Has `operation` cancelled at the exit, if it is still alive."""
    _open.operations[operation] = None


def note_work(owner: object, close: Closer) -> None:
    """Has the future `close(owner)` run at the exit, if `owner` is still alive."""
    _open.work[owner] = close
    watch_for_exit()


def watch_for_exit() -> None:
    """A child that `multiprocessing` has forked runs its finalizers, and not those of `atexit`."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process() and not _open.has_finalizer:
        _open.has_finalizer = True
        multiprocessing.util.Finalize(None, _close_after_threads, exitpriority=-100)


def _close_after_threads() -> None:
    # Some versions of Python run the finalizers before they wait for the program's threads.
    def close() -> None:
        while others := [t for t in threading.enumerate() if _keeps_the_program_going(t)]:
            others[0].join()
        _close_all()

    if threading.main_thread().is_alive():
        threading.Thread(target=close, name="tensorduct-exit").start()
    else:
        _close_all()


def _keeps_the_program_going(thread: threading.Thread) -> bool:
    return not thread.daemon and thread.is_alive() and thread is not threading.current_thread()


@atexit.register
def _close_all() -> None:
    _native.outlast_exit_stage(_LAST_STAGE)
    try:
        deadline = time.monotonic() + _WORK_SECONDS
        _native.begin_exit_stage(_SERVERS_STAGE)
        _close(_open.servers, deadline)
        _native.begin_exit_stage(_LAST_STAGE)
        for operation, _ in _alive(_open.operations):
            operation.cancel()
        _close(_open.work, deadline)
        _wait_while(_native.is_closing_dropped, deadline)
        if _native.is_closing_dropped():
            logger.warning("a dropped group or KV client had not closed in time for the exit")
        _native.close_endpoints()
        _wait_while(_native.has_open_endpoints, time.monotonic() + _ENDPOINT_SECONDS)
    finally:
        _native.begin_exit_stage(_LAST_STAGE)
        _housekeeping.stop()
        _threads.join_all(_THREAD_SECONDS)


def _wait_while(condition: Callable[[], bool], deadline: float) -> None:
    while condition() and time.monotonic() < deadline:
        time.sleep(0.005)


def _alive(owners: "weakref.WeakKeyDictionary[Any, Any]") -> list[tuple[Any, Any]]:
    # Other threads may be adding to it, and `keyrefs` takes them all in one step.
    found = (reference() for reference in owners.keyrefs())
    return [(owner, owners.pop(owner, None)) for owner in found if owner is not None]


def _close(owners: "weakref.WeakKeyDictionary[Any, Closer]", deadline: float) -> None:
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
