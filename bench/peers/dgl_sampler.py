"""Baseline: DGL's NeighborSampler on one thread (DGL 1.1.3).

The graph has 1M nodes and 20M uniformly random edges, with i64 ids. Batches have
1,024 distinct seeds; sampling is of in-edges, without replacement. The clock
covers sampling and block construction, not the CSC build or feature gathering.
Fan-outs are in DGL's order, input layer first: with 15,10,5 the seeds draw 5
neighbours and the outermost hop draws 15. Prints one JSON line.

In the other modes every edge has its reverse. `weighted` draws by uniformly random
weights. `edges` starts from 1,024 edges, leaves those and their reverses out, and
draws one negative pair for each.

Usage: timeout 300 python dgl_sampler.py [--mode nodes] [--fanouts 15,10,5] [--batches 40]
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

os.environ.update(DGLBACKEND="pytorch", OMP_NUM_THREADS="1")

import dgl
import torch

NODES, EDGES, BATCH = 1_000_000, 20_000_000, 1_024


def sampler_of(mode: str, fanouts: list[int]) -> tuple[Callable[[torch.Tensor], Any], int]:
    """A function that samples from some seeds, and how many seeds there are to choose from."""
    ends = torch.randint(NODES, (2, EDGES if mode == "nodes" else EDGES // 2))
    if mode != "nodes":
        ends = torch.cat([ends, ends.flip(0)], dim=1)
    graph = dgl.graph(tuple(ends), num_nodes=NODES)
    if mode == "edges":
        graph.create_formats_()
        sampler = dgl.dataloading.as_edge_prediction_sampler(
            dgl.dataloading.NeighborSampler(fanouts),
            exclude="reverse_id",
            reverse_eids=(torch.arange(EDGES) + EDGES // 2) % EDGES,
            negative_sampler=dgl.dataloading.negative_sampler.Uniform(1),
        )
        return partial(sampler.sample, graph), EDGES
    graph = graph.formats("csc")
    if mode == "weighted":
        graph.edata["weight"] = torch.rand(EDGES)
    sampler = dgl.dataloading.NeighborSampler(fanouts, prob="weight" if graph.edata else None)
    return partial(sampler.sample_blocks, graph), NODES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mode", choices=["nodes", "weighted", "edges"], default="nodes")
    parser.add_argument("--fanouts", default="15,10,5", help="input layer first")
    parser.add_argument("--batches", type=int, default=40, help="batches in one repeat")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)
    dgl.seed(0)
    sample, choices = sampler_of(args.mode, [int(f) for f in args.fanouts.split(",")])
    for seeds in torch.randperm(choices).split(BATCH)[:3]:
        sample(seeds)

    batch_rates, edge_rates = [], []
    for _ in range(args.repeats):
        batches = torch.randperm(choices).split(BATCH)[: args.batches]
        edges, start = 0, time.perf_counter()
        for seeds in batches:
            inputs, *_, blocks = sample(seeds)
            edges += sum(block.num_edges() for block in blocks)
        elapsed = time.perf_counter() - start
        batch_rates.append(round(len(batches) / elapsed, 1))
        edge_rates.append(round(edges / elapsed))
    result = {
        "fanouts": args.fanouts,
        "batches_per_s": statistics.median(batch_rates),
        "min": min(batch_rates),
        "max": max(batch_rates),
        "edges_per_s": statistics.median(edge_rates),
        "last_batch_edges": [block.num_edges() for block in blocks],
        "last_batch_input_nodes": len(inputs),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
