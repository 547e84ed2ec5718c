"""Trains the example of link prediction on Cora with five seeds, on our sampler and on DGL's.

It needs a Python with DGL 1.1.3, safetensors and this package.
"""

import argparse
import contextlib
import io
import os
import statistics
import sys
from pathlib import Path

from common import ROOT, report

os.environ["DGLBACKEND"] = "pytorch"
sys.path.insert(0, str(ROOT / "python/examples"))

import dgl
import link_prediction as example
import torch


def dgl_sampler_of(
    links: torch.Tensor, nodes: int, fanouts: list[int], seed: int
) -> example.Sample:
    dgl.seed(seed)
    count = links.shape[1]
    graph = dgl.graph(tuple(torch.cat([links, links.flip(0)], dim=1)), num_nodes=nodes)
    sampler = dgl.dataloading.as_edge_prediction_sampler(
        dgl.dataloading.NeighborSampler(fanouts),
        exclude="reverse_id",
        reverse_eids=(torch.arange(2 * count) + count) % (2 * count),
        negative_sampler=dgl.dataloading.negative_sampler.Uniform(1),
    )

    def sample(some: torch.Tensor) -> example.Batch:
        inputs, positive, negative, blocks = sampler.sample(graph, graph.edge_ids(*some))
        hops = [(torch.stack(block.edges()), block.num_dst_nodes()) for block in blocks]
        pairs = torch.cat([torch.stack(each.edges()) for each in (positive, negative)], dim=1)
        return example.Batch(inputs, hops, pairs)

    return sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with edges.csv and nodes.safetensors")
    data = parser.parse_args().data
    means = []
    for name, sampler_of in [("tensorduct", example.sampler_of), ("DGL", dgl_sampler_of)]:
        with contextlib.redirect_stdout(io.StringIO()):
            scores = [example.run(data, 20, seed, sampler_of)["test_auc"] for seed in range(5)]
        means.append(statistics.mean(scores))
        print(f"Test AUC with {name}: {means[-1]:.4f} of", *(f"{score:.3f}" for score in scores))
    report("points of AUC below DGL's sampler", 100 * (means[1] - means[0]), most=2)


if __name__ == "__main__":
    main()
