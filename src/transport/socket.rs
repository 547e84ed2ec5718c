//! The real network and the simulated one, behind one face.

use std::{
    fmt, io,
    net::SocketAddr,
    task::{Context, Poll},
    time::Instant,
};

use quinn_proto::Transmit;

#[cfg(feature = "sim")]
use super::sim;
use super::{
    datagram::{Datagram, Route, Sent},
    tcp, udp,
};
use crate::{Address, Error, ErrorKind, Result};

/// What a connection's QUIC packets travel over.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Carrier {
    /// UDP, which is the faster where packets are lost.
    #[default]
    Udp,
    /// TCP, for networks that block UDP. See [`Config::accept_tcp`](crate::Config::accept_tcp).
    Tcp,
}

impl fmt::Display for Carrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Udp => "udp",
            Self::Tcp => "tcp",
        })
    }
}

impl std::str::FromStr for Carrier {
    type Err = Error;

    /// Reads the name that `Display` writes, in either case.
    fn from_str(text: &str) -> Result<Self> {
        let is_named = |carrier: &Self| carrier.to_string().eq_ignore_ascii_case(text);
        let found = [Self::Udp, Self::Tcp].into_iter().find(is_named);
        found.ok_or_else(|| Error::invalid(format!("{text:?} is not a carrier; use udp or tcp")))
    }
}

/// Where an endpoint's sockets come from.
#[derive(Debug, Clone, Default)]
pub(crate) enum Network {
    #[default]
    System,
    #[cfg(feature = "sim")]
    Simulated(sim::Host),
}

#[derive(Debug)]
pub(super) enum Socket {
    Udp(udp::Socket),
    Tcp(tcp::Socket),
    #[cfg(feature = "sim")]
    Simulated(sim::Socket),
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
        let mut found = found.map_err(|error| failed(&error).with_source(error))?;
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
    pub(crate) fn seed(&self) -> Option<[u8; 32]> {
        match self {
            Self::System => None,
            #[cfg(feature = "sim")]
            Self::Simulated(sim) => Some(sim.seed()),
        }
    }

    pub(crate) fn now(&self) -> Instant {
        match self {
            Self::System => tokio::time::Instant::now().into_std(),
            #[cfg(feature = "sim")]
            Self::Simulated(sim) => sim.now(),
        }
    }

    /// When tokio's clock reaches what [`now`](Self::now) calls `time`.
    pub(crate) fn timer(&self, time: Instant) -> tokio::time::Instant {
        match self {
            Self::System => time.into(),
            #[cfg(feature = "sim")]
            Self::Simulated(sim) => sim.timer(time),
        }
    }
}

impl Socket {
    pub(super) fn carrier(&self) -> Carrier {
        if matches!(self, Self::Tcp(_)) { Carrier::Tcp } else { Carrier::Udp }
    }

    /// Why its TCP connection has ended, once.
    pub(super) fn take_ending(&self) -> Option<io::Error> {
        let Self::Tcp(tcp) = self else { return None };
        tcp.take_ending()
    }

    /// The real socket, unless it is a simulated one.
    #[cfg(target_os = "linux")]
    pub(super) fn udp(&self) -> Option<&udp::Socket> {
        match self {
            Self::Udp(udp) => Some(udp),
            Self::Tcp(_) => None,
            #[cfg(feature = "sim")]
            Self::Simulated(_) => None,
        }
    }

    /// Appends one batch of datagrams, and says whether more may be waiting.
    pub(super) fn poll_recv(&self, cx: &mut Context<'_>, out: &mut Vec<Datagram>) -> Poll<bool> {
        match self {
            Self::Udp(udp) => udp.poll_recv(cx, out),
            Self::Tcp(tcp) => tcp.poll_recv(cx, out),
            #[cfg(feature = "sim")]
            Self::Simulated(sim) => sim.poll_recv(cx, out),
        }
    }

    /// The same, but it may find nothing, and asks for no waking.
    pub(super) fn try_recv(&self, out: &mut Vec<Datagram>) -> bool {
        match self {
            Self::Udp(udp) => udp.try_recv(out),
            Self::Tcp(tcp) => tcp.try_recv(out),
            #[cfg(feature = "sim")]
            Self::Simulated(sim) => {
                sim.poll_recv(&mut Context::from_waker(std::task::Waker::noop()), out)
                    == Poll::Ready(true)
            }
        }
    }

    /// Spares the runtime the news of datagrams, until the next [`poll_recv`](Self::poll_recv).
    pub(super) fn stop_watching(&self) {
        match self {
            Self::Udp(udp) => udp.stop_watching(),
            Self::Tcp(_) => {}
            #[cfg(feature = "sim")]
            Self::Simulated(_) => {}
        }
    }

    /// Sends the batch that `transmit` describes, from the front of `bytes`.
    pub(super) fn send(&self, transmit: &Transmit, bytes: &[u8]) -> Sent {
        let bytes = &bytes[..transmit.size];
        match self {
            Self::Udp(udp) => udp.send(transmit, bytes),
            Self::Tcp(tcp) => tcp.send(transmit, bytes),
            #[cfg(feature = "sim")]
            Self::Simulated(sim) => sim.send(transmit, bytes),
        }
    }

    /// The network's latest report about packets to `peer`, since the last call.
    pub(super) fn take_report(&self, peer: SocketAddr) -> Option<io::Error> {
        match self {
            Self::Udp(udp) => udp.take_report(peer),
            Self::Tcp(_) => None,
            #[cfg(feature = "sim")]
            Self::Simulated(sim) => sim.take_report(peer),
        }
    }

    pub(super) async fn writable(&self) {
        match self {
            Self::Udp(udp) => udp.writable().await,
            Self::Tcp(tcp) => tcp.writable().await,
            #[cfg(feature = "sim")]
            Self::Simulated(_) => {}
        }
    }

    /// How many packets one send may hold.
    pub(super) fn max_segments(&self) -> usize {
        match self {
            Self::Udp(udp) => udp.max_segments(),
            Self::Tcp(_) => 64,
            #[cfg(feature = "sim")]
            Self::Simulated(_) => 64,
        }
    }

    pub(super) fn local_addr(&self) -> io::Result<SocketAddr> {
        match self {
            Self::Udp(udp) => udp.local_addr(),
            Self::Tcp(tcp) => tcp.local_addr(),
            #[cfg(feature = "sim")]
            Self::Simulated(sim) => Ok(sim.local_addr()),
        }
    }

    /// The sizes of the kernel's buffers for sending and receiving, or zeros if they are not fixed.
    pub(super) fn buffers(&self) -> (usize, usize) {
        match self {
            Self::Udp(udp) => udp.buffers(),
            Self::Tcp(_) => (0, 0),
            #[cfg(feature = "sim")]
            Self::Simulated(_) => (0, 0),
        }
    }
}
