//! A UDP socket that sends and receives in batches.

use std::{
    cell::RefCell,
    io::{self, IoSliceMut},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    task::{Context, Poll, ready},
};

use bytes::BytesMut;
use quinn_proto::{EcnCodepoint, Transmit};
use quinn_udp::{RecvMeta, UdpSocketState};
use socket2::{Domain, SockRef, Type};
use tokio::{io::Interest, net::UdpSocket};

use super::socket::{Datagram, Route};

/// The kernel joins a run of packets into one buffer of up to this size.
const SLOT_BYTES: usize = 1 << 16;

/// Buffers in one receive. They are decrypted and copied out while still in the core's cache.
const SLOTS: usize = if quinn_udp::BATCH_SIZE < 4 { quinn_udp::BATCH_SIZE } else { 4 };

/// The most receives in a batch, where the kernel has not joined packets. Each batch costs a turn
/// and an acknowledgement.
const RECEIVES: usize = 8;

thread_local! {
    /// One for each thread, so that a thousand sockets cost no more than one.
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; SLOTS * SLOT_BYTES]);
}

#[derive(Debug)]
pub(super) struct Socket {
    io: UdpSocket,
    state: UdpSocketState,
}

impl Socket {
    pub(super) fn bind(addr: SocketAddr, buffer: usize) -> io::Result<Self> {
        let socket = socket2::Socket::new(Domain::for_address(addr), Type::DGRAM, None)?;
        // All three are wishes: a system that refuses or caps them still works.
        if addr.is_ipv6() {
            let _ = socket.set_only_v6(false);
        }
        let _ = socket.set_recv_buffer_size(buffer);
        let _ = socket.set_send_buffer_size(buffer);
        socket.bind(&addr.into())?;
        let state = UdpSocketState::new((&socket).into())?;
        Ok(Self { io: UdpSocket::from_std(socket.into())?, state })
    }

    pub(super) fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        out: &mut Vec<Datagram>,
    ) -> Poll<io::Result<bool>> {
        loop {
            ready!(self.io.poll_recv_ready(cx))?;
            // A batch that is not full has emptied the socket. Telling tokio so saves the system
            // call that would only find that out.
            let full = self.io.try_io(Interest::READABLE, || {
                for _ in 0..RECEIVES {
                    if self.receive(out)? < SLOTS {
                        return Err(io::ErrorKind::WouldBlock.into());
                    }
                    if out.iter().map(|datagram| datagram.bytes.len()).sum::<usize>() >= SLOT_BYTES
                    {
                        break;
                    }
                }
                Ok(())
            });
            match full {
                Ok(()) => return Poll::Ready(Ok(true)),
                Err(_) if !out.is_empty() => return Poll::Ready(Ok(false)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
    }

    fn receive(&self, out: &mut Vec<Datagram>) -> io::Result<usize> {
        SCRATCH.with_borrow_mut(|scratch| {
            let mut metas = [RecvMeta::default(); SLOTS];
            let mut slots = scratch.chunks_mut(SLOT_BYTES).map(IoSliceMut::new);
            let mut slots: [_; SLOTS] =
                std::array::from_fn(|_| slots.next().expect("the scratch holds every slot"));
            let count = self.state.recv((&self.io).into(), &mut slots, &mut metas)?;
            for (meta, slot) in metas.iter().zip(&slots).take(count) {
                let ecn = meta.ecn.and_then(|ecn| EcnCodepoint::from_bits(ecn as u8));
                let mut run = BytesMut::from(&slot[..meta.len]);
                while !run.is_empty() {
                    let bytes = match meta.stride {
                        stride if stride > 0 && stride < run.len() => run.split_to(stride),
                        _ => std::mem::take(&mut run),
                    };
                    out.push(Datagram { from: meta.addr, to: meta.dst_ip, ecn, bytes });
                }
            }
            Ok(count)
        })
    }

    pub(super) fn try_send(&self, transmit: &Transmit, contents: &[u8]) -> bool {
        let transmit = quinn_udp::Transmit {
            destination: transmit.destination,
            ecn: transmit.ecn.and_then(|ecn| quinn_udp::EcnCodepoint::from_bits(ecn as u8)),
            contents,
            segment_size: transmit.segment_size,
            src_ip: transmit.src_ip,
        };
        let send = || self.state.send((&self.io).into(), &transmit);
        // The first try goes around tokio, which knows nothing of a new socket or once its runtime
        // is ending. The second tells tokio that the socket is full.
        send().is_ok() || self.io.try_io(Interest::WRITABLE, send).is_ok()
    }

    pub(super) async fn writable(&self) {
        // This fails only while the runtime shuts down, which also ends the caller.
        if self.io.writable().await.is_err() {
            std::future::pending().await
        }
    }

    pub(super) fn max_segments(&self) -> usize {
        self.state.max_gso_segments()
    }

    pub(super) fn local_addr(&self) -> io::Result<SocketAddr> {
        self.io.local_addr()
    }

    pub(super) fn buffers(&self) -> (usize, usize) {
        // Linux reports twice what it granted, to cover its own bookkeeping.
        let granted = |size: io::Result<usize>| {
            size.map_or(0, |size| if cfg!(target_os = "linux") { size / 2 } else { size })
        };
        let socket = SockRef::from(&self.io);
        (granted(socket.send_buffer_size()), granted(socket.recv_buffer_size()))
    }
}

/// The wildcard address from which `peer` can be reached.
pub(super) fn any_address(peer: SocketAddr) -> SocketAddr {
    match peer {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    }
}

/// Asks the routing table about `peer`. Connecting a UDP socket sends nothing.
pub(super) fn route(mut peer: SocketAddr) -> Route {
    peer.set_ip(peer.ip().to_canonical());
    let probe = std::net::UdpSocket::bind(any_address(peer))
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
fn interface_mtu(socket: &std::net::UdpSocket, peer: SocketAddr) -> Option<u32> {
    use rustix::net::sockopt;
    if peer.is_ipv4() { sockopt::ip_mtu(socket).ok() } else { sockopt::ipv6_mtu(socket).ok() }
}

#[cfg(not(target_os = "linux"))]
fn interface_mtu(_: &std::net::UdpSocket, _: SocketAddr) -> Option<u32> {
    None
}
