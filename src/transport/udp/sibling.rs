//! A further socket on a bound port, which gets the datagrams of one peer.
//!
//! Linux gives a datagram to the socket that matches it best, and one that is connected to the
//! sender beats one that is not. Sharing the port takes `SO_REUSEPORT` on both. So while it is
//! shared, a program of the same user that sets that option could bind it too.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use rustix::net::sockopt::set_socket_reuseport;
use socket2::SockRef;

use super::{Socket, unbound};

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

        // The port's first socket was bound without this, so that a port in use was an error.
        set_socket_reuseport(&self.io, true)?;
        SockRef::from(&sibling.io).bind(&addr.into())?;
        sibling.follow(peer).map(|()| sibling)
    }

    /// Makes a sibling take the datagrams of `peer` from now on.
    pub(in crate::transport) fn follow(&self, peer: SocketAddr) -> io::Result<()> {
        SockRef::from(&self.io).connect(&peer.into())
    }
}
