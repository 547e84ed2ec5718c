//! What the system's routing table says of a peer.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use crate::transport::datagram::Route;

/// The wildcard address from which `peer` can be reached.
pub(in crate::transport) fn any_address(peer: SocketAddr) -> SocketAddr {
    match peer {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    }
}

/// Asks the routing table about `peer`. Connecting a UDP socket sends nothing.
pub(in crate::transport) fn route(mut peer: SocketAddr) -> Route {
    peer.set_ip(peer.ip().to_canonical());
    let probe = UdpSocket::bind(any_address(peer))
        .and_then(|probe| probe.connect(peer).map(|()| probe))
        .ok();
    let mtu = probe.as_ref().and_then(|probe| interface_mtu(probe, peer)).unwrap_or(1500);
    let headers = if peer.is_ipv4() { 28 } else { 48 };
    let source = probe.and_then(|probe| probe.local_addr().ok());
    Route {
        payload: u16::try_from(mtu.saturating_sub(headers)).unwrap_or(u16::MAX),
        local: peer.ip().is_loopback() || source.is_some_and(|source| source.ip() == peer.ip()),
    }
}

#[cfg(target_os = "linux")]
fn interface_mtu(socket: &UdpSocket, peer: SocketAddr) -> Option<u32> {
    use rustix::net::sockopt;
    if peer.is_ipv4() { sockopt::ip_mtu(socket).ok() } else { sockopt::ipv6_mtu(socket).ok() }
}

#[cfg(not(target_os = "linux"))]
fn interface_mtu(_: &UdpSocket, _: SocketAddr) -> Option<u32> {
    None
}
