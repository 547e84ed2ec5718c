//! A UDP socket that sends and receives in batches.

mod icmp;
mod route;
mod send;
#[cfg(target_os = "linux")]
mod sibling;
mod slots;
#[cfg(all(test, target_os = "linux"))]
mod tests;

use std::{
    cell::RefCell,
    io::{self, IoSliceMut},
    net::SocketAddr,
    sync::{PoisonError, RwLock, RwLockReadGuard},
    task::{Context, Poll, ready},
};

use icmp::IcmpReports;
use quinn_proto::EcnCodepoint;
use quinn_udp::{RecvMeta, UdpSocketState};
pub(super) use route::{any_address, route};
use slots::{SLOT_BYTES, Slot};
use socket2::{Domain, SockRef, Type};

use super::{datagram::Datagram, watched::Watched};

/// Buffers in one receive. They are decrypted and copied out while still in the core's cache.
const SLOTS: usize = if quinn_udp::BATCH_SIZE < 4 { quinn_udp::BATCH_SIZE } else { 4 };

/// The most receives in a batch, where the kernel has not joined packets. Each batch costs a turn
/// and an acknowledgement.
const RECEIVES: usize = 8;

thread_local! {
    /// One for each thread, so that a thousand sockets cost no more than one.
    static SCRATCH: RefCell<[Slot; SLOTS]> = RefCell::default();
}

#[derive(Debug)]
pub(super) struct Socket {
    io: Watched,
    /// Replaced after an error that would make it give up features for every peer.
    state: RwLock<UdpSocketState>,
    max_segments: usize,
    reports: IcmpReports,
}

impl Socket {
    pub(super) fn bind(addr: SocketAddr, buffer: usize) -> io::Result<Self> {
        let socket = unbound(addr, buffer)?;
        socket.bind(&addr.into())?;
        Self::new(socket)
    }

    fn new(socket: socket2::Socket) -> io::Result<Self> {
        let state = UdpSocketState::new((&socket).into())?;
        let io = Watched::new(socket)?;
        let reports = IcmpReports::new(&io);
        Ok(Self { io, max_segments: state.max_gso_segments(), state: RwLock::new(state), reports })
    }

    /// Fills `out`, which is empty, with one batch, and says whether more may be waiting.
    pub(super) fn poll_recv(&self, cx: &mut Context<'_>, out: &mut Vec<Datagram>) -> Poll<bool> {
        loop {
            if let Err(error) = ready!(self.io.poll_readable(cx)) {
                // The runtime is ending or is short of memory. The next turn tries again.
                tracing::debug!(%error, "cannot watch a socket");
                return Poll::Pending;
            }
            let more = self.try_recv(out);
            if more || !out.is_empty() {
                return Poll::Ready(more);
            }
        }
    }

    /// The same, but it may find nothing, and asks for no waking.
    pub(super) fn try_recv(&self, out: &mut Vec<Datagram>) -> bool {
        self.io.try_read(|| self.receive_batch(out)).is_ok()
    }

    pub(super) fn stop_watching(&self) {
        self.io.stop_watching();
    }

    /// Fails with `WouldBlock` if the socket is not worth reading until another datagram comes.
    fn receive_batch(&self, out: &mut Vec<Datagram>) -> io::Result<()> {
        let emptied = Err(io::ErrorKind::WouldBlock.into());
        for _ in 0..RECEIVES {
            match self.receive(out) {
                Ok(SLOTS) => {}
                // Telling tokio now saves the system call that would only find the socket empty.
                Ok(_) => return emptied,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return emptied,
                // The error is most likely an ICMP report, and then nothing is wrong.
                Err(error)
                    if self.reports.collect(&self.io)
                        || error.kind() == io::ErrorKind::ConnectionRefused =>
                {
                    break;
                }
                Err(error) => {
                    // Such errors pass, or else the connections time out and say so.
                    tracing::debug!(%error, "cannot receive");
                    return emptied;
                }
            }
            if out.iter().map(|datagram| datagram.bytes.len()).sum::<usize>() >= SLOT_BYTES {
                break;
            }
        }
        Ok(())
    }

    fn receive(&self, out: &mut Vec<Datagram>) -> io::Result<usize> {
        SCRATCH.with_borrow_mut(|scratch| {
            let mut metas = [RecvMeta::default(); SLOTS];
            let mut rooms = scratch.each_mut().map(|slot| IoSliceMut::new(slot.room()));
            let count = self.state().recv((&self.io).into(), &mut rooms, &mut metas)?;
            for (meta, slot) in metas.iter().zip(scratch).take(count) {
                let ecn = meta.ecn.and_then(|ecn| EcnCodepoint::from_bits(ecn as u8));
                let mut run = slot.take(meta.len);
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

    /// The network's latest report about packets to `peer`, since the last call.
    pub(super) fn take_report(&self, peer: SocketAddr) -> Option<io::Error> {
        self.reports.take(&self.io, peer)
    }

    pub(super) fn max_segments(&self) -> usize {
        self.max_segments
    }

    pub(super) fn local_addr(&self) -> io::Result<SocketAddr> {
        let addr = SockRef::from(&self.io).local_addr()?;
        Ok(addr.as_socket().expect("it is an Internet socket"))
    }

    pub(super) fn buffers(&self) -> (usize, usize) {
        // Linux reports twice what it granted, to cover its own bookkeeping.
        let granted = |size: io::Result<usize>| {
            size.map_or(0, |size| if cfg!(target_os = "linux") { size / 2 } else { size })
        };
        let socket = SockRef::from(&self.io);
        (granted(socket.send_buffer_size()), granted(socket.recv_buffer_size()))
    }

    fn state(&self) -> RwLockReadGuard<'_, UdpSocketState> {
        self.state.read().unwrap_or_else(PoisonError::into_inner)
    }
}

fn unbound(addr: SocketAddr, buffer: usize) -> io::Result<socket2::Socket> {
    let socket = socket2::Socket::new(Domain::for_address(addr), Type::DGRAM, None)?;
    // All three are wishes: a system that refuses or caps them still works.
    if addr.is_ipv6() {
        let _ = socket.set_only_v6(false);
    }
    let _ = socket.set_recv_buffer_size(buffer);
    let _ = socket.set_send_buffer_size(buffer);
    Ok(socket)
}
