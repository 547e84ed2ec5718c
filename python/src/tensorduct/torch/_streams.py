"""Writing outputs on a GPU from another thread than the one that made the call."""

import functools
from collections.abc import Callable

import torch

from .. import Outcome

Finish = Callable[[Outcome], None]


def nothing_to_write(_: Outcome) -> None:
    """Finishes an operation that has written its outputs itself."""


def in_stream_order(outputs: list[torch.Tensor], finish: Finish) -> Finish:
    """Has `finish` write after the work that the current stream has now, and return once it has."""
    device = next((output.device for output in outputs if output.is_cuda), None)
    if device is None or finish is nothing_to_write:
        return finish
    called = torch.cuda.current_stream(device).record_event()

    def on_a_side_stream(outcome: Outcome) -> None:
        stream = _side_stream(device)
        stream.wait_event(called)
        with torch.cuda.stream(stream):
            finish(outcome)
        stream.synchronize()

    return on_a_side_stream


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch hands its streams out again and again, and few programs ask for this priority."""
    return torch.cuda.Stream(device, priority=-1)
