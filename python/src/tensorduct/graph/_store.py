"""One copy of a graph for all processes of a host."""

from collections.abc import Mapping, Sequence
from typing import Literal, Self

from .. import _exit, _housekeeping, _native
from .._closing import Closing
from .._message import TensorLike
from .._native import SharedTensor
from ._graph import Graph

Domain = Literal["node", "edge"]


class StoreServer(Closing):
    """Serves a graph to the processes of this user on this host, until it is closed or dropped."""

    def __init__(self, native: _native.StoreServer) -> None:
        self._native = native

    @classmethod
    def publish(
        cls,
        name: str,
        graph: Graph,
        *,
        workers: int,
        node_features: Mapping[str, TensorLike] | None = None,
        edge_features: Mapping[str, TensorLike] | None = None,
    ) -> Self:
        """Copies `graph` and its features into shared memory, for a number of `workers`."""
        features = [("node", *feature) for feature in (node_features or {}).items()]
        features += [("edge", *feature) for feature in (edge_features or {}).items()]
        future = _native.StoreServer.publish(name, graph._native, workers, features)
        _housekeeping.start()
        return cls(future.run(None))

    def wait(self) -> None:
        """Waits until all workers have come and gone, and closes. An error lists those that died."""
        self._native.wait().run(None)

    def close(self) -> None:
        """Frees the name. What workers have attached stays valid."""
        self._native.close().run(None)


class Store(Closing):
    """A worker's place in a graph store. Its graph and features stay valid after it has left."""

    def __init__(self, native: _native.Store) -> None:
        self._native = native
        _exit.note_work(native, _native.Store.close)

    @classmethod
    def attach(cls, name: str, *, timeout: float = 60.0) -> Self:
        """Joins the store called `name`, waiting up to `timeout` for it to be published."""
        future = _native.Store.attach(name, timeout)
        _housekeeping.start()
        return cls(future.run(None))

    @property
    def graph(self) -> Graph:
        """The graph, in shared memory that no process can change."""
        return Graph(self._native.graph())

    @property
    def rank(self) -> int:
        """This worker's id, in the order of arrival."""
        return self._native.rank

    @property
    def num_workers(self) -> int:
        """How many workers the store is for."""
        return self._native.num_workers

    def feature_names(self, domain: Domain = "node") -> list[str]:
        """The names of the features of the nodes, or of the edges."""
        return [name for owner, name in self._native.features().run(None) if owner == domain]

    def feature(self, name: str, domain: Domain = "node") -> SharedTensor:
        """Maps a feature, which every worker may read and write."""
        return self._native.feature(domain, name).run(None)

    def create_zeros(
        self,
        name: str,
        row_shape: Sequence[int],
        dtype: object = "float32",
        domain: Domain = "node",
    ) -> SharedTensor:
        """Creates a feature of zeros, or maps it as it is if it exists."""
        return self._native.create_zeros(domain, name, dtype, list(row_shape)).run(None)

    def create_from(self, name: str, values: TensorLike, domain: Domain = "node") -> SharedTensor:
        """Creates a feature from `values`, or maps it as it is if it exists."""
        return self._native.create_from(domain, name, values).run(None)

    def barrier(self, *, timeout: float = 1800.0) -> None:
        """Waits for every worker. After it, each sees the others' earlier writes."""
        self._native.barrier(timeout).run(None)

    def close(self) -> None:
        """Leaves the store."""
        self._native.close().run(None)
