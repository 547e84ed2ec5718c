"""Times a 40 MB echo between two Python processes, beside `tensorduct bench`, which is Rust alone."""

import multiprocessing
import statistics
import sys
import time
from multiprocessing.connection import Connection

import numpy as np
import tensorduct as td
from common import json_of, report, throwaway_key

BYTES = 40_000_000
ROUNDS = 20
PAIRS = 7


def serve(parent: Connection) -> None:
    listener = td.Endpoint(shared_memory=False).listen("127.0.0.1:0")
    parent.send(listener.address)
    with listener.accept() as pipe:
        for message in pipe:
            pipe.send(message)


def python_rate() -> float:
    """In MB/s, of the median round without the first."""
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    server = processes.Process(target=serve, args=(theirs,), daemon=True)
    server.start()
    sent = np.random.default_rng(1).random(BYTES // 4, np.float32)
    seconds = []
    with td.Endpoint() as endpoint, endpoint.connect(ours.recv()) as pipe:
        for _ in range(ROUNDS):
            began = time.perf_counter()
            pipe.send({"x": sent})
            reply = pipe.recv()
            seconds.append(time.perf_counter() - began)
            assert reply is not None and np.array_equal(np.from_dlpack(reply["x"]), sent)
            del reply
        pipe.finish()
        assert pipe.recv() is None
    server.join()
    return 2 * BYTES / statistics.median(seconds[1:]) / 1e6


def main() -> None:
    rust = [sys.executable, "-m", "tensorduct", "bench", "--json", "--rounds", ROUNDS]
    rust.append("--no-shared-memory")
    with throwaway_key():
        pairs = [(python_rate(), json_of(*rust)["mb_per_s"]) for _ in range(PAIRS)]
    ours, theirs = map(statistics.median, zip(*pairs))
    print(f"Python {ours:.0f} MB/s, Rust {theirs:.0f} MB/s")
    report("Python ÷ Rust", statistics.median(a / b for a, b in pairs), least=0.9)


if __name__ == "__main__":
    main()
