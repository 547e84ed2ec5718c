"""The calls of a torch.distributed backend, made on a group. PyTorch fixes their names."""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch

from .. import Feedback, Group, InvalidInput, Operation, Outcome
from .._group import ReduceOp
from ._monitored import monitored_barrier
from ._rendezvous import Node
from ._streams import nothing_to_write
from ._tensors import check_output, fill, flatten
from ._work import Work

Tensors = list[torch.Tensor]

_REDUCTIONS: dict[str, ReduceOp] = {
    "SUM": "sum",
    "PREMUL_SUM": "sum",
    "AVG": "mean",
    "PRODUCT": "product",
    "MIN": "min",
    "MAX": "max",
    "BAND": "bit_and",
    "BOR": "bit_or",
    "BXOR": "bit_xor",
}

# PyTorch's tags are 32-bit integers. Those above them are for monitored barriers.
_TAGS = 1 << 32


class Collectives:
    """The part that both kinds of backend class share. `opts` are PyTorch's options for a call."""

    def _connect(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        self._rank = rank
        self._size = size
        self._timeout = timeout.total_seconds()
        self._node: Node | None = Node.get(store)
        self._group: Group = self._node.join(store, rank, size, self._timeout)
        # The collective operations that may still be in flight. Each keeps itself alive until then.
        self._earlier: weakref.WeakSet[Work] = weakref.WeakSet()
        self._calls = 0
        self._monitored_tags = itertools.count(_TAGS)

    def getBackendName(self) -> str:
        return "tensorduct"

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        self._group.leave()
        self._node = None

    def abort(self) -> None:
        for work in list(self._earlier):
            work._operation.cancel()
        self._group._abandon()

    def _set_sequence_number_for_group(self) -> None:
        """Nothing needs doing, as all ranks count from 0."""

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        root = opts.rootRank if opts else 0
        flats = _in_place(tensors)
        operation = self._group.start.broadcast(flats, root, timeout=self._timeout_of(opts))
        return self._work("broadcast", operation, tensors, _write_back(tensors, flats))

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        if any(tensor.is_sparse for tensor in tensors):
            return self.allreduce_sparse(tensors, opts)
        flats = _premultiplied(_in_place(tensors, reduces=True), opts)
        op = _reduction(opts, tensors)
        operation = self._group.start.all_reduce(flats, op, timeout=self._timeout_of(opts))
        return self._work("all_reduce", operation, tensors, _write_back(tensors, flats))

    allreduce_coalesced = allreduce

    def allreduce_sparse(self, tensors: Tensors, opts: Any = None) -> Work:
        if len(tensors) != 1 or _op_name(opts) != "SUM":
            raise InvalidInput("a sparse all_reduce takes one tensor, and only sums it")
        own = tensors[0].detach().coalesce()
        parts = [flatten(own.indices()), flatten(own.values())] * self._size
        operation = self._group.start.all_to_all(parts, timeout=self._timeout_of(opts))

        def finish(outcome: Outcome) -> None:
            received = [torch.from_dlpack(part) for part in outcome.tensors]
            indices = torch.cat([part.view(own.sparse_dim(), -1) for part in received[::2]], dim=1)
            values = torch.cat(received[1::2]).view(own.dtype)
            values = values.view(indices.shape[1], *own.shape[own.sparse_dim() :])
            total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True)
            with torch.no_grad():
                tensors[0].copy_(total.coalesce())

        return self._work("all_reduce", operation, tensors, finish)

    def mean_in_int8(self, tensor: torch.Tensor, feedback: Feedback) -> Work:
        """An all-reduce for the DDP hook."""
        flats = _in_place([tensor], reduces=True)
        operation = self._group.start.all_reduce(
            flats, "mean", encoding="int8", feedback=feedback, timeout=self._timeout
        )
        return self._work("all_reduce", operation, [tensor], _write_back([tensor], flats))

    def reduce(self, tensors: Tensors, opts: Any = None) -> Work:
        root = opts.rootRank if opts else 0
        flats = _premultiplied(_in_place(tensors, reduces=True), opts)
        op = _reduction(opts, tensors)
        operation = self._group.start.reduce(flats, root, op, timeout=self._timeout_of(opts))
        finish = _write_back(tensors, flats) if root == self._rank else None
        return self._work("reduce", operation, tensors, finish)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        """`outputs` has a list for each input, with a tensor for each rank."""
        for tensor, by_rank in zip(inputs, outputs, strict=True):
            self._check_for_each_rank(by_rank, tensor.dtype)
            check_output(by_rank[self._rank], count=tensor.numel())
        flats = [flatten(tensor) for tensor in inputs]
        timeout = self._timeout_of(opts)
        if all(len({output.numel() for output in by_rank}) == 1 for by_rank in outputs):
            operation = self._group.start.all_gather(flats, timeout=timeout)
        else:
            operation = self._group.start.all_to_all(flats * self._size, timeout=timeout)
        in_order = [output for of_rank in zip(*outputs) for output in of_rank]
        return self._work("all_gather", operation, in_order, _fill_each(in_order))

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        """`outputs` has a list for each rank, with a tensor for each input."""
        if len(outputs) != self._size or any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise InvalidInput("the output needs a list for each rank, as long as the input")
        return self.allgather([list(by_rank) for by_rank in zip(*outputs)], inputs, opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        for output, tensor in zip(outputs, inputs, strict=True):
            check_output(output, tensor.dtype, tensor.numel() * self._size)
        flats = [flatten(tensor) for tensor in inputs]
        operation = self._group.start.all_gather(flats, timeout=self._timeout_of(opts))
        return self._work("all_gather", operation, outputs, _fill_each(outputs))

    def all_gather_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None
    ) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        root = opts.rootRank if opts else 0
        by_rank = outputs[0] if root == self._rank and outputs else []
        if root == self._rank:
            self._check_for_each_rank(by_rank, inputs[0].dtype, inputs[0].numel())
        return self._gather(by_rank, inputs[0], root, opts)

    def gather_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> Work:
        root = opts.rootRank if opts else 0
        if root == self._rank:
            check_output(output, tensor.dtype, tensor.numel() * self._size)
        return self._gather([output] if root == self._rank else [], tensor, root, opts)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        root = opts.rootRank if opts else 0
        check_output(outputs[0])
        parts = inputs[0] if root == self._rank and inputs else []
        if root == self._rank:
            self._check_parts(parts, outputs[0])
        flats = [flatten(part) for part in parts]
        operation = self._group.start.scatter(flats, root, timeout=self._timeout_of(opts))
        return self._work("scatter", operation, outputs, _fill_each(outputs))

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        """`inputs` has a list for each output, with a tensor for each rank."""
        for output, parts in zip(outputs, inputs, strict=True):
            self._check_parts(parts, output)
        by_output = [[flatten(part, reduces=True) for part in parts] for parts in inputs]
        return self._reduce_scatter(outputs, by_output, opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        for output, tensor in zip(outputs, inputs, strict=True):
            check_output(output, tensor.dtype)
            if tensor.numel() != output.numel() * self._size:
                raise InvalidInput(f"the input must be {self._size} times the size of the output")
        by_output = [flatten(tensor, reduces=True).tensor_split(self._size) for tensor in inputs]
        return self._reduce_scatter(outputs, by_output, opts)

    def reduce_scatter_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None
    ) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        self._check_for_each_rank(outputs, inputs[0].dtype if inputs else None)
        self._check_parts(inputs, outputs[self._rank])
        flats = [flatten(part) for part in inputs]
        operation = self._group.start.all_to_all(flats, timeout=self._timeout_of(opts))
        return self._work("all_to_all", operation, outputs, _fill_each(outputs))

    def all_to_all_single(
        self,
        output: torch.Tensor,
        tensor: torch.Tensor,
        output_sizes: list[int] | None,
        input_sizes: list[int] | None,
        opts: Any = None,
    ) -> Work:
        outputs = self._split(output, output_sizes)
        work = self.alltoall(outputs, self._split(tensor, input_sizes), opts)
        work._outputs = [output]
        return work

    def send(self, tensors: Tensors, destination: int, tag: int = 0) -> Work:
        flats = [flatten(tensor) for tensor in tensors]
        operation = self._group.start.send(flats, destination, tag % _TAGS, timeout=self._timeout)
        return Work("send", operation, tensors, None)

    def recv(self, tensors: Tensors, source: int | None, tag: int = 0) -> Work:
        for tensor in tensors:
            check_output(tensor)
        operation = self._group.start.recv(source, tag % _TAGS, timeout=self._timeout)
        return Work("recv", operation, tensors, _fill_each(tensors))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    def barrier(self, opts: Any = None) -> Work:
        # As with gloo, all earlier collective operations are done once it is.
        earlier = list(self._earlier)
        operation = self._group.start.barrier(timeout=self._timeout_of(opts))

        def finish(_: Outcome) -> None:
            while earlier:
                earlier.pop().settle()

        return Work("barrier", operation, [], finish)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """`timeout` is a time, or options that hold one."""
        time = getattr(timeout, "timeout", timeout)
        seconds = self._timeout if time is None or time < timedelta() else time.total_seconds()
        monitored_barrier(self._group, next(self._monitored_tags), seconds, wait_all_ranks)

    # The names that these calls had before PyTorch renamed them.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _work(
        self,
        name: str,
        operation: Operation,
        outputs: Tensors,
        finish: Callable[[Outcome], None] | None,
    ) -> Work:
        work = Work(name, operation, outputs, finish)
        self._earlier.add(work)
        self._calls += 1
        return work

    def _gather(self, outputs: Tensors, tensor: torch.Tensor, root: int, opts: Any) -> Work:
        operation = self._group.start.gather(flatten(tensor), root, timeout=self._timeout_of(opts))
        return self._work("gather", operation, outputs, _fill_each(outputs))

    def _reduce_scatter(
        self, outputs: Tensors, by_output: Sequence[Sequence[torch.Tensor]], opts: Any
    ) -> Work:
        parts = _premultiplied([part for of_rank in zip(*by_output) for part in of_rank], opts)
        op = _reduction(opts, outputs)
        operation = self._group.start.reduce_scatter(parts, op, timeout=self._timeout_of(opts))
        return self._work("reduce_scatter", operation, outputs, _fill_each(outputs))

    def _timeout_of(self, opts: Any) -> float:
        # PyTorch marks a timeout that is not set with a negative one.
        own = opts.timeout.total_seconds() if opts else 0
        return own if own > 0 else self._timeout

    def _check_for_each_rank(
        self, outputs: Tensors, dtype: torch.dtype | None, count: int = -1
    ) -> None:
        if len(outputs) != self._size:
            raise InvalidInput(f"there are {len(outputs)} outputs, but {self._size} ranks")
        for output in outputs:
            check_output(output, dtype, count)

    def _check_parts(self, parts: Tensors, own_output: torch.Tensor) -> None:
        if len(parts) != self._size:
            raise InvalidInput(f"there are {len(parts)} inputs, but {self._size} ranks")
        for part in parts:
            check_output(own_output, part.dtype)
        check_output(own_output, count=parts[self._rank].numel())

    def _split(self, tensor: torch.Tensor, sizes: list[int] | None) -> Tensors:
        """Views of the rows that go to each rank, or come from it."""
        rows = len(tensor)
        sizes = sizes or [rows // self._size] * self._size
        if len(sizes) != self._size or sum(sizes) != rows:
            raise InvalidInput(f"cannot split {rows} rows among {self._size} ranks as {sizes}")
        return list(tensor.detach().split_with_sizes(sizes))


def _in_place(tensors: Tensors, reduces: bool = False) -> Tensors:
    for tensor in tensors:
        check_output(tensor)
    return [flatten(tensor, reduces) for tensor in tensors]


def _write_back(tensors: Tensors, flats: Tensors) -> Callable[[Outcome], None]:
    """Finishes an operation in place, which has used copies of the tensors that are strided."""
    if all(tensor.data_ptr() == flat.data_ptr() for tensor, flat in zip(tensors, flats)):
        return nothing_to_write

    def finish(_: Outcome) -> None:
        for tensor, flat in zip(tensors, flats):
            if tensor.data_ptr() != flat.data_ptr():
                fill(tensor, [flat])

    return finish


def _fill_each(outputs: Tensors) -> Callable[[Outcome], None]:
    return functools.partial(_deal, outputs)


def _deal(outputs: Tensors, outcome: Outcome) -> None:
    """Deals the tensors that have arrived to the outputs in turn."""
    for place, output in enumerate(outputs):
        fill(output, outcome.tensors[place :: len(outputs)])


def _op_name(opts: Any) -> str:
    return str(getattr(opts.reduceOp, "op", opts.reduceOp).name) if opts else "SUM"


def _reduction(opts: Any, tensors: Tensors) -> ReduceOp:
    name = _op_name(opts)
    if name not in _REDUCTIONS:
        raise InvalidInput(f"there is no reduction {name}")
    if _REDUCTIONS[name] not in ("sum", "mean") and any(tensor.is_complex() for tensor in tensors):
        raise InvalidInput(f"complex numbers cannot be reduced by {name}")
    return _REDUCTIONS[name]


def _premultiplied(flats: Tensors, opts: Any) -> Tensors:
    if _op_name(opts) != "PREMUL_SUM":
        return flats
    _, factor = opts.reduceOp.__getstate__()
    return [flat * factor for flat in flats]
