"""Prints tests/graph/dgl_draws.json: how often DGL 1.1.3 draws each set of edges of a small graph.

Usage: python dgl_draws.py > ../../tests/graph/dgl_draws.json
"""

import collections
import json
import os
from typing import Any

os.environ.update(DGLBACKEND="pytorch", OMP_NUM_THREADS="1")

import dgl
import torch

DRAWS = 20_000
# Edge i + 10 is the reverse of edge i. Node 0 has seven neighbours.
PAIRS = [(1, 0), (2, 0), (3, 0), (4, 0), (5, 0), (6, 0), (7, 0), (1, 2), (2, 8), (8, 9)]
SOURCES = [a for a, _ in PAIRS] + [b for _, b in PAIRS]
DESTINATIONS = [b for _, b in PAIRS] + [a for a, _ in PAIRS]
WEIGHTS = [0, 0.25, 0.5, 1, 2, 4, 8] + [1] * 13
SEED_EDGES = [6, 11]


def counted(draws: list[list[int]]) -> list[dict[str, Any]]:
    counts = collections.Counter(tuple(draw) for draw in draws)
    return [{"drawn": drawn, "count": count} for drawn, count in sorted(counts.items())]


def into_node_0(graph: Any, fanout: int, prob: str | None) -> list[dict[str, Any]]:
    samples = (graph.sample_neighbors([0], fanout, prob=prob) for _ in range(DRAWS))
    return counted([sorted(sample.edata["id"].tolist()) for sample in samples])


def main() -> None:
    torch.manual_seed(0)
    dgl.seed(0)
    graph = dgl.graph((SOURCES, DESTINATIONS))
    graph.edata.update(weight=torch.tensor(WEIGHTS), id=torch.arange(20))
    reverse = (torch.arange(20) + 10) % 20
    seeds = torch.tensor(SEED_EDGES)
    without = dgl.remove_edges(graph, torch.cat([seeds, reverse[seeds]]))
    whole = dgl.dataloading.as_edge_prediction_sampler(
        dgl.dataloading.NeighborSampler([-1, -1]), exclude="reverse_id", reverse_eids=reverse
    )
    blocks = whole.sample(graph, seeds)[-1]
    negatives = dgl.dataloading.negative_sampler.Uniform(DRAWS // 2)(graph, seeds)
    result = {
        "about": "Made by bench/peers/dgl_draws.py",
        "sources": SOURCES,
        "destinations": DESTINATIONS,
        "weights": WEIGHTS,
        "seed_edges": SEED_EDGES,
        "three_by_weight": into_node_0(graph, 3, "weight"),
        "all_by_weight": into_node_0(graph, -1, "weight"),
        "three_without_seed_edges": into_node_0(without, 3, None),
        "three_by_weight_without_seed_edges": into_node_0(without, 3, "weight"),
        "whole_blocks": [sorted(block.edata[dgl.EID].tolist()) for block in blocks],
        "negatives": counted(torch.stack(negatives, dim=1).tolist()),
    }
    print("{" + ",\n ".join(f'"{key}": {json.dumps(value)}' for key, value in result.items()) + "}")


if __name__ == "__main__":
    main()
