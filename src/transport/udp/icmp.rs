//! What the network has said of the datagrams that a socket sent, such as "port unreachable".
//!
//! Linux tells an unconnected socket only if asked, through its error queue (`ip(7)`,
//! `IP_RECVERR`). Each report also makes the socket's next send or receive fail, whoever that is
//! for. On other systems there are no reports.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::Mutex,
};

use super::Watched;
use crate::sync::lock;

/// Anyone can forge a report. Past this many addresses all are forgotten, and a peer that is really
/// gone is reported again at the next probe.
const MOST_KEPT: usize = 8192;

/// The latest report about each address, as an error number.
#[derive(Debug, Default)]
pub(super) struct IcmpReports(Mutex<HashMap<(IpAddr, u16), i32>>);

impl IcmpReports {
    /// Asks for reports on `socket`. A system that refuses works without them.
    pub(super) fn new(socket: &Watched) -> Self {
        error_queue::enable(socket);
        Self::default()
    }

    /// Empties the socket's error queue into this. Returns whether it held anything.
    pub(super) fn collect(&self, socket: &Watched) -> bool {
        let mut any = false;
        // Bounded, so that a flood of reports cannot hold the caller.
        for entry in std::iter::from_fn(|| error_queue::next(socket)).take(MOST_KEPT) {
            any = true;
            let Some((peer, errno)) = entry else { continue };
            let mut reports = lock(&self.0);
            if reports.len() >= MOST_KEPT {
                reports.clear();
            }
            reports.insert(key(peer), errno);
        }
        any
    }

    /// The latest report about `peer` since the last call.
    pub(super) fn take(&self, socket: &Watched, peer: SocketAddr) -> Option<io::Error> {
        self.collect(socket);
        lock(&self.0).remove(&key(peer)).map(io::Error::from_raw_os_error)
    }
}

/// A dual-stack socket names an IPv4 peer in either of two ways.
fn key(peer: SocketAddr) -> (IpAddr, u16) {
    (peer.ip().to_canonical(), peer.port())
}

#[cfg(target_os = "linux")]
mod error_queue {
    use std::{
        net::SocketAddr,
        os::fd::{AsFd, AsRawFd},
    };

    use nix::{
        errno::Errno,
        libc,
        sys::socket::{
            ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, setsockopt, sockopt,
        },
    };

    use super::Watched;

    pub(super) fn enable(socket: &Watched) {
        // A dual-stack socket needs both, and an IPv4 one refuses the second.
        let _ = setsockopt(socket, sockopt::Ipv4RecvErr, &true);
        let _ = setsockopt(socket, sockopt::Ipv6RecvErr, &true);
    }

    /// The next entry: the address that was sent to and the error, if it says that it is not there.
    pub(super) fn next(socket: &Watched) -> Option<Option<(SocketAddr, i32)>> {
        // The error comes with the packet's address and class, which the socket also asks for.
        let mut control = nix::cmsg_space!([u8; 256]);
        let flags = MsgFlags::MSG_ERRQUEUE | MsgFlags::MSG_DONTWAIT;
        let entry = recvmsg::<SockaddrStorage>(
            socket.as_fd().as_raw_fd(),
            &mut [],
            Some(&mut control),
            flags,
        )
        .ok()?;
        let error = entry.cmsgs().into_iter().flatten().find_map(|message| match message {
            ControlMessageOwned::Ipv4RecvErr(error, _) => Some(error),
            ControlMessageOwned::Ipv6RecvErr(error, _) => Some(error),
            _ => None,
        });
        // QUIC finds the largest packet by itself, so reports of size are of no use.
        let error = error.filter(|error| {
            error.ee_origin != libc::SO_EE_ORIGIN_LOCAL && error.ee_errno != Errno::EMSGSIZE as u32
        });
        let peer = entry.address.and_then(|address| {
            let v4 = address.as_sockaddr_in().map(|&v4| SocketAddr::from(v4));
            v4.or_else(|| address.as_sockaddr_in6().map(|&v6| SocketAddr::from(v6)))
        });
        Some(peer.zip(error.map(|error| error.ee_errno as i32)))
    }
}

#[cfg(not(target_os = "linux"))]
mod error_queue {
    use std::net::SocketAddr;

    use super::Watched;

    pub(super) fn enable(_: &Watched) {}

    pub(super) fn next(_: &Watched) -> Option<Option<(SocketAddr, i32)>> {
        None
    }
}
