"""Sending subgraphs from samplers to trainers."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

from .. import _native
from .._closing import Closing
from .._cluster import Addresses, AddressLike, local, numbered
from .._endpoint import BaseEndpoint
from ._graph import Subgraph


class Sample(NamedTuple):
    """A subgraph, and the rank that sent it."""

    subgraph: Subgraph
    sender: int


class EndOfEpoch(NamedTuple):
    """Every sender has ended this epoch, or has gone."""

    epoch: int


class Sender(Closing):
    """Sends subgraphs to several receivers. An error names its receiver in `rank`."""

    def __init__(self, native: _native.SubgraphSender) -> None:
        self._native = native

    @classmethod
    def connect(
        cls,
        endpoint: BaseEndpoint,
        receivers: Addresses | Mapping[int, AddressLike],
        *,
        rank: int,
        epoch: int = 0,
    ) -> Self:
        """Connects as the sender `rank`, which after a restart must say what `epoch` it is in.

        A receiver's id is its key, or its place in the list.
        """
        future = _native.SubgraphSender.connect(endpoint._native, rank, numbered(receivers), epoch)
        return cls(future.run(None))

    def send(self, receiver: int, subgraph: Subgraph, *, timeout: float | None = None) -> None:
        """Queues `subgraph`. Its features are not copied, so leave them alone until `close`."""
        features = list(subgraph.features.items())
        self._native.send(receiver, subgraph._native, features).run(timeout)

    def end_epoch(self, timeout: float | None = None) -> None:
        """Tells every receiver that this epoch has ended, and starts the next."""
        self._native.end_epoch().run(timeout)

    def close(self, timeout: float | None = None) -> None:
        """Waits until every receiver has taken everything."""
        self._native.close().run(timeout)

    def _abandon(self) -> None:
        self._native.abort().run(None)


class Receiver(Closing):
    """One fair, bounded queue of the subgraphs of a known number of senders, an epoch at a time."""

    def __init__(self, native: _native.SubgraphReceiver) -> None:
        self._native = native

    @classmethod
    def listen(
        cls,
        endpoint: BaseEndpoint,
        address: AddressLike,
        *,
        senders: int,
        parent_size: tuple[int, int] | None = None,
    ) -> Self:
        """Listens for the senders whose ranks are below `senders`.

        `parent_size` is the whole graph's numbers of nodes and edges. Ids past them are refused.
        """
        listen = _native.SubgraphReceiver.listen
        return cls(listen(endpoint._native, local(address), senders, parent_size).run(None))

    @property
    def address(self) -> str:
        """The address that senders connect to."""
        return self._native.address

    def wait_for_senders(self, timeout: float) -> None:
        """Waits until every sender has joined. At the timeout, the error lists who has not."""
        self._native.wait_for_senders(timeout).run(None)

    def recv(self, timeout: float | None = None) -> Sample | EndOfEpoch | None:
        """The next event, or None once every sender has ended.

        If a sender dies, this raises an error with its `rank`. Call it again for the others.
        """
        event = self._native.recv().run(timeout)
        if event is None:
            return None
        if isinstance(event, int):
            return EndOfEpoch(event)
        subgraph, features, sender = event
        return Sample(Subgraph(subgraph, dict(features)), sender)

    def epoch(self) -> Iterator[Subgraph]:
        """Each subgraph until this epoch ends, or every sender has."""
        while isinstance(event := self.recv(), Sample):
            yield event.subgraph

    def close(self) -> None:
        """Stops receiving."""
        self._native.close().run(None)

    def __iter__(self) -> Iterator[Sample | EndOfEpoch]:
        return iter(self.recv, None)
