"""Graphs and subgraphs. They use no network, so a forked child may use them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any, Self

from .. import _native
from .._cluster import FilePath
from .._errors import NotFound
from .._message import TensorLike
from .._native import Tensor

Ids = TensorLike | Sequence[int]

_ARRAYS = (
    "indptr",
    "indices",
    "edge_ids",
    "node_mapping",
    "edge_mapping",
    "layer_offsets",
    "flow_offsets",
)


class Graph:
    """An immutable directed graph. Nodes and edges have ids from 0. Its arrays are copied."""

    def __init__(self, native: _native.Graph) -> None:
        self._native = native

    @classmethod
    def from_edges(cls, num_nodes: int, sources: Ids, destinations: Ids) -> Self:
        """A graph with an edge from each source to the destination in the same place."""
        return cls(_native.Graph.from_edges(num_nodes, sources, destinations))

    @classmethod
    def from_csr(cls, indptr: Ids, indices: Ids, edge_ids: Ids) -> Self:
        """A graph from compressed rows, with a row of incoming edges for each node."""
        return cls(_native.Graph.from_csr(indptr, indices, edge_ids))

    @classmethod
    def load(
        cls,
        path: FilePath,
        *,
        nodes: int | None = None,
        columns: tuple[int, int] | tuple[str, str] | None = None,
        skip_lines: int | None = None,
        row_per_end: bool | None = None,
        undirected: bool | None = None,
    ) -> Self:
        """Reads an edge list. If it is ambiguous, the error names the option that settles it."""
        options = {
            "nodes": nodes,
            "columns": None if columns is None else tuple(columns),
            "skip_lines": skip_lines,
            "row_per_end": row_per_end,
            "undirected": undirected,
        }
        return cls(_native.Graph.load(path, options))

    @property
    def num_nodes(self) -> int:
        """How many nodes it has."""
        return self._native.num_nodes

    @property
    def num_edges(self) -> int:
        """How many edges it has."""
        return self._native.num_edges

    def to_edge_index(self) -> Tensor:
        """A new tensor with a row of sources and a row of destinations, in the order of the ids."""
        return self._native.edge_index()

    def to_csr(self) -> tuple[Tensor, Tensor, Tensor]:
        """Copies of the three arrays that `from_csr` takes."""
        return self._native.csr()

    def __repr__(self) -> str:
        return f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph.from_csr, self.to_csr()


@dataclass(frozen=True)
class Block:
    """One hop of a subgraph, as a bipartite graph."""

    sources: Tensor
    """The parent's ids of the nodes that messages come from."""
    destinations: Tensor
    """The parent's ids of the nodes that messages go to."""
    edge_index: Tensor
    """As in PyG: a row of places in `sources`, and a row of places in `destinations`."""
    edge_ids: Tensor
    """Each edge's id in the parent, or -1 for a self-loop that was added."""

    @property
    def size(self) -> tuple[int, int]:
        """The numbers of sources and of destinations, as PyG's layers take them."""
        return self.sources.shape[0], self.destinations.shape[0]


class Subgraph:
    """The layers of nodes around some seeds, and the edges from each layer to the next."""

    def __init__(self, native: _native.Subgraph, features: Mapping[str, Any]) -> None:
        self._native = native
        self._features = dict(features)

    @classmethod
    def from_arrays(cls, **arrays: Ids) -> Self:
        """Checks and copies another sampler's output, with the names that `to_arrays` gives."""
        return cls(_native.Subgraph(list(arrays.items())), {})

    def to_arrays(self) -> dict[str, Tensor]:
        """Copies of its seven arrays, in the layout of DGL's NodeFlow."""
        return {name: self._native.array(name) for name in _ARRAYS}

    def with_features(self, **features: TensorLike) -> "Subgraph":
        """The same subgraph with these tensors too, which are sent with it."""
        return Subgraph(self._native, self._features | features)

    @property
    def features(self) -> Mapping[str, Any]:
        """The tensors that go with it, by name."""
        return MappingProxyType(self._features)

    @property
    def num_nodes(self) -> int:
        """How many nodes all of its layers have."""
        return self._native.num_nodes

    @property
    def num_edges(self) -> int:
        """How many edges it has."""
        return self._native.num_edges

    @cached_property
    def inputs(self) -> Tensor:
        """The parent's ids of the first layer, whose features a model needs."""
        return self._native.array("inputs")

    @cached_property
    def seeds(self) -> Tensor:
        """The parent's ids of the last layer."""
        return self._native.array("seeds")

    @cached_property
    def blocks(self) -> list[Block]:
        """Each hop, from the inputs to the seeds."""
        return [Block(*self._native.block(hop)) for hop in range(self._native.num_blocks)]

    @cached_property
    def nodes(self) -> Tensor:
        """The parent's ids of every layer in turn."""
        return self._native.array("node_mapping")

    @cached_property
    def edge_index(self) -> Tensor:
        """Every hop's edges as in PyG: two rows of places in `nodes`."""
        return self._native.edge_index()

    @property
    def positive_pairs(self) -> Tensor:
        """The edges that `Sampler.sample_edges` was given, as two rows of places in `seeds`."""
        return self._pairs("positive_pairs")

    @property
    def negative_pairs(self) -> Tensor:
        """The same for the negative pairs that it drew. Those of the first edge come first."""
        return self._pairs("negative_pairs")

    def _pairs(self, name: str) -> Tensor:
        if name not in self._features:
            raise NotFound(f"the subgraph has no {name}; those come from Sampler.sample_edges")
        pairs: Tensor = self._features[name]
        return pairs

    def __repr__(self) -> str:
        return f"Subgraph(num_nodes={self.num_nodes}, num_edges={self.num_edges})"

    def __reduce__(self) -> tuple[Any, ...]:
        # A data loader's workers hand their results over by pickle.
        return _rebuild, (self.to_arrays(), self._features)


def _rebuild(arrays: dict[str, Tensor], features: dict[str, Any]) -> Subgraph:
    return Subgraph.from_arrays(**arrays).with_features(**features)
