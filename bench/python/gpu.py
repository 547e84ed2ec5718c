"""Times echoes and all-reduces of CUDA tensors between two processes on one GPU.

The echoes use the network. Their peers are the echo of host memory, and copies by hand around that.
The peers of the all-reduce are gloo, and NCCL over sockets.
"""

import contextlib
import functools
import multiprocessing
import os
import re
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import tensorduct as td
import tensorduct.torch
import torch
import torch.distributed as dist
from common import report, throwaway_key

DEVICE = "cuda"
HUGE_BYTES = 10_000_000_000
# The number of rounds for each size.
ECHOES = {40_000_000: 40, 1_000_000_000: 7}
WAYS = ["host", "direct", "pageable", "pinned"]
ALL_REDUCE_BYTES = 40_000_000
ALL_REDUCE_ROUNDS = 20
BACKENDS = ["tensorduct", "gloo", "nccl"]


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


def seconds_of(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def medians(rounds: int, timers: dict[str, Callable[[], float]]) -> dict[str, float]:
    """Runs the timers in turn. The first round does not count."""
    table = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(row[name] for row in table[1:]) for name in timers}


def echo_seconds(out: Carrier, back: Carrier) -> float:
    def echo() -> None:
        out.send()
        back.recv()

    out.tensor.copy_(torch.rand(len(out.tensor), device=DEVICE))
    seconds = seconds_of(echo)
    assert torch.equal(out.tensor, back.tensor)
    return seconds


def report_echoes(pipe: td.Pipe, size: int, rounds: int) -> None:
    timers: dict[str, Callable[[], float]] = {
        way: functools.partial(echo_seconds, Carrier(pipe, way, size), Carrier(pipe, way, size))
        for way in WAYS
    }
    seconds = medians(rounds, timers)
    name = f"{size // 1_000_000} MB echo"
    print(name, "in MB/s:", {way: round(2 * size / seconds[way] / 1e6) for way in WAYS})
    for way, bar in [("host", 0.9), ("pageable", 1), ("pinned", 1)]:
        report(f"{name}, GPU to GPU ÷ {way}", seconds[way] / seconds["direct"], least=bar)


def growth_mib(work: Callable[[], object]) -> float:
    """This process's peak memory on the host, which includes what is pinned, less that before `work`."""
    torch.cuda.synchronize()
    (before_kib,) = re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())
    work()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - int(before_kib)) / 1024


def all_reduce_seconds(rank: int, folder: str, address: str) -> dict[str, float]:
    """By the backend. The figure for "network" is that of our own group, with no shared memory."""
    # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
    os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    tensor = torch.empty(ALL_REDUCE_BYTES // 4, device=DEVICE)

    def timer(all_reduce: Callable[[torch.Tensor], object]) -> float:
        tensor.fill_(rank + 1)
        dist.barrier()
        seconds = seconds_of(lambda: all_reduce(tensor))
        assert (tensor == 3).all()
        return seconds

    listen = address if rank == 1 else "127.0.0.1:0"
    with td.Group.join(td.Endpoint(shared_memory=False), listen, [address], 2, rank=rank) as group:
        ways: dict[str, Callable[[torch.Tensor], object]] = {"network": group.all_reduce}
        for backend in BACKENDS:
            ways[backend] = functools.partial(
                dist.all_reduce, group=dist.new_group(backend=backend)
            )
        timers = {name: functools.partial(timer, way) for name, way in ways.items()}
        seconds = medians(ALL_REDUCE_ROUNDS, {**timers})
    dist.destroy_process_group()
    return seconds


def serve(parent: Connection, folder: str) -> None:
    with td.Endpoint(shared_memory=False) as endpoint:
        listener = endpoint.listen("127.0.0.1:0")
        address = listener.address
        parent.send(address)
        with contextlib.closing(listener), listener.accept() as pipe:
            parent.send(growth_mib(Carrier(pipe, "direct", HUGE_BYTES).recv))
            for size, rounds in ECHOES.items():
                for carrier in [Carrier(pipe, way, size) for way in WAYS] * rounds:
                    carrier.recv()
                    carrier.send()
    all_reduce_seconds(1, folder, address)


def main() -> None:
    os.environ.update(TENSORDUCT_ADDRESS="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    with throwaway_key(), tempfile.TemporaryDirectory() as folder:
        server = processes.Process(target=serve, args=(theirs, folder), daemon=True)
        server.start()
        theirs.close()
        address = ours.recv()
        with td.Endpoint() as endpoint, endpoint.connect(address) as pipe:
            sender = growth_mib(Carrier(pipe, "direct", HUGE_BYTES).send)
            report("MiB on the host to send 10 GB", sender, most=256)
            report("MiB on the host to receive it", ours.recv(), most=256)
            for size, rounds in ECHOES.items():
                report_echoes(pipe, size, rounds)
        seconds = all_reduce_seconds(0, folder, address)
        print("All-reduce in ms:", {name: round(each * 1e3, 1) for name, each in seconds.items()})
        server.join()


if __name__ == "__main__":
    main()
