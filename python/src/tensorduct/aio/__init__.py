"""Pipes and RPC for asyncio.

Each call means what its blocking twin does. Give one a deadline with `asyncio.timeout`: cancelling
it never loses a message, or sends part of one.
"""

from . import rpc
from ._pipes import Endpoint, Listener, Pipe, Sent

__all__ = ["Endpoint", "Listener", "Pipe", "Sent", "rpc"]
