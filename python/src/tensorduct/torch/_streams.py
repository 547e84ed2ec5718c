"""Writing outputs on a GPU from another thread than the one that made the call."""

from collections.abc import Callable

import torch

from .. import Outcome

Finish = Callable[[Outcome], None]


def in_stream_order(outputs: list[torch.Tensor], finish: Finish) -> Finish:
    """Has `finish` write after the work that the current stream has now, and return once it has."""
    device = next((output.device for output in outputs if output.is_cuda), None)
    if device is None:
        return finish
    called = torch.cuda.current_stream(device).record_event()

    def on_a_side_stream(outcome: Outcome) -> None:
        stream = torch.cuda.Stream(device)
        stream.wait_event(called)
        with torch.cuda.stream(stream):
            finish(outcome)
        stream.synchronize()

    return on_a_side_stream
