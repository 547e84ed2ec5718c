//! What can be observed of a pipe and its connection.

use std::{fmt, time::Duration};

use super::connect::Health;
use super::session::{Peer, PipeRef, Totals};
use crate::Carrier;

/// A snapshot of one pipe's counts, and of the connection that it shares with others.
///
/// The window and the counts of bytes and packets are sums over the lanes.
#[derive(Debug, Clone)]
pub struct Stats {
    delivered: u64,
    received: u64,
    copied: u64,
    totals: Totals,
}

/// The way that the tensors of large messages go. As a rule, those of 64 KiB or less take the network.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DataPath {
    /// Encrypted, over QUIC.
    Network,
    /// Through memory that only the two processes have. See
    /// [`Config::shared_memory`](crate::Config::shared_memory).
    SharedMemory,
}

impl fmt::Display for DataPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Network => "network",
            Self::SharedMemory => "shared memory",
        })
    }
}

impl Stats {
    pub(super) fn of(pipe: &PipeRef) -> Self {
        let (delivered, received, copied) =
            pipe.change(|pipe, _| (pipe.delivered(), pipe.received(), pipe.copied()));
        Self { delivered, received, copied, totals: pipe.totals() }
    }

    /// How many of this pipe's messages the peer is known to have taken or refused.
    pub fn messages_delivered(&self) -> u64 {
        self.delivered
    }

    /// How many messages this end of the pipe has taken or refused.
    pub fn messages_received(&self) -> u64 {
        self.received
    }

    /// How many received messages had to be copied into the caller's buffers, instead of landing
    /// in them. [`Pipe::post`](crate::Pipe::post) says when that happens.
    pub fn messages_copied(&self) -> u64 {
        self.copied
    }

    /// How many connections carry the pipe now. See [`Config::lanes`](crate::Config::lanes).
    pub fn lanes(&self) -> usize {
        self.totals.lanes
    }

    /// What the connection's packets travel over.
    pub fn carrier(&self) -> Carrier {
        self.totals.path.carrier
    }

    /// The way that large messages go now.
    pub fn data_path(&self) -> DataPath {
        if self.totals.shares_memory { DataPath::SharedMemory } else { DataPath::Network }
    }

    /// The part of [`bytes_sent`](Self::bytes_sent) that went through shared memory.
    pub fn shared_bytes_sent(&self) -> u64 {
        self.totals.shared_bytes.sent
    }

    /// The part of [`bytes_received`](Self::bytes_received) that came through shared memory.
    pub fn shared_bytes_received(&self) -> u64 {
        self.totals.shared_bytes.received
    }

    /// The smoothed round trip, queues included.
    pub fn round_trip(&self) -> Duration {
        self.totals.path.rtt
    }

    /// The shortest round trip seen.
    pub fn min_round_trip(&self) -> Duration {
        self.totals.path.min_rtt
    }

    /// The largest UDP payload known to cross the path. It climbs for a few round trips.
    pub fn mtu(&self) -> usize {
        self.totals.path.mtu.into()
    }

    /// How many bytes congestion control allows in flight.
    pub fn congestion_window(&self) -> u64 {
        self.totals.path.window
    }

    /// UDP payload sent, with headers and repairs, and tensors sent through shared memory.
    pub fn bytes_sent(&self) -> u64 {
        self.totals.bytes_sent()
    }

    /// The same for what was received.
    pub fn bytes_received(&self) -> u64 {
        self.totals.bytes_received()
    }

    /// Packets sent.
    pub fn packets_sent(&self) -> u64 {
        self.totals.path.packets_sent
    }

    /// Packets sent and then judged lost.
    pub fn packets_lost(&self) -> u64 {
        self.totals.path.packets_lost
    }

    /// The size that the system granted this end's socket for sending.
    pub fn send_buffer(&self) -> usize {
        self.totals.path.send_buffer
    }

    /// The size that the system granted this end's socket for receiving.
    pub fn receive_buffer(&self) -> usize {
        self.totals.path.receive_buffer
    }
}

/// The answer to [`Endpoint::ping`](crate::Endpoint::ping).
#[derive(Debug, Clone)]
pub struct Ping {
    pub(super) peer: Peer,
    pub(super) round_trip: Duration,
    pub(super) stats: Stats,
    pub(super) health: Health,
}

impl Ping {
    /// Who answered.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// How long the answer took, not counting the time to connect.
    pub fn round_trip(&self) -> Duration {
        self.round_trip
    }

    /// The worst health of the services on the port that answered.
    pub fn health(&self) -> Health {
        self.health
    }

    /// The state of the connection.
    pub fn stats(&self) -> &Stats {
        &self.stats
    }
}
