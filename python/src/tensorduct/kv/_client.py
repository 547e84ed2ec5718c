"""The KV store's client and its tables."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from .. import _exit, _native
from .._closing import Closing
from .._cluster import Addresses, targets
from .._endpoint import BaseEndpoint
from .._message import Encoding, TensorLike
from .._native import SharedTensor, Tensor
from ._spec import OptimizerSettings, Rule, TableSpec, native_spec, rule_fields, rule_of

Ids = TensorLike | Sequence[int]


class Ack:
    """The servers' answer to a push. A failure that nobody waits for is raised by `flush`."""

    __slots__ = ("_future",)

    def __init__(self, future: "_native.Future[Any]") -> None:
        self._future = future

    def done(self) -> bool:
        """Whether the servers have answered. `wait` then returns or raises at once."""
        return self._future.wait(0)

    def wait(self, timeout: float | None = None) -> None:
        """Waits until the push is applied. An error's `shards` says what each server did."""
        self._future.result(timeout)


class Table:
    """A table as it was when it was opened. After a delete or a restore, open it again."""

    def __init__(self, native: _native.Table, client: "Client") -> None:
        self._native = native
        self._client = client

    @property
    def client(self) -> "Client":
        """The client that opened it."""
        return self._client

    @property
    def name(self) -> str:
        """The table's name."""
        return self._native.name

    @property
    def dtype(self) -> str:
        """The type of its elements."""
        return self._native.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """Its shape, rows first. A keyed table has 0 there; see `num_rows`."""
        return tuple(self._native.shape)

    @property
    def rule(self) -> Rule:
        """What a push does, as the table was created. `optimizer_settings` has the present numbers."""
        return rule_of(self._native.rule)

    @property
    def keyed(self) -> bool:
        """Whether it takes any 64-bit id."""
        return self._native.keyed

    @property
    def shards(self) -> dict[int, range]:
        """The rows of each server that holds some, by its id. A keyed table has buckets of ids."""
        return {server: range(start, end) for server, start, end in self._native.shards}

    def push(self, ids: Ids, rows: TensorLike, *, encoding: Encoding | None = None) -> Ack:
        """Queues a row for each of `ids`. Each server applies them whole, in order and once.

        Leave `rows` alone until the result's `wait`, or the client's `flush` or `barrier`.
        """
        return Ack(self._native.push(ids, rows, encoding).run(None))

    def pull(
        self,
        ids: Ids | None = None,
        *,
        encoding: Encoding | None = None,
        into: TensorLike | None = None,
    ) -> Tensor:
        """The rows `ids` in that order, or all rows, with this client's earlier pushes applied.

        With `into`, they are written to that contiguous tensor, which may be on a GPU. A keyed table
        needs `ids`, and makes the rows that it lacks.
        """
        return self._native.pull(ids, encoding, into, False).run(None)

    def peek(
        self, ids: Ids, *, encoding: Encoding | None = None, into: TensorLike | None = None
    ) -> Tensor:
        """As `pull`, but a keyed table makes no row.

        An id that has no row gets the values that its row would start with.
        """
        return self._native.pull(ids, encoding, into, True).run(None)

    def contains(self, ids: Ids) -> Tensor:
        """A bool for each of `ids`, which says whether it has a row."""
        return self._native.contains(ids).run(None)

    def ids(self) -> Tensor:
        """The ids of all its rows, as int64 in rising order. Those from 2**63 up are negative."""
        return self._native.ids().run(None)

    def num_rows(self) -> int:
        """How many rows it has."""
        return self._native.num_rows().run(None)

    def set_rate(self, rate: float) -> Ack:
        """Sets the learning rate for every client, in order with this client's pushes."""
        return Ack(self._native.set_rate(rate).run(None))

    def set_rule(self, rule: Rule) -> Ack:
        """As `set_rate`, for all of the rule's numbers. Its kind cannot change."""
        return Ack(self._native.set_rule(rule_fields(rule)).run(None))

    def set_weight_decay(self, weight_decay: float, *, decoupled: bool | None = None) -> Ack:
        """As `set_rate`, for the weight decay. By default `decoupled` is as the table was created."""
        decoupled = self._native.weight_decay[1] if decoupled is None else decoupled
        return Ack(self._native.set_weight_decay((weight_decay, decoupled)).run(None))

    def optimizer_settings(self) -> OptimizerSettings:
        """The present settings, with this client's earlier changes applied."""
        rule, decay = self._native.optimizer_settings().run(None)
        return OptimizerSettings(rule_of(rule), *decay)

    def attach(self, server: int = 0) -> SharedTensor:
        """Maps the rows of a shared table that `server` holds, which must run on this host."""
        return self._native.attach(server).run(None)

    def non_finite_pushes(self) -> int:
        """How many pushes to an optimizer have held a NaN or an infinity."""
        return self._native.non_finite_pushes().run(None)

    def __repr__(self) -> str:
        shape = f"row_shape={self.shape[1:]}" if self.keyed else f"shape={self.shape}"
        return f"Table({self.name!r}, dtype={self.dtype}, {shape})"


@dataclass(frozen=True)
class SnapshotVersion:
    """One version of a snapshot."""

    name: str
    version: int
    is_newest: bool
    tables: list[str]
    saved_at: float | None
    """In seconds since 1970."""
    problem: str | None
    """Why it cannot be restored, if its manifest is missing or damaged."""


class Client(Closing):
    """A connection to every server of a store. It reconnects by itself."""

    def __init__(self, native: _native.KvClient) -> None:
        self._native = native
        _exit.note_work(native, _native.KvClient.close)

    @classmethod
    def connect(
        cls,
        endpoint: BaseEndpoint,
        servers: Addresses,
        *,
        rank: int | None = None,
        timeout: float | None = None,
    ) -> Self:
        """Connects to `servers`, whose ids are their places, as the member `rank` of barriers.

        With a `timeout`, a pull may take that long. By default it fails after 30 s of no progress.
        """
        future = _native.KvClient.connect(endpoint._native, targets(servers), rank, timeout)
        return cls(future.run(None))

    def create(self, spec: TableSpec) -> Table:
        """Creates a table, or opens an equal one that exists. So every client may call it."""
        return Table(self._native.create(native_spec(spec)).run(None), self)

    def table(self, name: str) -> Table:
        """Opens a table."""
        return Table(self._native.table(name).run(None), self)

    def tables(self) -> list[Table]:
        """Opens every table."""
        return [Table(table, self) for table in self._native.tables().run(None)]

    def delete(self, name: str) -> None:
        """Deletes a table."""
        self._native.delete(name).run(None)

    def flush(self, timeout: float | None = None) -> None:
        """Waits for every earlier push, and raises the oldest failure that has not been seen."""
        self._native.flush().run(timeout)

    def barrier(self, ranks: Iterable[int] | None = None, *, timeout: float = 1800.0) -> None:
        """Waits for all clients, or for `ranks`. Their earlier pushes have then been applied."""
        self._native.barrier(None if ranks is None else list(ranks), timeout).run(None)

    def save(self, name: str) -> int:
        """Saves every table as a new version of the snapshot `name`, and returns its number."""
        return self._native.save(name).run(None)

    def restore(self, name: str, version: int | None = None) -> list[Table]:
        """Loads the newest version of the snapshot `name`, or `version`, and opens its tables."""
        return [Table(table, self) for table in self._native.restore(name, version).run(None)]

    def snapshots(self) -> list[SnapshotVersion]:
        """Every version of every snapshot."""
        return [SnapshotVersion(**fields) for fields in self._native.snapshots().run(None)]

    def delete_snapshot(self, name: str, version: int) -> None:
        """Deletes one version of a snapshot."""
        self._native.delete_snapshot(name, version).run(None)

    def shutdown_servers(self) -> None:
        """Sees this client's pushes through, and asks every server to shut down."""
        self._native.shutdown_servers().run(None)

    def close(self, timeout: float | None = None) -> None:
        """Flushes, and leaves."""
        self._native.close().run(timeout)

    def _abandon(self) -> None:
        # Once it is polled, it closes in the background.
        self._native.close().wait(0)
