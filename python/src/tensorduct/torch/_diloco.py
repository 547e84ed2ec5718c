"""DiLoCo (arXiv 2311.08105) in an elastic group."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch

from .. import Closed, Endpoint, Evicted, Feedback, Group, InvalidInput, PeerLost
from .._closing import Closing
from .._cluster import Addresses, AddressLike
from .._endpoint import BaseEndpoint
from .._threads import logger
from . import _optimizer_state

# Far from any tag that a program would choose for its own messages in the group.
_OPTIMIZER_TAG = 2**63 - 1


class DiLoCo(Closing):
    """Trains one model at several sites, which talk only once in many steps.

    Each site runs its own loop with its own data. After every `inner_steps` steps of `optimizer`,
    the sites average how far their weights have moved, and all take the same *outer step* of SGD
    with Nesterov momentum. Sites may die, leave and join, as long as more than half stay.

        with DiLoCo(model, optimizer, meet=["a:30050", "b:30050"], size=4) as diloco:
            while diloco.step < steps:
                model(next(batches)).backward()
                optimizer.step()
                optimizer.zero_grad()
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        meet: Addresses,
        size: int,
        listen: AddressLike = "0.0.0.0:30050",
        inner_steps: int = 500,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        encoding: Literal["f16", "bf16", "int8"] | None = None,
        state: Mapping[str, torch.Tensor] | None = None,
        endpoint: BaseEndpoint | None = None,
        **group_options: Any,
    ) -> None:
        """Joins the group, and returns once `model` has the weights that the others have.

        `meet`, `size`, `listen` and `group_options` are as for `Group.join`. A lossy `encoding`
        has error feedback. `state` is an earlier `state_dict`. Founders all start from the one
        that has got furthest, so they need not have the same seed or checkpoint.
        """
        if inner_steps < 1:
            raise InvalidInput(f"inner_steps must be 1 or more, not {inner_steps}")
        if encoding not in (None, "f16", "bf16", "int8"):
            raise InvalidInput(f"{encoding!r} is no encoding; use f16, bf16 or int8")
        self._trained = [p for p in model.parameters() if p.requires_grad]
        if not self._trained:
            raise InvalidInput("the model has no parameter that requires a gradient")
        optimized = {id(p) for group in optimizer.param_groups for p in group["params"]}
        if not any(id(parameter) in optimized for parameter in self._trained):
            raise InvalidInput("the optimizer has none of the model's parameters")
        self._frozen = [p for p in model.parameters() if not p.requires_grad]
        self._model = model
        self._optimizer = optimizer
        self._inner_steps = inner_steps
        self._outer_lr = outer_lr
        self._outer_momentum = outer_momentum
        self._encoding = encoding
        self._steps_in_round = 0

        # What all members hold alike. On the CPU, the frozen weights are the model's own memory.
        self._weights = self._flat_weights()
        self._momentum = torch.zeros_like(self._weights)
        self._step = torch.zeros((), dtype=torch.int64)
        self._buffers = [buffer.detach().to("cpu", copy=True) for buffer in self._model_buffers()]
        self._frozen_on_cpu = [parameter.detach().cpu() for parameter in self._frozen]
        if state is not None:
            self._load(state)

        endpoint = endpoint or Endpoint()
        self._join_group: Callable[[], Group] = lambda: Group.join(
            endpoint, listen, meet, size, elastic=True, **group_options
        )
        self._join()
        self._hook = optimizer.register_step_post_hook(lambda *_: self._after_step())

    @property
    def step(self) -> int:
        """How many inner steps the training has had. A newcomer starts where the others are."""
        return int(self._step) + self._steps_in_round

    @property
    def group(self) -> Group:
        """The group, whose `rank` tells the sites apart. After an eviction it is a new one."""
        return self._group

    def state_dict(self) -> dict[str, torch.Tensor]:
        """A copy of the weights, buffers and outer momentum after the last outer step."""
        return {name: tensor.clone() for name, tensor in self._changing_state().items()}

    def outer_step(self) -> None:
        """Takes an outer step now. All sites must, as when training ends between two."""
        step = self._step + self._steps_in_round
        moved = self._moved()
        for kept, buffer in zip(self._buffers, self._model_buffers()):
            kept.copy_(buffer.detach())
        try:
            self._group.all_reduce(moved, "mean", encoding=self._encoding, feedback=self._feedback)
            self._group.all_reduce(step, "max")
            # Each product is rounded before it is added, so every processor gets the same bits.
            self._momentum.mul_(self._outer_momentum).add_(moved)
            moved.add_(self._momentum * self._outer_momentum)
            self._weights.sub_(moved.mul_(self._outer_lr))
            self._step.copy_(step)
            if self._buffers:
                self._retry(lambda: self._group.broadcast(self._buffers, self._group.ranks[0]))
            self._sync()
        except Evicted as error:
            logger.warning("DiLoCo: this site is out of the group, and joins again: %s", error)
            return self._join()
        self._update_model()

    def close(self) -> None:
        """Leaves the group. The model keeps any steps that it has taken since the last outer one."""
        self._hook.remove()
        self._group.leave()

    def _after_step(self) -> None:
        self._steps_in_round += 1
        if self._steps_in_round >= self._inner_steps:
            self.outer_step()

    def _join(self) -> None:
        while True:
            self._group = self._join_group()
            self._feedback = Feedback()
            try:
                if self._group.rank is not None:
                    self._retry(self._copy_furthest_founder)
                self._sync()
                break
            except (Evicted, PeerLost) as error:
                logger.warning("DiLoCo: joining has failed, and is tried again: %s", error)
                self._group.leave()
        with torch.no_grad():
            for parameter, kept in zip(self._frozen, self._frozen_on_cpu):
                parameter.copy_(kept)
        self._update_model()

    def _sync(self) -> None:
        """Admits newcomers. Each also starts from one member's inner optimizer.

        A new Adam takes far larger steps for rare features than one that has seen the training.
        """
        outcome = self._group.sync(self._state())
        if not outcome.newcomers:
            return
        logger.info("DiLoCo: the ranks %s have joined", outcome.newcomers)
        giver = next(rank for rank in outcome.contributors if rank not in outcome.newcomers)
        if self._group.rank == giver:
            packed = _optimizer_state.pack(self._optimizer)
            for newcomer in outcome.newcomers:
                self._group.start.send(packed, newcomer, _OPTIMIZER_TAG)
        elif self._group.rank in outcome.newcomers:
            try:
                received = self._group.recv(giver, _OPTIMIZER_TAG).tensors
            except (PeerLost, Closed) as error:
                if not self._group.is_open:
                    raise
                return logger.warning("DiLoCo: this site keeps its own optimizer state: %s", error)
            _optimizer_state.load(self._optimizer, *map(torch.from_dlpack, received))

    def _copy_furthest_founder(self) -> None:
        outcome = self._group.all_gather(self._step)
        steps = [int(torch.from_dlpack(step)) for step in outcome.tensors]
        self._group.broadcast(self._state(), outcome.contributors[steps.index(max(steps))])

    def _retry(self, operation: Callable[[], object]) -> None:
        """Runs an operation with a root again for as long as its root is lost."""
        while True:
            try:
                operation()
                return
            except PeerLost:
                if not self._group.is_open:
                    raise

    def _model_buffers(self) -> list[torch.Tensor]:
        """The buffers that a checkpoint holds. A module may replace one, so they are not kept."""
        saved = self._model.state_dict(keep_vars=True)
        return [buffer for name, buffer in self._model.named_buffers() if name in saved]

    def _changing_state(self) -> dict[str, torch.Tensor]:
        state = {"weights": self._weights, "momentum": self._momentum, "step": self._step}
        return state | {f"buffer {place}": kept for place, kept in enumerate(self._buffers)}

    def _state(self) -> dict[str, torch.Tensor]:
        frozen = {f"frozen {place}": kept for place, kept in enumerate(self._frozen_on_cpu)}
        return self._changing_state() | frozen

    def _load(self, state: Mapping[str, torch.Tensor]) -> None:
        own = self._changing_state()
        if {name: t.shape for name, t in state.items()} != {
            name: t.shape for name, t in own.items()
        }:
            raise InvalidInput("the state is not that of a DiLoCo with this model")
        for name, tensor in own.items():
            tensor.copy_(state[name])

    def _flat_weights(self) -> torch.Tensor:
        size = sum(parameter.numel() for parameter in self._trained)
        flat = torch.empty(size, dtype=torch.float32, device="cpu")
        for piece, parameter in zip(self._pieces(flat), self._trained):
            piece.copy_(parameter.detach())
        return flat

    def _pieces(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """A view of `flat` for each trained parameter, in its shape."""
        pieces = flat.split([parameter.numel() for parameter in self._trained])
        return [piece.view(parameter.shape) for piece, parameter in zip(pieces, self._trained)]

    def _moved(self) -> torch.Tensor:
        """The model's weights at the start of the round, as it rounded them, less those of now."""
        moved = self._flat_weights().neg_()
        pieces = zip(self._trained, self._pieces(moved), self._pieces(self._weights))
        for parameter, piece, start in pieces:
            piece.add_(start.to(parameter.dtype).float())
        return moved

    def _update_model(self) -> None:
        self._steps_in_round = 0
        with torch.no_grad():
            for parameter, piece in zip(self._trained, self._pieces(self._weights)):
                parameter.copy_(piece)
            for buffer, kept in zip(self._model_buffers(), self._buffers):
                buffer.copy_(kept)
