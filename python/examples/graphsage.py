"""Trains GraphSAGE in PyTorch, with a sampler and two KV servers that are processes of their own.

    python graphsage.py DIR

DIR holds edges.csv, and nodes.safetensors with feat, label, train_mask, val_mask and test_mask. The
last line is JSON with the test accuracy, at the epoch with the best validation accuracy.
"""

import argparse
import copy
import json
import multiprocessing
import os
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

import tensorduct as td
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from tensorduct.torch import Embedding
from torch import nn

FANOUTS = [10, 10]
BATCH = 64
HIDDEN = 64
NODE_TENSORS = ["feat", "label", "train_mask", "val_mask", "test_mask"]


class Sage(nn.Module):
    """Two layers, each of which maps a node's own row and the mean of its neighbours' rows."""

    def __init__(self, features: td.kv.Table, classes: int) -> None:
        super().__init__()
        self.features = Embedding(features, freeze=True)
        widths = [(features.shape[1], HIDDEN), (HIDDEN, classes)]
        self.layers = nn.ModuleList(nn.Linear(2 * inputs, outputs) for inputs, outputs in widths)

    def forward(self, subgraph: td.graph.Subgraph) -> torch.Tensor:
        rows: torch.Tensor = self.features(torch.from_dlpack(subgraph.inputs))
        for hop, (layer, block) in enumerate(zip(self.layers, subgraph.blocks)):
            if hop > 0:
                rows = nn.functional.dropout(rows.relu(), 0.5, self.training)
            sources, destinations = torch.from_dlpack(block.edge_index)
            # A block's sources begin with its destinations.
            own = rows[: block.size[1]]
            sums = torch.zeros_like(own).index_add(0, destinations, rows[sources])
            degrees = destinations.bincount(minlength=len(own)).clamp(min=1)
            rows = layer(torch.cat([own, sums / degrees[:, None]], dim=1))
        return rows


def serve_kv(parent: Connection) -> None:
    """Says where it listens, and serves until the trainer has gone."""
    with td.kv.Server.serve(td.Endpoint(), "127.0.0.1:0", clients=1) as server:
        parent.send(server.address)
        trainer = multiprocessing.parent_process()
        assert trainer is not None
        trainer.join()


def sample(store_name: str, trainer: str, epochs: int, seed: int) -> None:
    """Sends the validation and the test nodes, and then the batches of each epoch."""
    torch.manual_seed(seed)
    with (
        td.graph.Store.attach(store_name) as store,
        td.graph.Sender.connect(td.Endpoint(), trainer, rank=0) as sender,
    ):
        labels = store.feature("label")

        def send(sampler: td.graph.Sampler, seeds: torch.Tensor) -> None:
            sender.send(0, sampler.sample(seeds).with_features(label=labels.read(seeds)))

        def nodes(mask: str) -> torch.Tensor:
            return torch.from_dlpack(store.feature(mask).read()).nonzero().flatten()

        for mask in ["val_mask", "test_mask"]:
            send(td.graph.Sampler(store.graph, [-1, -1]), nodes(mask))
        sender.end_epoch()
        sampler = td.graph.Sampler(store.graph, FANOUTS, seed=seed)
        training = nodes("train_mask")
        for _ in range(epochs):
            for seeds in training[torch.randperm(len(training))].split(BATCH):
                send(sampler, seeds)
            sender.end_epoch()


def accuracy(model: Sage, subgraph: td.graph.Subgraph) -> float:
    model.eval()
    with torch.no_grad():
        right = model(subgraph).argmax(dim=1) == torch.from_dlpack(subgraph.features["label"])
    model.train()
    return float(right.float().mean())


def train(model: Sage, receiver: td.graph.Receiver, epochs: int) -> dict[str, float]:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    validation, test = receiver.epoch()
    best = (-1.0, 0, model.state_dict())
    for epoch in range(1, epochs + 1):
        for subgraph in receiver.epoch():
            labels = torch.from_dlpack(subgraph.features["label"])
            nn.functional.cross_entropy(model(subgraph), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        score = accuracy(model, validation)
        print(f"epoch {epoch:3}  validation accuracy {score:.3f}", flush=True)
        if score > best[0]:
            best = (score, epoch, copy.deepcopy(model.state_dict()))
    # The sampler closes once this has taken all that it sent.
    receiver.recv()
    score, epoch, weights = best
    model.load_state_dict(weights)
    return {
        "best_epoch": epoch,
        "validation_accuracy": score,
        "test_accuracy": accuracy(model, test),
    }


def run(data: Path, epochs: int, seed: int) -> None:
    nodes = load_file(data / "nodes.safetensors")
    if missing := [name for name in NODE_TENSORS if name not in nodes]:
        sys.exit(f"error: nodes.safetensors has no {', '.join(missing)}")
    features = nodes.pop("feat")
    graph = td.graph.Graph.load(data / "edges.csv", nodes=len(features))

    # As daemons, they end with this process.
    processes = multiprocessing.get_context("fork")
    links = [processes.Pipe() for _ in range(2)]
    for _, theirs in links:
        processes.Process(target=serve_kv, args=(theirs,), daemon=True).start()
    servers = [ours.recv() for ours, _ in links]

    endpoint = td.Endpoint()
    name = f"graphsage-{os.getpid()}"
    with (
        td.graph.StoreServer.publish(name, graph, workers=1, node_features=nodes),
        td.graph.Receiver.listen(endpoint, "127.0.0.1:0", senders=1) as receiver,
        td.kv.Client.connect(endpoint, servers, rank=0) as kv,
    ):
        arguments = (name, receiver.address, epochs, seed)
        sampler = processes.Process(target=sample, args=arguments, daemon=True)
        sampler.start()
        torch.manual_seed(seed)
        table = kv.create(td.kv.TableSpec("features", values=features))
        result = train(Sage(table, int(nodes["label"].max()) + 1), receiver, epochs)
        sampler.join()
    print(json.dumps(result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, metavar="DIR")
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    # The batches are small, and PyTorch's own threads do not survive a fork.
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        key_file = os.environ["TENSORDUCT_KEY_FILE"] = f"{folder}/cluster.key"
        td.generate_key(key_file)
        try:
            run(args.data, args.epochs, args.seed)
        except (td.Error, OSError, SafetensorError) as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
