"""Writes a copy of a language model's folder after one step of fine-tuning. It needs transformers.

As in mixed-precision training, AdamW changes weights in f32, and what is saved is rounded to bf16.
The first step moves every weight by the whole learning rate, which is more than later steps do.
"""

import argparse
import importlib
import shutil
from pathlib import Path

import torch

TEXT = Path(__file__).parents[2] / "docs/pipes.md"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rate", type=float, default=1e-6, help="the learning rate")
    arguments = parser.parse_args()
    transformers = importlib.import_module("transformers")
    files = importlib.import_module("safetensors.torch")

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model).float()
    tokens = tokenizer(TEXT.read_text(), return_tensors="pt").input_ids[:, :512].reshape(2, -1)
    model(tokens, labels=tokens).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=arguments.rate).step()

    old = files.load_file(arguments.model / "model.safetensors")
    new = {name: model.state_dict()[name].bfloat16() for name in old}
    changed = sum(int((old[name] != new[name]).sum()) for name in old)
    print(f"{changed / sum(value.numel() for value in old.values()):.2%} of the values changed")
    shutil.copytree(arguments.model, arguments.out)
    files.save_file(new, arguments.out / "model.safetensors", {"format": "pt", "step": "1"})


if __name__ == "__main__":
    main()
