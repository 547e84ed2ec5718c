"""Trains a small language model on a text file, at several sites, under DiLoCo.

Run this at each site, with TENSORDUCT_KEY_FILE set. Any may be killed and started again.

    python diloco_lm.py book.txt --meet a:30050 --meet b:30050 --size 4 --encoding int8

Its last line is JSON with the validation loss, and a hash of the weights that is the same at all.
"""

import argparse
import hashlib
import json
import logging
import sys
from pathlib import Path

import tensorduct as td
import torch
from tensorduct.torch import DiLoCo
from torch import nn

CONTEXT = 32
BATCH = 16


class LanguageModel(nn.Module):
    """A transformer that predicts the next byte."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each byte of `windows` from those before it."""
        hidden = self.tokens(windows[:, :-1]) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).transpose(1, 2), windows[:, 1:])


def read_windows(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Every window of the first nine tenths of the text, and some of the rest to validate on."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        sys.exit(f"error: {str(path)!r} is not UTF-8 text ({error}); save it as UTF-8")
    if len(text) < 20 * CONTEXT:
        sys.exit(f"error: {str(path)!r} has {len(text)} characters, and needs {20 * CONTEXT}")
    data = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    training, validation = data.tensor_split([len(data) * 9 // 10])
    return training.unfold(0, CONTEXT + 1, 1), validation.unfold(0, CONTEXT + 1, CONTEXT)[:1000]


def train(args: argparse.Namespace) -> None:
    training, validation = read_windows(args.text)
    torch.manual_seed(args.seed)
    model = LanguageModel(args.width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    with DiLoCo(
        model,
        optimizer,
        listen=args.listen,
        meet=args.meet,
        size=args.size,
        inner_steps=args.inner_steps,
        outer_momentum=0.6,
        encoding=args.encoding,
    ) as diloco:
        print(f"rank {diloco.group.rank} starts at step {diloco.step}", flush=True)
        while diloco.step < args.rounds * args.inner_steps:
            # Each site draws its own batches, also after a restart.
            batches = torch.Generator().manual_seed(hash((diloco.step, diloco.group.rank or 0)))
            loss = model(training[torch.randint(len(training), (BATCH,), generator=batches)].long())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if diloco.step % args.inner_steps == 0:
                sites = diloco.group.size
                print(f"step {diloco.step}: {sites} sites, loss {loss.item():.3f}", flush=True)

    with torch.no_grad():
        weights = nn.utils.parameters_to_vector(model.parameters())
        digest = hashlib.sha256(bytes(weights.view(torch.uint8).tolist())).hexdigest()
        print(json.dumps({"loss": model(validation.long()).item(), "weights": digest}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="a text file in UTF-8")
    parser.add_argument("--listen", default="0.0.0.0:30050")
    parser.add_argument("--meet", action="append", default=[], help="any site; repeat it for more")
    parser.add_argument("--size", type=int, default=1, help="how many sites must meet to start")
    parser.add_argument("--rounds", type=int, default=30, help="how many outer steps to take")
    parser.add_argument("--inner-steps", type=int, default=20)
    parser.add_argument("--encoding", choices=["f16", "bf16", "int8"])
    parser.add_argument("--width", type=int, default=64, help="a multiple of 4")
    parser.add_argument("--seed", type=int, default=0)
    logging.basicConfig(level=logging.WARNING)
    try:
        train(parser.parse_args())
    except (td.Error, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
