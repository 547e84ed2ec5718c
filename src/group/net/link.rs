//! The pipe to one other process.

use std::{
    collections::VecDeque,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures::SinkExt;

use crate::{
    Address, DataPath, Error, ErrorKind, Peer, Pipe, RecvHalf, Result, SendHalf, Stats,
    group::{
        member::Load,
        protocol::{Packet, Parcel},
    },
};

/// How many chunks may wait for the connection, which holds about three more. That covers the time
/// that the task takes to make the next, and agreement and small operations wait behind no more.
const BACKLOG_CHUNKS: usize = 3;

/// The longest queue that one flow keeps when it is alone on a path.
const CROWDED_QUEUE: Duration = Duration::from_millis(5);

pub(super) struct Link {
    send: SendHalf,
    recv: RecvHalf,
    /// Where this end dialled the other, if it did.
    pub(super) dialled: Option<Address>,
}

impl Link {
    pub(super) fn new(pipe: Pipe, dialled: Option<Address>) -> Self {
        let (send, recv) = pipe.split();
        Self { send, recv, dialled }
    }

    pub(super) fn peer(&self) -> &Peer {
        self.send.peer()
    }

    pub(super) fn stats(&self) -> Stats {
        self.send.stats()
    }

    /// An error ends the link. It is `Closed` if the peer has ended it on purpose.
    pub(super) fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Result<Parcel>> {
        let left = || Error::new(ErrorKind::Closed, "it has left the group");
        Poll::Ready(ready!(self.recv.poll_recv(cx))?.ok_or_else(left).and_then(Packet::decode))
    }

    /// Whether it can take a parcel now. Once the peer has stopped receiving it never can, and that
    /// is no error: the peer's last packets must still be read, and they end with the cause.
    pub(super) fn has_room(&mut self, cx: &mut Context<'_>) -> bool {
        matches!(self.send.poll_ready_unpin(cx), Poll::Ready(Ok(())))
    }

    /// The task is woken once it is no longer backlogged.
    pub(super) fn load(&self, cx: &Context<'_>) -> Load {
        if self.send.poll_backlog_below(BACKLOG_CHUNKS, cx).is_pending() {
            return Load::Backlogged;
        }
        let stats = self.stats();
        if stats.data_path() == DataPath::SharedMemory {
            Load::SameHost
        } else if stats.round_trip() < stats.min_round_trip() + CROWDED_QUEUE {
            Load::Free
        } else {
            Load::Crowded
        }
    }

    /// Fails only if the peer's limits are too low for it.
    pub(super) fn send(&mut self, (packet, payload): Parcel) -> Result<()> {
        match self.send.start_send_unpin(packet.encode(payload)) {
            Err(error) if error.kind() == ErrorKind::TooLarge => Err(error),
            _ => Ok(()),
        }
    }

    /// Sends `last`, and waits until the peer has taken everything or is gone.
    pub(super) async fn close(mut self, last: VecDeque<Packet>) {
        drop(self.recv);
        for packet in last {
            if self.send.send(packet.encode(None)).await.is_err() {
                return;
            }
        }
        let _ = self.send.close().await;
    }
}
