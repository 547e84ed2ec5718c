"""Does what network threads cannot without the GIL: logs their events, and frees their tensors."""

import os
import threading
import time

from . import _native, _threads
from ._threads import logger

_EVERY_SECONDS = 0.1


class _Housekeeper:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.is_running = False
        self.stop = threading.Event()


_housekeeper = _Housekeeper()
os.register_at_fork(after_in_child=_native.forget_parent)
os.register_at_fork(after_in_child=lambda: _Housekeeper.__init__(_housekeeper))


def start() -> None:
    """To be called once a network has been started. The thread ends with the last network."""
    _native.set_log_level(logger.getEffectiveLevel())
    with _housekeeper.lock:
        if not _housekeeper.is_running:
            _threads.start("housekeeping", _run)
            _housekeeper.is_running = True


def stop() -> None:
    """Ends the thread for good, and logs what is left."""
    _housekeeper.stop.set()
    _tidy()


def _run() -> None:
    while not _housekeeper.stop.wait(_EVERY_SECONDS):
        with _housekeeper.lock:
            running = _native.running_networks()
            _housekeeper.is_running = running > 0
        _native.set_log_level(logger.getEffectiveLevel())
        _tidy()
        if not running:
            return


def _tidy() -> None:
    _native.free_discarded()
    lines, dropped = _native.take_log()
    for level, created, text in lines:
        if logger.isEnabledFor(level):
            record = logger.makeRecord(logger.name, level, "(native)", 0, "%s", (text,), None)
            record.relativeCreated -= (time.time() - created) * 1000
            record.created = created
            record.msecs = created % 1 * 1000
            logger.handle(record)
    if dropped:
        logger.warning("%d events came while Python was busy, and are not logged", dropped)
