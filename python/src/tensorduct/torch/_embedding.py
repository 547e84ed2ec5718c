"""An embedding whose weights are a table of the KV store."""

import collections
import math
from typing import NoReturn

import torch

from .. import InvalidInput
from .._message import Encoding
from ..kv import Ack, Table

# How many pushes may be unchecked. Older ones have long been answered, so checking costs no wait.
_UNCHECKED_PUSHES = 16


class Embedding(torch.nn.Module):
    """Looks up rows of `table`. The backward pass pushes their gradients to its servers.

    It has no parameters: the table's rule is its optimizer, and a snapshot is its checkpoint. A
    push that fails raises from a later forward pass, or from the client's `flush` or `barrier`.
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
        if not freeze and table.rule in ("add", "assign"):
            raise InvalidInput(
                f"the rule of the table {table.name!r} is {table.rule!r}, which does not take "
                "gradients; give it Sgd, Adagrad or Adam, or pass freeze=True"
            )
        self.table = table
        self.freeze = freeze
        self.num_embeddings, self.embedding_dim = table.shape[0], math.prod(table.shape[1:])
        self._push_encoding = push_encoding
        self._pull_encoding = pull_encoding
        self._pushes: collections.deque[Ack] = collections.deque()

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """A row for each of `ids`, which may have any shape, on the device of `ids`."""
        ids = torch.as_tensor(ids)
        while len(self._pushes) > _UNCHECKED_PUSHES:
            self._pushes.popleft().wait()
        distinct, places = ids.unique(return_inverse=True)
        distinct = distinct.cpu()
        rows = torch.from_dlpack(self.table.pull(distinct, encoding=self._pull_encoding))
        if torch.is_grad_enabled() and not self.freeze:
            rows.requires_grad_()
            rows.register_post_accumulate_grad_hook(lambda rows: self._push(distinct, rows))
        return rows.to(ids.device)[places]

    def _push(self, ids: torch.Tensor, rows: torch.Tensor) -> None:
        # The push reads the gradient later, so a second backward pass must not add to it.
        gradient, rows.grad = rows.grad, None
        assert gradient is not None
        self._pushes.append(self.table.push(ids, gradient, encoding=self._push_encoding))

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"an Embedding cannot be copied or pickled, as its weights are in the table "
            f"{self.table.name!r}; save the model's state_dict(), and the table with Client.save"
        )

    def extra_repr(self) -> str:
        """Describes the table."""
        return repr(self.table)
