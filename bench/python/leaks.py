"""Sends 100,000 messages, and makes and drops 1,000 endpoints. Memory must stay flat."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorduct as td
from common import report, throwaway_key


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def growth(count: int, step: Callable[[], None]) -> float:
    """How many MiB the process grows by, after the first fifth of the steps."""
    sizes = []
    for _ in range(5):
        for _ in range(count // 5):
            step()
        sizes.append(resident_mib())
    print("MiB after each fifth:", *(f"{size:.1f}" for size in sizes))
    return sizes[-1] - sizes[0]


def measure() -> None:
    listener = td.Endpoint().listen("127.0.0.1:0")

    def new_pipe() -> tuple[td.Pipe, td.Pipe]:
        return td.Endpoint().connect(listener.address), listener.accept()

    def message(near: td.Pipe, far: td.Pipe) -> None:
        near.send({"x": np.ones(1000)}, b"metadata")
        received = far.recv()
        assert received is not None and np.from_dlpack(received["x"])[-1] == 1

    pipe = new_pipe()
    report("MiB gained over 100,000 messages", growth(100_000, lambda: message(*pipe)), most=4)
    report("MiB gained over 1,000 endpoints", growth(1000, lambda: message(*new_pipe())), most=4)


def main() -> None:
    def threads() -> int:
        return len(os.listdir("/proc/self/task"))

    before = threads()
    with throwaway_key():
        measure()
    deadline = time.monotonic() + 10
    while threads() > before and time.monotonic() < deadline:
        time.sleep(0.1)
    report("threads left", threads() - before, most=0)


if __name__ == "__main__":
    main()
