"""Collective operations, in fixed and elastic groups."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, Self, TypeVar

from . import _exit, _native, _progress, _threads
from ._closing import Closing
from ._cluster import Addresses, AddressLike, local, targets
from ._endpoint import BaseEndpoint
from ._message import Encoding, Named, TensorLike, pairs
from ._native import Feedback, Tensor

ReduceOp = Literal["sum", "mean", "product", "min", "max", "bit_and", "bit_or", "bit_xor"]
Tensors = TensorLike | Iterable[TensorLike] | Mapping[str, TensorLike]
R = TypeVar("R")


@dataclass(frozen=True)
class Outcome:
    """What an operation has done."""

    contributors: list[int]
    """The ranks that took part, the same on all. For `recv` it is the sender."""
    newcomers: list[int]
    """The ranks that a `sync` has admitted."""
    tensors: list[Tensor]
    """What was received, unless it works in place: the first contributor's, then the second's."""

    @property
    def count(self) -> int:
        """How many contributed."""
        return len(self.contributors)


class Operation:
    """An operation in flight. It finishes whether or not it is waited for."""

    def __init__(self, future: "_native.Future[_native.OutcomeFields]") -> None:
        self._future = future
        self._lock = threading.Lock()
        # None once they have been started.
        self._callbacks: list[Callable[[], object]] | None = []
        _exit.note_operation(self)
        _progress.watch(future, self._start_callbacks)

    def wait(self, timeout: float | None = None) -> Outcome:
        """Waits for the outcome. After a timeout or Ctrl-C, the operation goes on."""
        return Outcome(*self._future.result(timeout))

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._future.wait(0)

    def cancel(self) -> None:
        """Takes the tensors back now. The operation goes on with a copy, for the others' sake."""
        self._future.cancel()

    def add_done_callback(self, callback: Callable[[], object]) -> None:
        """Calls `callback` once it is done, on another thread. It may wait for other operations."""
        with self._lock:
            if self._callbacks is not None:
                return self._callbacks.append(callback)
        _threads.submit(callback)

    def _start_callbacks(self) -> None:
        with self._lock:
            callbacks = self._callbacks or []
            self._callbacks = None
        for callback in callbacks:
            _threads.submit(callback)


class Calls(Generic[R]):
    """A group's operations. All members must call the same collective ones in the same order.

    `tensors` is one tensor, or a list or a dict of them. With a lossy `encoding`, floats travel in
    that. A `timeout` is how long to wait for the others to call, in place of the group's.
    """

    def __init__(self, native: _native.Group) -> None:
        self._native = native

    def _finish(self, future: "_native.Future[_native.OutcomeFields]") -> R:
        raise NotImplementedError

    def all_reduce(
        self,
        tensors: Tensors,
        op: ReduceOp = "sum",
        *,
        encoding: Encoding | None = None,
        feedback: Feedback | None = None,
        timeout: float | None = None,
    ) -> R:
        """Replaces each element by its reduction over all members, with the same bits on all.

        `op` is "sum", "mean", "product", "min", "max", "bit_and", "bit_or" or "bit_xor".
        """
        group = self._native.with_options(encoding, feedback, timeout)
        return self._finish(group.all_reduce(_labelled(tensors), op))

    def reduce(
        self,
        tensors: Tensors,
        root: int,
        op: ReduceOp = "sum",
        *,
        encoding: Encoding | None = None,
        feedback: Feedback | None = None,
        timeout: float | None = None,
    ) -> R:
        """As `all_reduce`, but only the tensors of the rank `root` change."""
        group = self._native.with_options(encoding, feedback, timeout)
        return self._finish(group.reduce(_labelled(tensors), op, root))

    def broadcast(
        self,
        tensors: Tensors,
        root: int,
        *,
        encoding: Encoding | None = None,
        timeout: float | None = None,
    ) -> R:
        """Fills every member's tensors with those of the rank `root`."""
        group = self._native.with_options(encoding, None, timeout)
        return self._finish(group.broadcast(_labelled(tensors), root))

    def all_gather(
        self, tensors: Tensors, *, encoding: Encoding | None = None, timeout: float | None = None
    ) -> R:
        """Gives every member the tensors of all, which have the same shapes."""
        group = self._native.with_options(encoding, None, timeout)
        return self._finish(group.all_gather(_labelled(tensors)))

    def gather(
        self,
        tensors: Tensors,
        root: int,
        *,
        encoding: Encoding | None = None,
        timeout: float | None = None,
    ) -> R:
        """As `all_gather`, but only the rank `root` gets them."""
        group = self._native.with_options(encoding, None, timeout)
        return self._finish(group.gather(_labelled(tensors), root))

    def scatter(
        self,
        parts: Sequence[TensorLike],
        root: int,
        *,
        encoding: Encoding | None = None,
        timeout: float | None = None,
    ) -> R:
        """Gives each member its tensor of the `parts` of the rank `root`. The others pass `[]`."""
        group = self._native.with_options(encoding, None, timeout)
        return self._finish(group.scatter(_labelled(parts), root))

    def reduce_scatter(
        self,
        parts: Sequence[TensorLike],
        op: ReduceOp = "sum",
        *,
        encoding: Encoding | None = None,
        feedback: Feedback | None = None,
        timeout: float | None = None,
    ) -> R:
        """Gives each member the reduction of the tensors that all have for it in `parts`."""
        group = self._native.with_options(encoding, feedback, timeout)
        return self._finish(group.reduce_scatter(_labelled(parts), op))

    def all_to_all(
        self,
        parts: Sequence[TensorLike],
        *,
        encoding: Encoding | None = None,
        timeout: float | None = None,
    ) -> R:
        """Gives each member the tensors that all have for it in `parts`, of any shapes."""
        group = self._native.with_options(encoding, None, timeout)
        return self._finish(group.all_to_all(_labelled(parts)))

    def barrier(self, *, timeout: float | None = None) -> R:
        """Waits until all members have called it."""
        return self._finish(self._native.with_options(None, None, timeout).barrier())

    def sync(self, state: Named, *, check: bool = False, timeout: float | None = None) -> R:
        """Admits newcomers to an elastic group, and fills their `state` with the members'.

        With no newcomer it takes a round trip, and moves nothing. Founders are given nothing, so
        they must start alike. With `check`, it fails for all if the members' states differ.
        """
        named = pairs(state)
        labelled = [(repr(name), tensor) for name, tensor in named]
        group = self._native.with_options(None, None, timeout)
        return self._finish(group.sync(labelled, [name for name, _ in named], check))

    def send(
        self,
        tensors: Tensors,
        to: int,
        tag: int = 0,
        *,
        encoding: Encoding | None = None,
        timeout: float | None = None,
    ) -> R:
        """Sends to the rank `to`, apart from the order of the collective operations."""
        group = self._native.with_options(encoding, None, timeout)
        return self._finish(group.send(_labelled(tensors), to, tag))

    def recv(self, source: int | None = None, tag: int = 0, *, timeout: float | None = None) -> R:
        """Receives the next message with `tag` from the rank `source`, or from any."""
        return self._finish(self._native.with_options(None, None, timeout).recv(source, tag))


class _Starting(Calls[Operation]):
    def __init__(self, group: "Group") -> None:
        super().__init__(group._native)

    def _finish(self, future: "_native.Future[_native.OutcomeFields]") -> Operation:
        return Operation(future)


class Group(Calls[Outcome], Closing):
    """One process's place in a group. Each operation blocks, and returns its `Outcome`.

    Ctrl-C gives the caller its tensors back at once, while the operation goes on with a copy.
    """

    def __init__(self, native: _native.Group) -> None:
        super().__init__(native)
        _exit.note_work(native, _native.Group.leave)

    @classmethod
    def join(
        cls,
        endpoint: BaseEndpoint,
        listen: AddressLike,
        meet: Addresses,
        size: int,
        *,
        rank: int | None = None,
        elastic: bool = False,
        min_size: int = 1,
        may_found: bool = True,
        name: str = "",
        timeout: float = 1800.0,
        join_timeout: float = 600.0,
    ) -> Self:
        """Listens on `listen`, and meets the others through any of the addresses in `meet`.

        The group is founded once `size` processes have met. A process that joins a running
        `elastic` group is a newcomer, whose first operation must be `sync`. `timeout` is how long
        an operation waits for the others to call it. docs/groups.md describes the other settings.
        """
        settings = {
            "rank": rank,
            "elastic": elastic,
            "min_size": min_size,
            "may_found": may_found,
            "name": name,
            "timeout": timeout,
            "join_timeout": join_timeout,
        }
        future = _native.Group.join(endpoint._native, local(listen), targets(meet), size, settings)
        return cls(future.run(None))

    @staticmethod
    def witness(
        endpoint: BaseEndpoint, listen: AddressLike, meet: Addresses, *, name: str = ""
    ) -> None:
        """Votes in an elastic group without holding data, until all of its members have left."""
        _native.Group.witness(endpoint._native, local(listen), targets(meet), name).run(None)

    @property
    def start(self) -> Calls[Operation]:
        """The same operations, which return at once: `group.start.all_reduce(grad).wait()`.

        Leave their tensors alone until they are done.
        """
        return _Starting(self)

    @property
    def rank(self) -> int | None:
        """This member's rank, which it keeps for life. A newcomer has none before its `sync`."""
        return self._native.rank

    @property
    def ranks(self) -> list[int]:
        """The members' ranks, as of the last operation. A lost member leaves a gap."""
        return self._native.ranks

    @property
    def size(self) -> int:
        """How many ranks there are."""
        return len(self.ranks)

    @property
    def is_open(self) -> bool:
        """False once this process has left, has been evicted, or the group has failed."""
        return self._native.is_open

    @property
    def address(self) -> str:
        """The address that this member listens on."""
        return self._native.address

    def subgroup(self, ranks: Sequence[int]) -> "Group":
        """A fixed group of the members in `ranks`, who all call this with the same list."""
        return Group(self._native.subgroup(list(ranks)).run(None))

    def leave(self) -> None:
        """Finishes what is in flight, leaves, and waits until the others have all that it sent."""
        self._native.leave().run(None)

    def close(self) -> None:
        """The same as `leave`."""
        self.leave()

    def _abandon(self) -> None:
        # Once it is polled, it leaves in the background.
        self._native.leave().wait(0)

    def _finish(self, future: "_native.Future[_native.OutcomeFields]") -> Outcome:
        return Outcome(*future.run(None))


def _labelled(tensors: Tensors) -> list[tuple[str, TensorLike]]:
    """Each tensor, after what an error calls it."""
    if hasattr(tensors, "__dlpack__") or not isinstance(tensors, Iterable):
        return [("the tensor", tensors)]  # type: ignore[list-item]
    if isinstance(tensors, Mapping):
        return [(repr(name), tensor) for name, tensor in tensors.items()]
    return [(f"tensor {place}", tensor) for place, tensor in enumerate(tensors)]
