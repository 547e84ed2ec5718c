//! A further socket on a bound port, which gets the datagrams of one peer.
//!
//! Linux gives a datagram to the socket that matches it best, and one that is connected to the
//! sender beats one that is not. Sharing the port takes `SO_REUSEPORT` on both.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Mutex,
};

use rustix::net::sockopt::set_socket_reuseport;
use socket2::SockRef;

use super::{Socket, unbound};
use crate::{per_process::PerProcess, sync::lock};

/// Held while a port's first socket allows another beside it.
static SHARING: PerProcess<Mutex<()>> = PerProcess::new();

impl Socket {
    /// A socket for what `peer` sends to this port at `local_ip`. Until it is connected, which is
    /// for some microseconds, it may also get what others send.
    pub(in crate::transport) fn sibling(
        &self,
        local_ip: Option<IpAddr>,
        peer: SocketAddr,
        buffer: usize,
    ) -> io::Result<Self> {
        let mut addr = self.local_addr()?;
        match local_ip.filter(|_| addr.ip().is_unspecified()) {
            Some(IpAddr::V4(ip)) if addr.is_ipv6() => addr.set_ip(ip.to_ipv6_mapped().into()),
            Some(ip) => addr.set_ip(ip),
            None => {}
        }
        let socket = unbound(addr, buffer)?;
        set_socket_reuseport(&socket, true)?;
        // It is ready before it is bound, so that no datagram comes without its marks.
        let sibling = Self::new(socket)?;

        // At any other time the port is in use to every program, whatever options that sets.
        let sharing = lock(SHARING.get());
        set_socket_reuseport(&self.io, true)?;
        let bound =
            SockRef::from(&sibling.io).bind(&addr.into()).and_then(|()| sibling.follow(peer));
        set_socket_reuseport(&self.io, false)?;
        drop(sharing);
        bound.map(|()| sibling)
    }

    /// Makes a sibling take the datagrams of `peer` from now on.
    pub(in crate::transport) fn follow(&self, peer: SocketAddr) -> io::Result<()> {
        SockRef::from(&self.io).connect(&peer.into())
    }
}
