"""An optimizer's state as two tensors of bytes: a description in JSON, and the values."""

import json
from typing import Any

import torch

from ._tensors import flatten


def pack(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """A copy of the state. It is left empty if it holds more than dense tensors and scalars."""
    entries: list[tuple[int, str, Any]] = []
    pieces = [torch.empty(0, dtype=torch.uint8)]
    state = optimizer.state_dict()["state"]
    values = [(place, key, value) for place, own in state.items() for key, value in own.items()]
    if all(isinstance(key, str) and _is_plain(value) for _, key, value in values):
        for place, key, value in values:
            if isinstance(value, torch.Tensor):
                pieces.append(flatten(value.cpu()).view(torch.uint8))
                dtype = str(value.dtype).removeprefix("torch.")
                value = {"dtype": dtype, "shape": value.shape, "bytes": len(pieces[-1])}
            entries.append((place, key, value))
    description = bytearray(json.dumps([_kind(optimizer), entries]).encode())
    return [torch.frombuffer(description, dtype=torch.uint8), torch.cat(pieces)]


def load(optimizer: torch.optim.Optimizer, description: torch.Tensor, data: torch.Tensor) -> None:
    """Takes what `pack` made, unless that is empty or from an unlike optimizer. Settings stay."""
    kind, entries = json.loads(bytes(description.tolist()))
    if kind != _kind(optimizer) or not entries:
        return
    state: dict[int, dict[str, Any]] = {}
    for place, key, value in entries:
        if isinstance(value, dict):
            piece, data = data.tensor_split([value["bytes"]])
            # The clone is aligned for its dtype.
            value = piece.clone().view(getattr(torch, value["dtype"])).view(value["shape"])
        state.setdefault(place, {})[key] = value
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _is_plain(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return type(value) is torch.Tensor and value.layout == torch.strided
    return value is None or isinstance(value, int | float | str)


def _kind(optimizer: torch.optim.Optimizer) -> list[Any]:
    shapes = [list(p.shape) for group in optimizer.param_groups for p in group["params"]]
    return [type(optimizer).__qualname__, shapes]
