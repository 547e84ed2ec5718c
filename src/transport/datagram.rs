//! What real and simulated sockets both give and take.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use bytes::BytesMut;
use quinn_proto::EcnCodepoint;

#[derive(Debug, Clone)]
pub(super) struct Datagram {
    pub(super) from: SocketAddr,
    pub(super) to: Option<IpAddr>,
    pub(super) ecn: Option<EcnCodepoint>,
    pub(super) bytes: BytesMut,
}

/// What became of a batch of datagrams.
#[derive(Debug)]
pub(super) enum Sent {
    /// It left, or was dropped as a congested network may drop it.
    Done,
    /// It left one datagram at a time, because this route cannot split a batch.
    WithoutOffload,
    /// Some of it left. The socket has the rest, and sends that while its caller waits for room.
    Begun,
    /// The socket has no room for it now.
    Full,
    /// This host will not send to that address.
    Failed(io::Error),
}

/// What is known of the way to a peer before any packet is sent.
#[derive(Debug, Clone, Copy)]
pub(super) struct Route {
    /// The largest UDP payload that the outgoing interface takes.
    pub(super) payload: u16,
    /// Whether the peer is on this host, so that no link beyond the interface can be smaller.
    pub(super) local: bool,
}
