"""Pipes, with calls that block."""

from collections.abc import Iterator

from . import _native
from ._closing import Closing
from ._cluster import Peer
from ._message import (
    Descriptor,
    Encoding,
    Message,
    Named,
    Sent,
    descriptor,
    incoming,
    outgoing,
    pairs,
)
from ._stats import Stats

ABANDONED = "an exception ended its use"
_ALL_TAKEN = "the peer's program to take every message"


class Pipe(Closing):
    """An ordered, two-way channel of messages. One thread may send while another receives.

    A `timeout` is in seconds, and raises `TimedOut`. Neither that nor Ctrl-C loses a message, or
    sends part of one. Iterating gives each message until the peer has finished.
    """

    def __init__(self, native: _native.Pipe) -> None:
        self._native = native

    @property
    def peer(self) -> Peer:
        """Who is at the other end."""
        return Peer(*self._native.peer)

    def send(
        self,
        tensors: Named | None = None,
        metadata: bytes | str | None = None,
        *,
        encoding: Encoding | None = None,
        timeout: float | None = None,
    ) -> Sent:
        """Queues a message, waiting while the peer is too far behind.

        The tensors are not copied. Do not write to them until the result's `wait`, or `flush` or
        `close`, has returned. With a lossy `encoding`, the float32 tensors travel in that.
        """
        future = self._native.send(outgoing(tensors, metadata, encoding))
        return Sent(future.run(timeout, "the peer's program to take earlier messages"))

    def recv(self, timeout: float | None = None, *, into: Named | None = None) -> Message | None:
        """The next message, or None if the peer has finished.

        With `into`, the message lands in those tensors, which must be contiguous and have its
        names, dtypes and shapes. If they do not, it stays next in line. If the wait ends early,
        the message may still land in them, and the next `recv` returns it.
        """
        future = self._native.recv() if into is None else self._native.recv_into(pairs(into))
        return incoming(future.run(timeout, "a message"))

    def peek(self, timeout: float | None = None) -> Descriptor | None:
        """What the next message holds, which stays next in line. None if the peer has finished."""
        return descriptor(self._native.peek().run(timeout, "a message"))

    def refuse(self, reason: str, timeout: float | None = None) -> None:
        """Drops the next message and stops its upload. The peer's next `flush` or `close` fails."""
        self._native.refuse(reason).run(timeout)

    def flush(self, timeout: float | None = None) -> None:
        """Waits until the peer's program has taken every message that was sent."""
        self._native.flush().run(timeout, _ALL_TAKEN)

    def finish(self) -> None:
        """Tells the peer that no more messages follow. Its own can still be received."""
        self._native.finish().run(None)

    def close(self, timeout: float | None = None) -> None:
        """Stops receiving, finishes, and flushes. Success means that everything was delivered.

        After a timeout, calling it again goes on waiting.
        """
        self._native.close().run(timeout, _ALL_TAKEN)

    def abort(self, reason: str) -> None:
        """Ends both directions now. The peer gets `Aborted`, with `reason`."""
        self._native.abort(reason).run(None)

    def stats(self) -> Stats:
        """The pipe's counts and the state of its connection."""
        return Stats(**self._native.stats().run(None))

    def __iter__(self) -> Iterator[Message]:
        return iter(self.recv, None)

    def _abandon(self) -> None:
        self.abort(ABANDONED)
