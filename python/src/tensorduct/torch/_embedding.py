"""An embedding whose weights are a table of the KV store."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn, Self, overload

import torch

from .. import InvalidInput
from .._message import Encoding
from ..kv import Ack, Adam, Function, Sgd, Table

# How many pushes and changes may be unchecked. Older ones have long been answered, so checking
# costs no wait.
_UNCHECKED_PUSHES = 48


class Embedding(torch.nn.Module):
    """Looks up rows of `table`. The backward pass pushes their gradients to its servers.

    It has no parameters: the table's rule is its optimizer, and a snapshot is its checkpoint. A
    push that fails raises from a later forward pass, or from the client's `flush` or `barrier`.

    After `eval()`, or with no gradients, a lookup makes no row in a keyed table. A backward pass
    always does.
    `EmbeddingOptimizer` lets a scheduler set the table's learning rate.
    """

    def __init__(
        self,
        table: Table,
        *,
        freeze: bool = False,
        push_encoding: Encoding | None = None,
        pull_encoding: Encoding | None = None,
    ) -> None:
        """With `freeze`, nothing is pushed. Otherwise the table's rule must take gradients.

        Gradients travel in `push_encoding`, and rows in `pull_encoding`. Both default to exact.
        """
        super().__init__()
        if not freeze:
            _check_takes_gradients(table)
        self.table = table
        self.freeze = freeze
        self.num_embeddings, self.embedding_dim = table.shape[0], math.prod(table.shape[1:])
        self._push_encoding = push_encoding
        self._pull_encoding = pull_encoding
        self._pushes: collections.deque[Ack] = collections.deque()
        # Gives the settings that an EmbeddingOptimizer wants, if there is one.
        self._param_group: Callable[[], dict[str, Any]] | None = None

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """A row for each of `ids`, which may have any shape, on the device of `ids`."""
        ids = torch.as_tensor(ids)
        if ids.dtype == torch.uint64:
            ids = ids.view(torch.int64)
        while self._pushes and (len(self._pushes) > _UNCHECKED_PUSHES or self._pushes[0].done()):
            self._pushes.popleft().wait()
        distinct, places = ids.unique(return_inverse=True)
        distinct = distinct.cpu()
        learns = torch.is_grad_enabled() and not self.freeze
        read = self.table.pull if learns and self.training else self.table.peek
        rows = torch.from_dlpack(read(distinct, encoding=self._pull_encoding))
        if learns:
            rows.requires_grad_()
            rows.register_post_accumulate_grad_hook(lambda rows: self._push(distinct, rows))
        return rows.to(ids.device)[places]

    def _push(self, ids: torch.Tensor, rows: torch.Tensor) -> None:
        # The push reads the gradient later, so a second backward pass must not add to it.
        gradient, rows.grad = rows.grad, None
        assert gradient is not None
        self._send_settings()
        self._pushes.append(self.table.push(ids, gradient, encoding=self._push_encoding))

    def _send_settings(self) -> None:
        """Gives the table the optimizer's settings. It may have others by now, from anyone."""
        if self._param_group is None:
            return
        group = self._param_group()
        numbers = {"rate": float(group["lr"])}
        if "eps" in group:
            numbers["epsilon"] = float(group["eps"])
        if "betas" in group:
            numbers["beta1"], numbers["beta2"] = map(float, group["betas"])
        decay, decoupled = float(group["weight_decay"]), group["decoupled_weight_decay"]
        rule: Any = self.table.rule
        self._pushes.append(self.table.set_rule(dataclasses.replace(rule, **numbers)))
        self._pushes.append(self.table.set_weight_decay(decay, decoupled=decoupled))

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Sets `freeze` to the opposite. A parent module's `requires_grad_` does not reach it."""
        if requires_grad:
            _check_takes_gradients(self.table)
        self.freeze = not requires_grad
        return self

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"an Embedding cannot be copied or pickled, as its weights are in the table "
            f"{self.table.name!r}; save the model's state_dict(), and the table with Client.save"
        )

    def extra_repr(self) -> str:
        """Describes the table."""
        return repr(self.table)


class EmbeddingOptimizer(torch.optim.Optimizer):
    """Lets any of PyTorch's schedulers set the learning rates of a model's tables.

    It has a group for each `Embedding` in `model` that learns, with the settings that its table was
    created with: `lr`, `weight_decay`, `decoupled_weight_decay`, and `eps` and `betas` if its rule
    has them. Each backward pass uses the group's settings of that moment.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        """`model` may be an `Embedding` itself."""
        if not isinstance(model, torch.nn.Module):
            raise InvalidInput("pass the model itself, since an Embedding has no parameters")
        found = (module for module in model.modules() if isinstance(module, Embedding))
        embeddings = [embedding for embedding in found if not embedding.freeze]
        if not embeddings:
            raise InvalidInput("the model has no tensorduct Embedding that learns")
        groups = [_first_settings(embedding.table) for embedding in embeddings]
        # Schedulers look at the defaults to see what an optimizer has.
        shared = {key: value for key, value in groups[0].items() if all(key in g for g in groups)}
        super().__init__([{"params": [], **group} for group in groups], shared)
        for place, embedding in enumerate(embeddings):
            # Loading a state puts new groups in place of the old, so they are looked up each time.
            embedding._param_group = functools.partial(self._group, place)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Only calls `closure`, as the backward pass has taken the step. Schedulers expect it."""
        return None if closure is None else closure()

    def _group(self, place: int) -> dict[str, Any]:
        return self.param_groups[place]


def _check_takes_gradients(table: Table) -> None:
    if table.rule in ("add", "assign"):
        raise InvalidInput(
            f"the rule of the table {table.name!r} is {table.rule!r}, which does not take "
            "gradients; give it an optimizer such as Adam, or pass freeze=True"
        )


def _first_settings(table: Table) -> dict[str, Any]:
    rule = table.rule
    if isinstance(rule, str | Function):
        raise InvalidInput(f"the rule of the table {table.name!r} has no learning rate")
    settings: dict[str, Any] = {"lr": rule.rate}
    settings["weight_decay"], settings["decoupled_weight_decay"] = table._native.weight_decay
    if not isinstance(rule, Sgd):
        settings["eps"] = rule.epsilon
    if isinstance(rule, Adam):
        settings["betas"] = (rule.beta1, rule.beta2)
    return settings
