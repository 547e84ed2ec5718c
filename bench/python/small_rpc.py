"""Times a call that echoes a tensor of 64 bytes, beside torch.distributed.rpc."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import tensorduct as td
import torch
from common import report, throwaway_key
from torch.distributed import rpc

CALLS = 3000
PAIRS = 7


def echo(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def join_torch(rank: int, store: str) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{store}")
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=2, rpc_backend_options=options)


def serve(parent: Connection, store: str) -> None:
    methods = {"echo": lambda tensor: echo(torch.from_dlpack(tensor))}
    with td.rpc.serve(td.Endpoint(), "127.0.0.1:0", methods) as server:
        parent.send(server.address)
        join_torch(1, store)
        rpc.shutdown()


def microseconds(call: Callable[[torch.Tensor], Any]) -> float:
    tensor = torch.rand(16)
    times = []
    for _ in range(CALLS):
        began = time.perf_counter()
        reply = call(tensor)
        times.append(time.perf_counter() - began)
        assert torch.equal(reply, tensor)
    return statistics.median(times) * 1e6


def main() -> None:
    with throwaway_key(), tempfile.TemporaryDirectory() as folder:
        processes = multiprocessing.get_context("spawn")
        link, theirs = processes.Pipe()
        server = processes.Process(target=serve, args=(theirs, f"{folder}/store"), daemon=True)
        server.start()
        client = td.rpc.Client(td.Endpoint(), link.recv())
        join_torch(0, f"{folder}/store")
        pairs = [
            (
                microseconds(lambda tensor: torch.from_dlpack(client.call("echo", tensor))),
                microseconds(lambda tensor: rpc.rpc_sync("rank1", echo, (tensor,))),
            )
            for _ in range(PAIRS)
        ]
        rpc.shutdown()
        server.join()
    ours, peers = map(statistics.median, zip(*pairs))
    print(f"tensorduct {ours:.0f} µs, torch.distributed.rpc {peers:.0f} µs")
    report("time ÷ torch.distributed.rpc's", statistics.median(a / b for a, b in pairs), most=1)


if __name__ == "__main__":
    main()
