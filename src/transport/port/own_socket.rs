//! A socket of its own for an admitted connection, at its listening port's address.
//!
//! The connection's task then reads and writes it directly, and shares no socket, reader or lock
//! with any other. It is only a shortcut: what reaches the port's first socket, as after a client's
//! address has changed, is still sorted into the connection's inbox.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use super::Purpose;
#[cfg(target_os = "linux")]
use crate::allowance::{Allowance, Allowed};
use crate::transport::socket::Socket;

/// Linux before 6.13 looks at every socket of a port for each batch of datagrams, so there are few.
/// Lanes have their own count, since they are always there for speed and a crowd of clients is not.
#[cfg(target_os = "linux")]
static FOR_PRIMARIES: Allowance = Allowance::new(64);
#[cfg(target_os = "linux")]
static FOR_LANES: Allowance = Allowance::new(192);

pub(super) struct OwnSocket {
    pub(super) socket: Arc<Socket>,
    peer: SocketAddr,
    #[cfg(target_os = "linux")]
    _allowed: Allowed,
}

#[cfg(target_os = "linux")]
impl OwnSocket {
    /// `None` if the process has as many as it may, or the system refuses.
    pub(super) fn new(
        port: &Socket,
        local_ip: Option<IpAddr>,
        peer: SocketAddr,
        buffer: usize,
        purpose: Purpose,
    ) -> Option<Self> {
        let allowance = if purpose == Purpose::Primary { &FOR_PRIMARIES } else { &FOR_LANES };
        let _allowed = allowance.take()?;
        let sibling = port.udp()?.sibling(local_ip, peer, buffer);
        let sibling = sibling.inspect_err(|error| tracing::debug!(%error, "cannot share the port"));
        Some(Self { socket: Arc::new(Socket::Udp(sibling.ok()?)), peer, _allowed })
    }

    /// Takes the datagrams of `peer`, which is where the client is now. If that fails, they go on
    /// reaching the port's first socket.
    pub(super) fn follow(&mut self, peer: SocketAddr) {
        if std::mem::replace(&mut self.peer, peer) != peer {
            let _ = self.socket.udp().map(|udp| udp.follow(peer));
        }
    }
}

#[cfg(not(target_os = "linux"))]
impl OwnSocket {
    pub(super) fn new(
        _: &Socket,
        _: Option<IpAddr>,
        _: SocketAddr,
        _: usize,
        _: Purpose,
    ) -> Option<Self> {
        None
    }

    pub(super) fn follow(&mut self, peer: SocketAddr) {
        self.peer = peer;
    }
}

impl Drop for OwnSocket {
    /// A forked child may keep the socket open. It must not swallow what a later client sends from
    /// the same address, so it is left listening to itself.
    fn drop(&mut self) {
        if let Ok(itself) = self.socket.local_addr() {
            self.follow(itself);
        }
    }
}
