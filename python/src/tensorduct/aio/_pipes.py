"""Endpoints, listeners and pipes for asyncio."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from .. import _native
from .._closing import AsyncClosing
from .._cluster import AddressLike, Peer, local, target
from .._endpoint import BaseEndpoint, ping
from .._message import Descriptor, Encoding, Message, Named, descriptor, incoming, outgoing, pairs
from .._pipe import ABANDONED
from .._stats import Ping, Stats
from ._bridge import run


class Endpoint(BaseEndpoint, AsyncClosing):
    """One process's presence on the network. It takes the arguments of `tensorduct.Endpoint`."""

    async def connect(self, address: AddressLike, *, service: str = "") -> "Pipe":
        """Opens a pipe. The server may start later, within the endpoint's `connect_timeout`."""
        return Pipe(await run(self._native.connect(target(address), service)))

    async def listen(self, address: AddressLike, *, service: str = "") -> "Listener":
        """Listens on a UDP address, which several services may share. Port 0 picks a free port."""
        return Listener(await run(self._native.listen(local(address), service)))

    async def ping(self, address: AddressLike) -> Ping:
        """Connects to `address` and times one round trip."""
        return ping(await run(self._native.ping(target(address))))

    async def close(self) -> None:
        """Gives queued messages `shutdown_grace` to leave, and ends all that uses the endpoint."""
        await run(self._native.close())


class Listener(AsyncClosing):
    """Accepts the pipes that are opened to one service."""

    def __init__(self, native: _native.Listener) -> None:
        self._native = native

    @property
    def address(self) -> str:
        """The address that it listens on."""
        return self._native.address

    async def accept(self) -> "Pipe":
        """Waits for the next pipe."""
        return Pipe(await run(self._native.accept()))

    async def close(self) -> None:
        """Stops listening. Pipes that were accepted go on."""
        await run(self._native.close())


class Sent:
    """Tells when the tensors of a message that is queued may be written again."""

    __slots__ = ("_released", "_waiting")

    def __init__(self, released: "_native.Future[Any]") -> None:
        self._released = released
        self._waiting: asyncio.Task[Any] | None = None

    async def wait(self) -> None:
        """Waits until the tensors are no longer read. That is no proof of delivery."""
        # One task does the waiting for all callers, so that none can cancel it for the others.
        self._waiting = self._waiting or asyncio.create_task(run(self._released))
        await asyncio.shield(self._waiting)

    def done(self) -> bool:
        """Whether the tensors are no longer read."""
        return self._released.wait(0)


class Pipe(AsyncClosing):
    """As `tensorduct.Pipe`. `async for` gives each message until the peer has finished."""

    def __init__(self, native: _native.Pipe) -> None:
        self._native = native

    @property
    def peer(self) -> Peer:
        """Who is at the other end."""
        return Peer(*self._native.peer)

    async def send(
        self,
        tensors: Named | None = None,
        metadata: bytes | str | None = None,
        *,
        encoding: Encoding | None = None,
    ) -> Sent:
        """Queues a message. Leave its tensors alone until the result's `wait`, or a `flush`."""
        return Sent(await run(self._native.send(outgoing(tensors, metadata, encoding))))

    async def recv(self, *, into: Named | None = None) -> Message | None:
        """The next message, or None if the peer has finished. With `into`, it lands in those."""
        future = self._native.recv() if into is None else self._native.recv_into(pairs(into))
        return incoming(await run(future))

    async def peek(self) -> Descriptor | None:
        """What the next message holds, which stays next in line. None if the peer has finished."""
        return descriptor(await run(self._native.peek()))

    async def refuse(self, reason: str) -> None:
        """Drops the next message and stops its upload. The peer's next `flush` or `close` fails."""
        await run(self._native.refuse(reason))

    async def flush(self) -> None:
        """Waits until the peer's program has taken every message that was sent."""
        await run(self._native.flush())

    async def finish(self) -> None:
        """Tells the peer that no more messages follow. Its own can still be received."""
        await run(self._native.finish())

    async def close(self) -> None:
        """Stops receiving, finishes, and flushes. Success means that everything was delivered."""
        await run(self._native.close())

    async def abort(self, reason: str) -> None:
        """Ends both directions now. The peer gets `Aborted`, with `reason`."""
        await run(self._native.abort(reason))

    async def stats(self) -> Stats:
        """The pipe's counts and the state of its connection."""
        return Stats(**await run(self._native.stats()))

    def __aiter__(self) -> AsyncIterator[Message]:
        return self

    async def __anext__(self) -> Message:
        message = await self.recv()
        if message is None:
            raise StopAsyncIteration
        return message

    async def _abandon(self) -> None:
        await self.abort(ABANDONED)
