"""Sends a file, a folder or named tensors to any number of receivers, and only what they lack.

What is sent is one version: a path, or a dict of tensors. docs/transfer.md is the guide.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from . import _native
from ._closing import Closing
from ._cluster import Addresses, AddressLike, FilePath, Peer, local, target, targets
from ._endpoint import BaseEndpoint
from ._errors import Error, InvalidInput
from ._message import Named, pairs
from ._native import Tensor

__all__ = ["Incoming", "Outcome", "Progress", "Receiver", "Sender", "Summary", "send"]

Version = FilePath | Named


@dataclass(frozen=True)
class Summary:
    """How one receiver came by a version."""

    items: int
    """How many files or tensors the version has."""
    bytes: int
    bytes_sent: int
    """What crossed to the receiver, from anyone."""
    bytes_relayed: int
    """The part of that which came from other receivers."""
    bytes_reused: int
    """What did not have to cross, since the receiver held it."""


@dataclass(frozen=True)
class Outcome:
    """What became of one receiver: either the version is in place there, or there is an error."""

    receiver: str
    summary: Summary | None
    error: Error | None


class Progress(NamedTuple):
    """The bytes that have arrived or been reused, and those that are to."""

    done: int
    total: int


def send(
    endpoint: BaseEndpoint, version: Version, to: Addresses, *, base: Version | None = None
) -> list[Outcome]:
    """Sends `version` to the receivers that listen at `to`, and returns once it is in place at all.

    If some fail, the first error is raised once the others are done.
    """
    with Sender.dial(endpoint, version, to, base=base) as sender:
        return sender.finish()


class Sender(Closing):
    """One version on its way, in the background. Iterating gives each receiver's `Outcome`.

    A receiver that holds the earlier version `base` is sent only the values that differ. Tensors are
    read until the last outcome, and must not be written before then.
    """

    def __init__(self, native: _native.TransferSender) -> None:
        self._native = native
        self._outcomes: list[Outcome] = []

    @classmethod
    def dial(
        cls, endpoint: BaseEndpoint, version: Version, to: Addresses, *, base: Version | None = None
    ) -> Self:
        """Starts to send to the receivers that listen at `to`."""
        given = _given(version), None if base is None else _given(base)
        return cls(_native.TransferSender.dial(endpoint._native, *given, targets(to)).run(None))

    @classmethod
    def listen(
        cls,
        endpoint: BaseEndpoint,
        version: Version,
        address: AddressLike,
        *,
        receivers: int = 1,
        base: Version | None = None,
    ) -> Self:
        """Listens, and sends to so many `receivers` that dial it, each as soon as it comes."""
        given = _given(version), None if base is None else _given(base)
        count = _count("receivers", receivers)
        future = _native.TransferSender.listen(endpoint._native, *given, local(address), count)
        return cls(future.run(None))

    @property
    def address(self) -> str | None:
        """The address that it listens on, unless it dials."""
        return self._native.address

    @property
    def progress(self) -> Progress:
        """How far all receivers together have got."""
        return Progress(*self._native.progress())

    def next_outcome(self, timeout: float | None = None) -> Outcome | None:
        """The next receiver to succeed or fail, or None once all have. A timeout ends nothing."""
        fields = self._native.next_outcome().run(timeout, "a receiver's outcome")
        if fields is None:
            return None
        receiver, summary, error = fields
        self._outcomes.append(Outcome(receiver, Summary(*summary) if summary else None, error))
        return self._outcomes[-1]

    def finish(self) -> list[Outcome]:
        """Waits for all receivers, and returns their outcomes, or raises the first one's error."""
        for _ in self:
            pass
        errors = [outcome.error for outcome in self._outcomes if outcome.error]
        for other in errors[1:]:
            errors[0].add_note(f"Another receiver failed too: {other}")
        if errors:
            raise errors[0]
        return list(self._outcomes)

    def close(self) -> None:
        """Waits for the receivers that are not done, and raises the error of the first that fails."""
        errors = [outcome.error for outcome in self if outcome.error]
        if errors:
            raise errors[0]

    def abort(self) -> None:
        """Ends the transfer now. Receivers of files keep what they have, for another try."""
        self._native.close().run(None)

    def __iter__(self) -> Iterator[Outcome]:
        return iter(self.next_outcome, None)

    def _abandon(self) -> None:
        self.abort()


class Incoming:
    """A version that a sender offers. None of it has been sent yet."""

    def __init__(self, native: _native.TransferIncoming) -> None:
        self._native = native

    @property
    def sender(self) -> Peer:
        """Who offers it."""
        return Peer(*self._native.sender)

    @property
    def is_tensors(self) -> bool:
        """Whether it is for `tensors`. If not, it is a file or a folder, for `save`."""
        return self._native.is_tensors

    @property
    def items(self) -> int:
        """How many files or tensors it has."""
        return self._native.items

    @property
    def progress(self) -> Progress:
        """How far it has got, and its size. Any thread may ask."""
        return Progress(*self._native.progress())

    def save(self, path: FilePath) -> Summary:
        """Puts the file or the folder at `path`, whole or not at all."""
        return Summary(*self._native.save(path).run(None))

    def tensors(self, held: Named | None = None) -> tuple[dict[str, Tensor], Summary]:
        """Takes named tensors into new memory.

        `held` are those of an earlier version. They are only read, and only until this returns.
        """
        tensors, summary = self._native.tensors([] if held is None else pairs(held)).run(None)
        return dict(tensors), Summary(*summary)

    def refuse(self, reason: str) -> None:
        """Declines it. The sender gets `Refused`, with `reason`."""
        self._native.refuse(reason).run(None)


class Receiver(Closing):
    """Takes versions from senders, one after another.

    It refuses one of more than `max_items` files or tensors, or more than `max_bytes`. Unless `relay`
    is false, it exchanges blocks with the other receivers of a transfer.
    """

    def __init__(self, native: _native.TransferReceiver) -> None:
        self._native = native

    @classmethod
    def listen(
        cls,
        endpoint: BaseEndpoint,
        address: AddressLike,
        *,
        max_items: int | None = None,
        max_bytes: int | None = None,
        relay: bool = True,
    ) -> Self:
        """Listens for senders that dial."""
        return cls(_open(endpoint, address, False, max_items, max_bytes, relay))

    @classmethod
    def dial(
        cls,
        endpoint: BaseEndpoint,
        address: AddressLike,
        *,
        max_items: int | None = None,
        max_bytes: int | None = None,
        relay: bool = True,
    ) -> Self:
        """Takes versions from the senders that listen at `address`. Each `accept` dials."""
        return cls(_open(endpoint, address, True, max_items, max_bytes, relay))

    @property
    def address(self) -> str | None:
        """The address that it listens on, unless it dials."""
        return self._native.address

    def check_destination(self, path: FilePath) -> None:
        """Fails if no version could be put at `path`."""
        self._native.check_destination(path).run(None)

    def accept(self, timeout: float | None = None) -> Incoming:
        """Waits for the next offer. A timeout loses none."""
        return Incoming(self._native.accept().run(timeout, "a sender"))

    def close(self) -> None:
        """Stops taking versions. It stays up to 2 s for other receivers that fetch from it."""
        self._native.close().run(None)


def _given(version: Version) -> "_native.Version":
    return version if isinstance(version, str | os.PathLike) else pairs(version)


def _count(name: str, value: int) -> int:
    if not isinstance(value, int) or not 0 <= value < 2**64:
        raise InvalidInput(f"{name} must be a whole number that is not negative, not {value!r}")
    return value


def _open(
    endpoint: BaseEndpoint,
    address: AddressLike,
    dials: bool,
    max_items: int | None,
    max_bytes: int | None,
    relay: bool,
) -> _native.TransferReceiver:
    items = None if max_items is None else _count("max_items", max_items)
    size = None if max_bytes is None else _count("max_bytes", max_bytes)
    future = _native.TransferReceiver.open(
        endpoint._native, target(address), dials, (items, size), relay
    )
    return future.run(None)
