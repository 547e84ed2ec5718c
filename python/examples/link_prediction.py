"""Predicts the links of a graph, such as Cora's citations, with GraphSAGE.

    python link_prediction.py DIR

DIR holds edges.csv, and nodes.safetensors with feat. Links have no direction. A tenth of them are
held out for the test and a twentieth for validation, and those are not in the graph. The last line
is JSON with the test's AUC, at the epoch with the best validation AUC.
"""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import tensorduct as td
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

FANOUTS = [10, 10]
BATCH = 512
HIDDEN = 64


@dataclass
class Batch:
    """What the model needs to score some pairs of nodes."""

    inputs: torch.Tensor
    """The nodes whose features it reads."""
    hops: list[tuple[torch.Tensor, int]]
    """Each hop's two rows of edges, and its number of destinations."""
    pairs: torch.Tensor
    """Two rows of places among the last hop's destinations: the links, and then as many others."""


Sample = Callable[[torch.Tensor], Batch]


def sampler_of(links: torch.Tensor, nodes: int, fanouts: list[int], seed: int) -> Sample:
    """Samples from the graph that has an edge each way for each of `links`."""
    sources, destinations = torch.cat([links, links.flip(0)], dim=1)
    graph = td.graph.Graph.from_edges(nodes, sources, destinations)
    sampler = td.graph.Sampler(graph, fanouts, seed=seed, negatives=1)

    def sample(links: torch.Tensor) -> Batch:
        subgraph = sampler.sample_edges(links[0], links[1])
        hops = [(torch.from_dlpack(block.edge_index), block.size[1]) for block in subgraph.blocks]
        pairs = [subgraph.positive_pairs, subgraph.negative_pairs]
        both = torch.cat([torch.from_dlpack(each) for each in pairs], dim=1)
        return Batch(torch.from_dlpack(subgraph.inputs), hops, both)

    return sample


class Model(nn.Module):
    """Two layers that average a node with its neighbours. A pair scores by its rows' angle."""

    def __init__(self, features: torch.Tensor) -> None:
        super().__init__()
        self.features = features
        widths = [features.shape[1], HIDDEN]
        self.layers = nn.ModuleList(nn.Linear(width, HIDDEN) for width in widths)

    def forward(self, batch: Batch) -> torch.Tensor:
        rows = self.features[batch.inputs]
        for hop, (layer, ((sources, destinations), count)) in enumerate(
            zip(self.layers, batch.hops)
        ):
            rows = layer(rows.relu() if hop > 0 else rows)
            # A hop's sources begin with its destinations.
            sums = rows[:count].index_add(0, destinations, rows[sources])
            rows = sums / (1 + destinations.bincount(minlength=count))[:, None]
        cosines = nn.functional.cosine_similarity(rows[batch.pairs[0]], rows[batch.pairs[1]])
        # As logits, so that unrelated nodes are unlikely to be linked and alike ones likely.
        return 5 * cosines - 2


def auc(model: Model, batch: Batch) -> float:
    """How often a link scores above a pair that is drawn at random. A tie counts as half."""
    with torch.no_grad():
        links, others = model(batch).chunk(2)
    others = others.sort().values
    below = torch.searchsorted(others, links) + torch.searchsorted(others, links, right=True)
    return float(below.double().mean()) / (2 * len(others))


def run(
    data: Path,
    epochs: int,
    seed: int,
    training_sampler_of: Callable[[torch.Tensor, int, list[int], int], Sample] = sampler_of,
) -> dict[str, float]:
    torch.manual_seed(seed)
    tensors = load_file(data / "nodes.safetensors")
    if "feat" not in tensors:
        sys.exit("error: nodes.safetensors has no feat")
    features = tensors["feat"].float()
    nodes = len(features)
    edges = torch.from_dlpack(td.graph.Graph.load(data / "edges.csv", nodes=nodes).to_edge_index())
    links = edges.sort(dim=0).values.unique(dim=1)
    count = links.shape[1]
    if count < 20:
        sys.exit(f"error: edges.csv has {count} links, and holding some out takes at least 20")
    ends = [count // 10, count // 10 + count // 20]
    test, validation, training = links[:, torch.randperm(count)].tensor_split(ends, dim=1)

    sample = training_sampler_of(training, nodes, FANOUTS, seed)
    whole = sampler_of(training, nodes, [-1, -1], seed)
    held_out = [whole(validation), whole(test)]
    model = Model(features)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    scores = []
    for epoch in range(1, epochs + 1):
        for some in training[:, torch.randperm(training.shape[1])].split(BATCH, dim=1):
            logits = model(sample(some))
            is_link = (torch.arange(len(logits)) < some.shape[1]).float()
            nn.functional.binary_cross_entropy_with_logits(logits, is_link).backward()
            optimizer.step()
            optimizer.zero_grad()
        scores.append([auc(model, batch) for batch in held_out])
        print(f"epoch {epoch:3}  validation AUC {scores[-1][0]:.3f}", flush=True)
    best = max(scores, key=lambda both: both[0])
    return {"validation_auc": best[0], "test_auc": best[1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, metavar="DIR")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        print(json.dumps(run(args.data, args.epochs, args.seed)))
    except (td.Error, OSError, SafetensorError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
