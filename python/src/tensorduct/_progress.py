"""One thread that finishes the operations for which no other thread is waiting."""

import itertools
import os
import select
import threading
from collections.abc import Callable
from typing import Any

from . import _native, _threads


class _Progress:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.keys = itertools.count()
        self.pending: dict[int, tuple[_native.Future[Any], Callable[[], None]]] = {}
        # It exists while the thread runs.
        self.bell: _native.Bell | None = None


_progress = _Progress()
os.register_at_fork(after_in_child=lambda: _Progress.__init__(_progress))


def watch(future: "_native.Future[Any]", on_done: Callable[[], None]) -> None:
    """Polls `future` until it is done, and then calls `on_done`, which must not block."""
    with _progress.lock:
        bell = _progress.bell
        if bell is None:
            bell = new = _native.Bell()
            _threads.start("progress", lambda: _run(new))
            _progress.bell = bell
        key = next(_progress.keys)
        _progress.pending[key] = (future, on_done)
    future.notify(bell, key)
    bell.ring(key)


def _run(bell: _native.Bell) -> None:
    poller = select.poll()
    poller.register(bell.fileno(), select.POLLIN)
    while True:
        if poller.poll(_threads.IDLE_SECONDS * 1000):
            for key in bell.take():
                _poll(key)
            continue
        with _progress.lock:
            if not _progress.pending:
                _progress.bell = None
                return


def _poll(key: int) -> None:
    if key in _progress.pending and _progress.pending[key][0].wait(0):
        _, on_done = _progress.pending.pop(key)
        on_done()
