"""Graphs, sampling, subgraph queues, and the store that shares a graph between processes."""

from ._graph import Block, Graph, Subgraph
from ._queue import EndOfEpoch, Receiver, Sample, Sender
from ._sampler import Sampler
from ._store import Store, StoreServer

__all__ = [
    "Block",
    "EndOfEpoch",
    "Graph",
    "Receiver",
    "Sample",
    "Sampler",
    "Sender",
    "Store",
    "StoreServer",
    "Subgraph",
]
