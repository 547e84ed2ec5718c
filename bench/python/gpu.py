"""Times echoes and all-reduces of CUDA tensors between two processes on one GPU.

The echoes use the network. The peers are the echo of host memory, copies by hand around that, and gloo.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import tensorduct as td
import tensorduct.torch
import torch
import torch.distributed as dist
from common import report, throwaway_key

DEVICE = "cuda"
ECHO_BYTES = [40_000_000, 1_000_000_000]
ALL_REDUCE_BYTES = 40_000_000
ROUNDS = 8
WAYS = ["host", "direct", "pageable", "pinned"]


class Carrier:
    """Sends and receives one tensor in one of the `WAYS`."""

    def __init__(self, pipe: td.Pipe, way: str, size: int) -> None:
        self.pipe = pipe
        self.tensor = torch.zeros(size // 4, device="cpu" if way == "host" else DEVICE)
        self.by_hand = way in ("pageable", "pinned")
        self.carried = self.tensor
        if self.by_hand:
            self.carried = torch.zeros(size // 4, pin_memory=way == "pinned")

    def send(self) -> None:
        if self.by_hand:
            self.carried.copy_(self.tensor)
        self.pipe.send({"x": self.carried}).wait()

    def recv(self) -> None:
        self.pipe.recv(into={"x": self.carried})
        if self.by_hand:
            self.tensor.copy_(self.carried)


def median_seconds(prepare: Callable[[], object], work: Callable[[], object]) -> float:
    """Of the rounds after the first."""
    seconds = []
    for _ in range(ROUNDS):
        prepare()
        torch.cuda.synchronize()
        began = time.perf_counter()
        work()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])


def echo_seconds(pipe: td.Pipe, way: str, size: int) -> float:
    out, back = Carrier(pipe, way, size), Carrier(pipe, way, size)

    def prepare() -> None:
        assert torch.equal(out.tensor, back.tensor)
        out.tensor.uniform_()

    def echo() -> None:
        out.send()
        back.recv()

    seconds = median_seconds(prepare, echo)
    prepare()
    return seconds


def all_reduce_seconds(backend: str, rank: int, folder: str) -> float:
    dist.init_process_group(backend, f"file://{folder}/{backend}", rank=rank, world_size=2)
    tensor = torch.ones(ALL_REDUCE_BYTES // 4, device=DEVICE)
    seconds = median_seconds(dist.barrier, lambda: dist.all_reduce(tensor))
    assert (tensor == 2**ROUNDS).all()
    dist.destroy_process_group()
    return seconds


def serve(parent: Connection, folder: str) -> None:
    listener = td.Endpoint(shared_memory=False).listen("127.0.0.1:0")
    parent.send(listener.address)
    with listener.accept() as pipe:
        for size, way in ((size, way) for size in ECHO_BYTES for way in WAYS):
            carrier = Carrier(pipe, way, size)
            for _ in range(ROUNDS):
                carrier.recv()
                carrier.send()
    for backend in ("gloo", "tensorduct"):
        all_reduce_seconds(backend, 1, folder)


def main() -> None:
    os.environ.update(TENSORDUCT_ADDRESS="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    with throwaway_key(), tempfile.TemporaryDirectory() as folder:
        server = processes.Process(target=serve, args=(theirs, folder), daemon=True)
        server.start()
        with td.Endpoint() as endpoint, endpoint.connect(ours.recv()) as pipe:
            for size in ECHO_BYTES:
                seconds = {way: echo_seconds(pipe, way, size) for way in WAYS}
                for way, bar in [("host", 0.9), ("pageable", 1), ("pinned", 1)]:
                    name = f"{size // 1_000_000} MB echo, GPU to GPU ÷ {way}"
                    report(name, seconds[way] / seconds["direct"], least=bar)
        gloo = all_reduce_seconds("gloo", 0, folder)
        own = all_reduce_seconds("tensorduct", 0, folder)
        print(f"all-reduce, through shared memory: {own * 1e3:.1f} ms; gloo {gloo * 1e3:.1f} ms")
        server.join()


if __name__ == "__main__":
    main()
