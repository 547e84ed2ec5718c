"""A DDP hook that averages gradients in int8, with error feedback."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket

from .. import Feedback, InvalidInput
from ._backend import collectives_of


class Int8State:
    """What `int8_hook` keeps for one model: what rounding has lost from each bucket."""

    def __init__(self, process_group: dist.ProcessGroup | None = None) -> None:
        """`process_group` is the model's. The default is the default group."""
        self._collectives = collectives_of(
            process_group or dist.distributed_c10d._get_default_group()
        )
        # By the bucket's index, with the ids of its parameters.
        self._feedback: dict[int, tuple[list[int], Feedback]] = {}

    def _feedback_for(self, bucket: GradBucket) -> Feedback:
        # DDP arranges its buckets anew after the first step.
        parameters = [id(parameter) for parameter in bucket.parameters()]
        known = self._feedback.get(bucket.index())
        if known is None or known[0] != parameters:
            known = self._feedback[bucket.index()] = (parameters, Feedback())
        return known[1]


def int8_hook(state: Int8State, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Sends a quarter of the bytes: `model.register_comm_hook(Int8State(), int8_hook)`.

    What rounding loses is added to the next step's gradients. All ranks get the same bits.
    """
    if not isinstance(state, Int8State):
        raise InvalidInput("pass an Int8State: model.register_comm_hook(Int8State(), int8_hook)")
    buffer = bucket.buffer()
    if buffer.is_sparse:
        work = state._collectives.allreduce([buffer.div_(state._collectives._size)])
    else:
        work = state._collectives.mean_in_int8(buffer, state._feedback_for(bucket))
    return work.get_future().then(lambda done: done.value()[0])
