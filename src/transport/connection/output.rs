//! One connection's way to its socket.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use futures::future::BoxFuture;
use quinn_proto::Transmit;

use super::explain;
use crate::{
    Error,
    transport::{datagram::Sent, socket::Socket, tuning::MAX_BATCH_BYTES},
};

/// How long a connection sends its packets singly, once its route has refused to split a batch.
/// Routes change, and trying again costs one failed call.
const WITHOUT_OFFLOAD: Duration = Duration::from_secs(60);

/// How many times a batch is sent. The peer drops a copy of a packet that it has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Copies {
    One,
    Two,
    /// The second has no ECN mark, and so counts only on a path that drops marked packets. quinn
    /// then finds an unmarked packet acknowledged, and gives ECN up for this connection.
    SecondUnmarked,
}

pub(super) struct Output {
    pub(super) socket: Arc<Socket>,
    /// The packets of the batch that is being sent.
    pub(super) buffer: Vec<u8>,
    /// The wait for room, and the batch that the socket had none for, unless it has taken that.
    blocked: Option<(Option<Transmit>, BoxFuture<'static, ()>)>,
    no_offload_until: Option<Instant>,
    /// Why the last batch did not leave this host, if it did not.
    pub(super) failure: Option<Error>,
}

impl Output {
    pub(super) fn new(socket: Arc<Socket>) -> Self {
        Self { socket, buffer: Vec::new(), blocked: None, no_offload_until: None, failure: None }
    }

    /// How many packets of `mtu` bytes one batch may hold.
    pub(super) fn segments(&self, mtu: u16, now: Instant) -> usize {
        if self.no_offload_until.is_some_and(|until| now < until) {
            return 1;
        }
        (MAX_BATCH_BYTES / usize::from(mtu)).min(self.socket.max_segments()).max(1)
    }

    /// The batch that found no room, once there may be some. It is still in the buffer.
    pub(super) fn poll_blocked(&mut self, cx: &mut Context<'_>) -> Poll<Option<Transmit>> {
        if let Some((_, room)) = &mut self.blocked {
            ready!(room.as_mut().poll(cx));
        }
        Poll::Ready(self.blocked.take().and_then(|(transmit, _)| transmit))
    }

    /// Sends the batch in the buffer. If there is no room, it is kept for
    /// [`poll_blocked`](Self::poll_blocked).
    pub(super) fn send(&mut self, mut transmit: Transmit, copies: Copies, now: Instant) {
        match self.socket.send(&transmit, &self.buffer) {
            Sent::Done => {
                self.failure = None;
                if copies == Copies::SecondUnmarked {
                    transmit.ecn = None;
                }
                if copies != Copies::One {
                    self.socket.send(&transmit, &self.buffer);
                }
            }
            Sent::WithoutOffload => self.no_offload_until = Some(now + WITHOUT_OFFLOAD),
            Sent::Begun => self.wait_for_room(None),
            Sent::Full => self.wait_for_room(Some(transmit)),
            // To QUIC it is a lost packet.
            Sent::Failed(error) => self.failure = Some(explain::send_failure(error)),
        }
    }

    fn wait_for_room(&mut self, transmit: Option<Transmit>) {
        let socket = self.socket.clone();
        self.blocked = Some((transmit, Box::pin(async move { socket.writable().await })));
    }
}
