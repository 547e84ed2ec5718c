"""The package's Python threads. Each runs only while it has work, and none holds up an exit."""

import logging
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable

logger = logging.getLogger("tensorduct")

# How long a thread waits for more work before it ends.
IDLE_SECONDS = 0.2


class _Threads:
    def __init__(self) -> None:
        self.started: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self.jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self.lock = threading.Lock()
        # How many of the pool's threads wait for a job, less the jobs that wait for them.
        self.spare = 0


_threads = _Threads()
os.register_at_fork(after_in_child=lambda: _Threads.__init__(_threads))


def start(name: str, work: Callable[[], object]) -> None:
    """Starts a thread."""
    thread = threading.Thread(target=work, name=f"tensorduct-{name}", daemon=True)
    thread.start()
    with _threads.lock:
        _threads.started.add(thread)


def submit(job: Callable[[], object]) -> None:
    """Runs `job` on a thread of the pool. It never waits for another job, so jobs may block."""
    with _threads.lock:
        has_spare = _threads.spare > 0
        _threads.spare -= has_spare
    _threads.jobs.put(job)
    if not has_spare:
        start("callback", _run_jobs)


def _run_jobs() -> None:
    while True:
        try:
            job = _threads.jobs.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            with _threads.lock:
                if _threads.spare > 0:
                    _threads.spare -= 1
                    return
            continue
        try:
            job()
        except Exception:
            logger.exception("a callback failed")
        del job
        with _threads.lock:
            _threads.spare += 1


def join_all(seconds: float) -> None:
    """Gives the threads that long to end. One that is in PyTorch's code at the exit can crash it."""
    deadline = time.monotonic() + seconds
    with _threads.lock:
        threads = list(_threads.started)
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
