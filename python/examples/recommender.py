"""Trains a recommender whose users and items have hashed ids, on two KV servers.

    python recommender.py

The clicks are generated: each user likes one genre of items. The last line is JSON with the AUC,
which is how often a user's held-out click scores above an item that is drawn at random.
"""

import argparse
import hashlib
import json
import tempfile

import tensorduct as td
import torch
from tensorduct.torch import Embedding, EmbeddingOptimizer
from torch import nn

GENRES = 20
WIDTH = 16
BATCH = 1024


def hashed(names: list[str]) -> torch.Tensor:
    """A 64-bit id for each name. No list of the names is kept, so new ones may come at any time."""
    digests = (hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names)
    return torch.tensor([int.from_bytes(digest, signed=True) for digest in digests])


def generate_clicks(users: int, items_per_genre: int, clicks: int) -> torch.Tensor:
    """A row for each click, with the ids of its user and of its item."""
    user = torch.randint(users, (clicks,))
    item = user % GENRES + GENRES * torch.randint(items_per_genre, (clicks,))
    user_ids = hashed([f"user-{number}" for number in range(users)])
    item_ids = hashed([f"item-{number}" for number in range(GENRES * items_per_genre)])
    return torch.stack([user_ids[user], item_ids[item]], dim=1)


class Recommender(nn.Module):
    """Scores an item for a user by the dot product of their rows."""

    def __init__(self, kv: td.kv.Client) -> None:
        super().__init__()

        def embedding(name: str, seed: int) -> Embedding:
            spec = td.kv.TableSpec(
                name,
                row_shape=(WIDTH,),
                init=td.kv.Normal(std=0.1, seed=seed),
                rule=td.kv.RowAdagrad(0.2),
                weight_decay=0.01,
                # Users and items that are not seen for a month are forgotten.
                expiry_seconds=30 * 86_400,
            )
            return Embedding(kv.create(spec))

        self.users = embedding("users", seed=1)
        self.items = embedding("items", seed=2)

    def forward(self, clicks: torch.Tensor) -> torch.Tensor:
        """By how much each clicked item scores above the item of another click."""
        users, items = clicks.unbind(dim=1)
        others = items[torch.randperm(len(items))]
        # One lookup for each table makes one step of its optimizer.
        clicked, other = self.items(torch.stack([items, others]))
        margins: torch.Tensor = (self.users(users) * (clicked - other)).sum(dim=1)
        return margins


def train(model: Recommender, clicks: torch.Tensor, epochs: int) -> None:
    optimizer = EmbeddingOptimizer(model)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for epoch in range(1, epochs + 1):
        losses = []
        for batch in clicks[torch.randperm(len(clicks))].split(BATCH):
            loss = nn.functional.softplus(-model(batch)).sum()
            loss.backward()  # The servers take the step.
            optimizer.step()
            losses.append(loss.item())
        rate = scheduler.get_last_lr()[0]
        print(f"epoch {epoch:2}  rate {rate:.3f}  loss {sum(losses) / len(clicks):.3f}", flush=True)
        scheduler.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--users", type=int, default=10_000)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    if args.users < 1:
        parser.error("--users must be at least 1")
    torch.manual_seed(0)
    clicks = generate_clicks(args.users, items_per_genre=50, clicks=20 * args.users)
    held_out, training = clicks.tensor_split([len(clicks) // 10])

    with tempfile.TemporaryDirectory() as folder:
        td.generate_key(f"{folder}/cluster.key")
        endpoint = td.Endpoint(key_file=f"{folder}/cluster.key")
        # Real servers run `tensorduct kv serve`, each on a host of its own.
        servers = [td.kv.Server.serve(endpoint, "127.0.0.1:0", clients=1) for _ in range(2)]
        with td.kv.Client.connect(endpoint, [server.address for server in servers]) as kv:
            model = Recommender(kv)
            train(model, training, args.epochs)
            with torch.no_grad():
                auc = (model(held_out) > 0).float().mean().item()
            rows = {table.name: table.num_rows() for table in kv.tables()}
    print(json.dumps({"auc": auc, **rows}))


if __name__ == "__main__":
    main()
