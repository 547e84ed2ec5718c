"""Baseline: DGL's KVServer/KVClient over loopback TCP (DGL 1.1.3, Linux).

One server, one client, one request in flight, a 1,000,000 x 128 f32 table and
uniformly random ids. Prints one JSON line per operation and batch size. A push
overwrites rows and has no acknowledgement, so each timed push includes a
following one-row pull; whole batches are also verified, outside the clock.

DGL serves same-machine rows from shared memory. To force the socket, the client
takes a machine id that owns no rows and drops its mapping of the table.
`lo_bytes_per_row` (512 of data + 8 of id, plus headers) is the evidence.

Usage: timeout 300 python dgl_kv.py [--seconds 2] [--repeats 5]
"""

import argparse
import json
import multiprocessing
import os
import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess

os.environ.update(DGLBACKEND="pytorch", DGL_DIST_MODE="distributed")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import torch
from dgl import distributed as dist
from dgl.distributed import graph_partition_book, role, rpc_client

HOST, ROWS, DIM = "127.0.0.1", 1_000_000, 128


def free_port() -> int:
    with socket.socket() as sock:
        sock.bind((HOST, 0))
        return int(sock.getsockname()[1])


def loopback_bytes() -> int:
    with open("/sys/class/net/lo/statistics/rx_bytes") as counter:
        return int(counter.read())


def partition_book() -> graph_partition_book.RangePartitionBook:
    etype = ("_N", "_E", "_N")
    nodes, edges = {"_N": np.array([[0, ROWS]])}, {etype: np.array([[0, 1]])}
    return graph_partition_book.RangePartitionBook(0, 1, nodes, edges, {"_N": 0}, {etype: 0})


def initial_rows(ids: torch.Tensor) -> torch.Tensor:
    return ids.float()[:, None] + torch.arange(DIM)


def serve(config: str, name: str) -> None:
    book = partition_book()
    server = dist.KVServer(0, config, 1, 1)
    server.add_part_policy(dist.PartitionPolicy("node~_N", book))
    server.init_data(name, "node~_N", initial_rows(torch.arange(ROWS)))
    dist.start_server(0, config, 1, 1, dist.ServerState(server, None, book), net_type="socket")


@contextmanager
def remote_table() -> Iterator[tuple[dist.KVClient, str, BaseProcess]]:
    """Start a server; yield (client, table name, server process)."""
    name = f"table{os.getpid()}"
    # DGL's own version probes for an address and listens on every interface.
    rpc_client.get_local_usable_addr = lambda *_: f"{HOST}:{free_port()}"
    with tempfile.NamedTemporaryFile("w") as config:
        print(HOST, free_port(), file=config, flush=True)
        spawn = multiprocessing.get_context("spawn")
        server = spawn.Process(target=serve, args=(config.name, name), daemon=True)
        server.start()
        dist.connect_to_server(config.name, 1, net_type="socket")
        role.init_role("default")
        client = dist.KVClient(config.name, 1)
        client.map_shared_data(partition_book())
        client._machine_id = -1
        client._data_store[name] = torch.full((1, DIM), float("nan"))
        with open("/proc/self/maps") as maps:
            assert name not in maps.read(), "the table is still mapped"
        yield client, name, server
        dist.exit_client()
        server.join(10)


def measure(
    label: str, operation: Callable[[torch.Tensor], object], batch: int, args: argparse.Namespace
) -> None:
    batches = [torch.randint(ROWS, (batch,)) for _ in range(2 * ROWS // batch)]
    for ids in batches[:3]:
        operation(ids)
    rates, calls, before = [], 0, loopback_bytes()
    for _ in range(args.repeats):
        start, first = time.perf_counter(), calls
        while (elapsed := time.perf_counter() - start) < args.seconds:
            operation(batches[calls % len(batches)])
            calls += 1
        rates.append(round((calls - first) * batch / elapsed))
    per_row = (loopback_bytes() - before) / (calls * batch)
    assert per_row >= DIM * 4, "the rows did not cross the socket"
    result = {"op": label, "batch": batch, "rows_per_s": statistics.median(rates)}
    result.update(min=min(rates), max=max(rates), lo_bytes_per_row=round(per_row, 1))
    print(json.dumps(result), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=2, help="length of one repeat")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)
    with remote_table() as (client, name, _):
        for batch in (1_000, 100_000):
            ids = torch.randint(ROWS, (batch,))
            assert torch.equal(client.pull(name, ids), initial_rows(ids))
            measure("pull", lambda ids: client.pull(name, ids), batch, args)
        for batch in (1_000, 100_000):
            rows = torch.empty(batch, DIM).uniform_()

            def push(ids: torch.Tensor, rows: torch.Tensor = rows) -> None:
                client.push(name, ids, rows)
                client.pull(name, ids[-1:])

            measure("push", push, batch, args)
            ids = torch.randperm(ROWS)[:batch]  # duplicates have no defined winner
            push(ids)
            assert torch.equal(client.pull(name, ids), rows)


if __name__ == "__main__":
    main()
