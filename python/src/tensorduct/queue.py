"""The receiver queue: many senders, each with a rank, feed one fair and bounded queue."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

from . import _native
from ._closing import Closing
from ._cluster import Addresses, AddressLike, local, numbered
from ._endpoint import BaseEndpoint
from ._message import Encoding, Message, Named, Sent, incoming, outgoing

__all__ = ["Event", "Receiver", "Sender"]


class Event(NamedTuple):
    """The next message of one sender, or None if that sender has finished."""

    sender: int
    message: Message | None


class Sender(Closing):
    """A pipe to each of several receivers. An error names its receiver in `rank`."""

    def __init__(self, native: _native.QueueSender) -> None:
        self._native = native

    @classmethod
    def connect(
        cls, endpoint: BaseEndpoint, receivers: Addresses | Mapping[int, AddressLike], *, rank: int
    ) -> Self:
        """Connects as the sender `rank`. A receiver's id is its key, or its place in the list."""
        future = _native.QueueSender.connect(endpoint._native, rank, numbered(receivers))
        return cls(future.run(None))

    def send(
        self,
        receiver: int,
        tensors: Named | None = None,
        metadata: bytes | str | None = None,
        *,
        encoding: Encoding | None = None,
        timeout: float | None = None,
    ) -> Sent:
        """Queues a message for `receiver`, as `Pipe.send` does."""
        return Sent(self._native.send(receiver, outgoing(tensors, metadata, encoding)).run(timeout))

    def recv(self, receiver: int, timeout: float | None = None) -> Message | None:
        """The next reply from `receiver`, or None if it has closed."""
        return incoming(self._native.recv(receiver).run(timeout))

    def finish(self) -> None:
        """Tells every receiver that no more messages follow. Replies can still be received."""
        self._native.finish().run(None)

    def close(self, timeout: float | None = None) -> None:
        """Finishes, and waits until every receiver has taken every message."""
        self._native.close().run(timeout)

    def _abandon(self) -> None:
        self._native.abort().run(None)


class Receiver(Closing):
    """The messages of a known number of senders, in turn. Iterating gives each `Event`."""

    def __init__(self, native: _native.QueueReceiver) -> None:
        self._native = native

    @classmethod
    def listen(cls, endpoint: BaseEndpoint, address: AddressLike, *, senders: int) -> Self:
        """Listens for the senders whose ranks are below `senders`."""
        future = _native.QueueReceiver.listen(endpoint._native, local(address), senders)
        return cls(future.run(None))

    @property
    def address(self) -> str:
        """The address that senders connect to."""
        return self._native.address

    def wait_for_senders(self, timeout: float) -> None:
        """Waits until every sender has joined. At the timeout, the error lists who has not."""
        self._native.wait_for_senders(timeout).run(None)

    def recv(self, timeout: float | None = None) -> Event | None:
        """The next event, or None once every sender has ended.

        If a sender dies, this raises an error with its `rank`. Call it again for the others.
        """
        event = self._native.recv().run(timeout)
        return None if event is None else Event(event[0], incoming(event[1]))

    def reply(
        self,
        sender: int,
        tensors: Named | None = None,
        metadata: bytes | str | None = None,
        *,
        encoding: Encoding | None = None,
        timeout: float | None = None,
    ) -> Sent:
        """Queues a message for `sender`. While it waits for room, so does any `recv`."""
        return Sent(self._native.reply(sender, outgoing(tensors, metadata, encoding)).run(timeout))

    def close(self, timeout: float | None = None) -> None:
        """Stops receiving, and waits until the senders have taken every reply."""
        self._native.close().run(timeout)

    def __iter__(self) -> Iterator[Event]:
        return iter(self.recv, None)

    def _abandon(self) -> None:
        self._native.abort().run(None)
