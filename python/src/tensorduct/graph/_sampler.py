"""Samplers. They use no network, so a forked child may use them."""

import itertools
import random
from collections.abc import Sequence
from functools import partial
from typing import Any

from .. import _forks, _native
from .._errors import InvalidInput
from .._message import TensorLike
from ._graph import Graph, Ids, Subgraph


class Sampler:
    """Cuts subgraphs from a graph, drawing in-neighbours without replacement."""

    def __init__(
        self,
        graph: Graph,
        fanouts: Sequence[int],
        *,
        seed: int = 0,
        keep_nodes: bool = True,
        self_loops: bool = False,
        weights: TensorLike | Sequence[float] | None = None,
        negatives: int = 1,
        negatives_from: range | None = None,
    ) -> None:
        """Each of `fanouts` is the most edges that a node keeps in one hop, or -1 for all.

        The input layer's comes first, as in DGL. With `keep_nodes`, each block's sources begin
        with its destinations. `self_loops` adds a loop to each destination that drew none. The same
        `seed` gives the same series of draws.

        With `weights`, one for each edge by its id, edges are drawn in proportion to those and not
        uniformly. An edge of weight 0 is never drawn. `sample_edges` draws `negatives` pairs for
        each edge, with destinations among `negatives_from`, or else among all nodes.
        """
        nodes = range(graph.num_nodes) if negatives_from is None else negatives_from
        if not isinstance(nodes, range) or nodes.step != 1:
            raise InvalidInput(f"negatives_from must be a range with a step of 1, not {nodes!r}")
        if isinstance(fanouts, int) or isinstance(weights, str):
            raise InvalidInput("fanouts takes a number for each hop, and weights one for each edge")
        if negatives < 0 or any(fanout < -1 for fanout in fanouts):
            raise InvalidInput("negatives must be 0 or more, and each fan-out -1 or more")
        self._graph = graph
        self._weighted = None if weights is None else _native.WeightedGraph(graph._native, weights)
        self._fanouts = list(fanouts)
        self._seed = seed
        self._options: dict[str, Any] = {
            "keep_nodes": keep_nodes,
            "self_loops": self_loops,
            "negatives": negatives,
            "negatives_from": nodes,
        }
        self._copies = itertools.count()
        # A forked child has its own, as a thread of its parent's may have been in the other.
        self._by_process = {_forks.lineage(): self._new_native(seed)}

    def sample(self, seeds: Ids) -> Subgraph:
        """Samples the neighbourhood of `seeds`, without holding the GIL.

        Each forked or pickled copy of a sampler, such as a data loader's worker has, draws
        differently. Its draws depend only on `seed`, and on how many copies came before it.
        """
        return Subgraph(self._own().sample(seeds), {})

    def sample_edges(self, sources: Ids, destinations: Ids) -> Subgraph:
        """Samples what a model needs to predict the edge from each source to its destination.

        Every edge between the two nodes of such a pair is left out, in both directions. The
        subgraph's seeds are the ends of its `positive_pairs` and `negative_pairs`.
        """
        native, positive, negative = self._own().sample_edges(sources, destinations)
        return Subgraph(native, {"positive_pairs": positive, "negative_pairs": negative})

    def __reduce__(self) -> tuple[Any, ...]:
        seed = self._seed_for((_forks.lineage(), next(self._copies)))
        weights = None if self._weighted is None else self._weighted.weights()
        options: dict[str, Any] = self._options | {"seed": seed, "weights": weights}
        return partial(Sampler, self._graph, self._fanouts, **options), ()

    def _own(self) -> _native.Sampler:
        lineage = _forks.lineage()
        if lineage not in self._by_process:
            self._by_process.setdefault(lineage, self._new_native(self._seed_for(lineage)))
        return self._by_process[lineage]

    def _seed_for(self, copy: object) -> int:
        return random.Random(repr((self._seed, copy))).getrandbits(64)

    def _new_native(self, seed: int) -> _native.Sampler:
        limits = [None if fanout == -1 else fanout for fanout in self._fanouts]
        parent = self._graph._native if self._weighted is None else self._weighted
        options = self._options
        nodes = options["negatives_from"]
        negatives = (options["negatives"], nodes.start, nodes.stop)
        return _native.Sampler(
            parent, limits, seed, options["keep_nodes"], options["self_loops"], negatives
        )
