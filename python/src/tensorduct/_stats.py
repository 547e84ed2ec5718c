"""What is known of a connection."""

from dataclasses import dataclass
from typing import Literal

from ._cluster import Peer

Health = Literal["ready", "not ready", "leaving"]


@dataclass(frozen=True)
class Stats:
    """A pipe's counts of messages, and the state of its connection. Times are in seconds."""

    messages_delivered: int
    messages_received: int
    bytes_sent: int
    bytes_received: int
    packets_sent: int
    packets_lost: int
    round_trip: float
    min_round_trip: float
    congestion_window: int
    mtu: int
    lanes: int
    data_path: Literal["network", "shared memory"] = "network"
    shared_bytes_sent: int = 0
    shared_bytes_received: int = 0
    carrier: Literal["udp", "tcp"] = "udp"


@dataclass(frozen=True)
class Ping:
    """The answer to `Endpoint.ping`."""

    round_trip: float
    peer: Peer
    stats: Stats
    health: Health = "ready"
    """The worst health of the services on the port that answered."""
