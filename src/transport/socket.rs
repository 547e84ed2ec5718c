//! The real network and the simulated one, behind one face.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    task::{Context, Poll},
    time::Instant,
};

use bytes::BytesMut;
use quinn_proto::{EcnCodepoint, Transmit};

#[cfg(feature = "sim")]
use super::sim;
use super::udp;
use crate::{Address, Error, ErrorKind, Result};

/// Where an endpoint's sockets come from.
#[derive(Debug, Clone, Default)]
pub(crate) enum Network {
    #[default]
    System,
    #[cfg(feature = "sim")]
    Simulated(sim::Host),
}

/// What is known of the way to a peer before any packet is sent.
#[derive(Debug, Clone, Copy)]
pub(super) struct Route {
    /// The largest UDP payload that the outgoing interface takes.
    pub(super) payload: u16,
    /// Whether the peer is on this host, so that no link beyond the interface can be smaller.
    pub(super) local: bool,
}

#[derive(Debug)]
pub(super) enum Socket {
    Udp(udp::Socket),
    #[cfg(feature = "sim")]
    Simulated(sim::Socket),
}

#[derive(Debug)]
pub(super) struct Datagram {
    pub(super) from: SocketAddr,
    pub(super) to: Option<IpAddr>,
    pub(super) ecn: Option<EcnCodepoint>,
    pub(super) bytes: BytesMut,
}

impl Network {
    /// The addresses of `address`, never none, alternating between IPv6 and IPv4.
    pub(crate) async fn resolve(&self, address: &Address) -> Result<Vec<SocketAddr>> {
        if let Some(literal) = address.socket_addr() {
            return Ok(vec![literal]);
        }
        let (host, port) = (address.host(), address.port());
        let found = match self {
            Self::System => tokio::net::lookup_host((host, port)).await.map(Vec::from_iter),
            #[cfg(feature = "sim")]
            Self::Simulated(sim) => Ok(sim.resolve(host, port)),
        };
        let failed = |why: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Unreachable, format!("cannot resolve the name {host:?}: {why}"))
        };
        let mut found = found.map_err(|error| failed(&error))?;
        found.dedup();
        let first = *found.first().ok_or_else(|| failed(&"it has no address"))?;
        let (mut same, mut other): (Vec<_>, Vec<_>) =
            found.into_iter().rev().partition(|addr| addr.is_ipv6() == first.is_ipv6());
        let mut mixed = Vec::new();
        while !same.is_empty() || !other.is_empty() {
            mixed.extend(same.pop().into_iter().chain(other.pop()));
        }
        Ok(mixed)
    }

    pub(super) fn bind(&self, addr: SocketAddr, buffer: usize) -> io::Result<Socket> {
        match self {
            Self::System => udp::Socket::bind(addr, buffer).map(Socket::Udp),
            #[cfg(feature = "sim")]
            Self::Simulated(sim) => sim.bind(addr).map(Socket::Simulated),
        }
    }

    pub(super) fn route(&self, peer: SocketAddr) -> Route {
        match self {
            Self::System => udp::route(peer),
            #[cfg(feature = "sim")]
            Self::Simulated(_) => Route { payload: sim::PAYLOAD, local: false },
        }
    }

    /// Makes QUIC's own random choices repeatable in a simulation.
    pub(super) fn seed(&self) -> Option<[u8; 32]> {
        match self {
            Self::System => None,
            #[cfg(feature = "sim")]
            Self::Simulated(sim) => Some(sim.seed()),
        }
    }

    pub(super) fn now(&self) -> Instant {
        match self {
            Self::System => tokio::time::Instant::now().into_std(),
            #[cfg(feature = "sim")]
            Self::Simulated(sim) => sim.now(),
        }
    }

    /// When tokio's clock reaches what [`now`](Self::now) calls `time`.
    pub(super) fn timer(&self, time: Instant) -> tokio::time::Instant {
        match self {
            Self::System => time.into(),
            #[cfg(feature = "sim")]
            Self::Simulated(sim) => sim.timer(time),
        }
    }
}

impl Socket {
    /// Appends one batch of datagrams, and says whether more may be waiting.
    pub(super) fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        out: &mut Vec<Datagram>,
    ) -> Poll<io::Result<bool>> {
        match self {
            Self::Udp(udp) => udp.poll_recv(cx, out),
            #[cfg(feature = "sim")]
            Self::Simulated(sim) => sim.poll_recv(cx, out).map(|()| Ok(false)),
        }
    }

    /// Returns false if the socket has no room. Other failures count as lost packets.
    pub(super) fn try_send(&self, transmit: &Transmit, bytes: &[u8]) -> bool {
        let bytes = &bytes[..transmit.size];
        match self {
            Self::Udp(udp) => udp.try_send(transmit, bytes),
            #[cfg(feature = "sim")]
            Self::Simulated(sim) => {
                sim.send(transmit, bytes);
                true
            }
        }
    }

    pub(super) async fn writable(&self) {
        match self {
            Self::Udp(udp) => udp.writable().await,
            #[cfg(feature = "sim")]
            Self::Simulated(_) => {}
        }
    }

    /// How many packets one send may hold.
    pub(super) fn max_segments(&self) -> usize {
        match self {
            Self::Udp(udp) => udp.max_segments(),
            #[cfg(feature = "sim")]
            Self::Simulated(_) => 64,
        }
    }

    pub(super) fn local_addr(&self) -> io::Result<SocketAddr> {
        match self {
            Self::Udp(udp) => udp.local_addr(),
            #[cfg(feature = "sim")]
            Self::Simulated(sim) => Ok(sim.local_addr()),
        }
    }

    /// The sizes of the kernel's buffers for sending and receiving, or zeros if there are none.
    pub(super) fn buffers(&self) -> (usize, usize) {
        match self {
            Self::Udp(udp) => udp.buffers(),
            #[cfg(feature = "sim")]
            Self::Simulated(_) => (0, 0),
        }
    }
}
