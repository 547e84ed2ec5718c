"""Moves tensors between processes and datacenters over encrypted QUIC.

An `Endpoint` holds the credentials. Pipes, groups, `rpc`, `queue`, `transfer`, `kv` and `graph` all
start from one. Their calls block, and `tensorduct.aio` has pipes and RPC for asyncio.
`tensorduct.torch` holds all that knows PyTorch.
"""

import importlib
from types import ModuleType

from . import graph, kv, queue, rpc, transfer
from ._cluster import Address, Hosts, Peer, Rank, generate_key
from ._endpoint import Endpoint, Listener
from ._errors import (
    Aborted,
    AddressInUse,
    AddressNotLocal,
    AlreadyExists,
    Authentication,
    Closed,
    Error,
    Evicted,
    InvalidInput,
    Io,
    NotFound,
    OutOfMemory,
    Overloaded,
    PeerLost,
    PermissionDenied,
    Protocol,
    Refused,
    TimedOut,
    TooLarge,
    Unreachable,
)
from ._group import Group, Operation, Outcome
from ._message import Descriptor, Message, Sent, TensorLike, TensorSpec
from ._metrics import serve_metrics
from ._native import Feedback, SharedTensor, Tensor
from ._native import __version__ as __version__
from ._pipe import Pipe
from ._stats import Ping, Stats

__all__ = [
    "Aborted",
    "Address",
    "AddressInUse",
    "AddressNotLocal",
    "AlreadyExists",
    "Authentication",
    "Closed",
    "Descriptor",
    "Endpoint",
    "Error",
    "Evicted",
    "Feedback",
    "Group",
    "Hosts",
    "InvalidInput",
    "Io",
    "Listener",
    "Message",
    "NotFound",
    "Operation",
    "OutOfMemory",
    "Outcome",
    "Overloaded",
    "Peer",
    "PeerLost",
    "PermissionDenied",
    "Ping",
    "Pipe",
    "Protocol",
    "Rank",
    "Refused",
    "Sent",
    "SharedTensor",
    "Stats",
    "Tensor",
    "TensorLike",
    "TensorSpec",
    "TimedOut",
    "TooLarge",
    "Unreachable",
    "generate_key",
    "graph",
    "kv",
    "queue",
    "rpc",
    "serve_metrics",
    "transfer",
]


def __getattr__(name: str) -> ModuleType:
    # These take long to import, and PyTorch may be missing.
    if name in ("aio", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
