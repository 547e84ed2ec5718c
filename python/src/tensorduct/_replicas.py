"""Several servers that can each take any call."""

from dataclasses import dataclass
from typing import Literal

from . import _native
from ._cluster import Addresses, targets
from ._endpoint import BaseEndpoint


@dataclass(frozen=True)
class ReplicaStatus:
    """What a client knows of one replica."""

    address: str
    state: Literal["unreachable", "ready", "not ready", "leaving", "silent"]
    calls_in_flight: int
    error: str | None
    """Why it is unreachable."""


class Replicas:
    """Servers that can each take any call. A `Client` takes this in place of an address.

    A name stands for all of its addresses, and is looked up again every few seconds. Calls go
    mostly to the replicas that answer soonest, and move away from one that is dead, frozen or
    leaving where that is safe.
    """

    def __init__(
        self, endpoint: BaseEndpoint, addresses: Addresses, *, service: str | None = None
    ) -> None:
        """Connects to each of `addresses`, and watches it until this and its clients are dropped."""
        self._native = _native.Replicas(endpoint._native, targets(addresses), service)
        self._endpoint = endpoint._native

    def set(self, addresses: Addresses) -> None:
        """Replaces the addresses. A replica that is left out finishes the calls that it has."""
        self._native.set(targets(addresses))

    def status(self) -> list[ReplicaStatus]:
        """What is known of each replica now."""
        return [ReplicaStatus(*fields) for fields in self._native.status()]
