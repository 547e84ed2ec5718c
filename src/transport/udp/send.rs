//! Sending a batch of datagrams, and telling apart the ways in which that can fail.

use std::{io, sync::PoisonError, time::Duration};

use quinn_proto::Transmit;
use quinn_udp::{EcnCodepoint, UdpSocketState};
use rustix::io::Errno;

use super::Socket;
use crate::transport::datagram::Sent;

impl Socket {
    pub(in crate::transport) fn send(&self, transmit: &Transmit, contents: &[u8]) -> Sent {
        let batch = quinn_udp::Transmit {
            destination: transmit.destination,
            ecn: transmit.ecn.and_then(|ecn| EcnCodepoint::from_bits(ecn as u8)),
            contents,
            segment_size: transmit.segment_size,
            src_ip: transmit.src_ip,
        };
        let Err(error) = self.send_once_or_twice(&batch) else { return Sent::Done };
        // Linux gives these two when a device cannot split a batch, but also for other causes,
        // such as a blackhole route. Sending the datagrams singly shows which it is.
        let may_be_offload = is(&error, Errno::INVAL) || error.raw_os_error() == Some(EIO);
        let result = match transmit.segment_size {
            Some(size) if may_be_offload => contents.chunks(size).try_for_each(|contents| {
                self.send_once_or_twice(&quinn_udp::Transmit {
                    contents,
                    segment_size: None,
                    ..batch
                })
            }),
            _ if error.kind() == io::ErrorKind::WouldBlock => return Sent::Full,
            _ => Err(error),
        };
        if may_be_offload {
            self.renew_state();
        }
        match result {
            Ok(()) => Sent::WithoutOffload,
            Err(error) if is_like_loss(&error) => Sent::Done,
            Err(error) => Sent::Failed(error),
        }
    }

    /// Waits until there may be room to send.
    pub(in crate::transport) async fn writable(&self) {
        if self.writable_by_another_handle().await.is_err() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// The socket's first handle is not watched for room.
    async fn writable_by_another_handle(&self) -> io::Result<()> {
        let handle = socket2::SockRef::from(&self.io).try_clone()?;
        tokio::net::UdpSocket::from_std(handle.into())?.writable().await
    }

    /// The first failure may be an ICMP report about another peer, so only a second one counts.
    fn send_once_or_twice(&self, transmit: &quinn_udp::Transmit<'_>) -> io::Result<()> {
        let send = || self.state().try_send((&self.io).into(), transmit);
        match send() {
            Ok(()) => Ok(()),
            // The socket or the interface's queue is full, and trying again at once would not help.
            Err(error) if is(&error, Errno::WOULDBLOCK) || is(&error, Errno::NOBUFS) => Err(error),
            Err(_) => {
                self.reports.collect(&self.io);
                send()
            }
        }
    }

    /// quinn-udp takes one such error for a sign of an old kernel, and gives up offload and ECN for
    /// every peer of the socket, for good. A new state has forgotten it.
    fn renew_state(&self) {
        if let Ok(state) = UdpSocketState::new((&self.io).into()) {
            *self.state.write().unwrap_or_else(PoisonError::into_inner) = state;
        }
    }
}

/// The same on every Unix. rustix has no name for it on Windows, whose sockets never give it.
const EIO: i32 = 5;

fn is(error: &io::Error, errno: Errno) -> bool {
    Errno::from_io_error(error) == Some(errno)
}

/// Whether the error says nothing of the way to the peer: a queue was full, a probe for a larger
/// packet was too large, or yet another report came in between.
fn is_like_loss(error: &io::Error) -> bool {
    [Errno::NOBUFS, Errno::WOULDBLOCK, Errno::MSGSIZE, Errno::CONNREFUSED]
        .into_iter()
        .any(|errno| is(error, errno))
}
