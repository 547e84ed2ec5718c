//! The application's handle to a pipe.

use std::{fmt, sync::Arc};

use super::{
    Offer, Peer, RecvHalf, SendHalf, Stats,
    endpoint::Lifeline,
    session::{Common, Session},
    state::PipeState,
};
use crate::{Error, ErrorKind, Message, Result, wire::Reason};

/// An ordered, two-way channel of [`Message`]s, each of which arrives whole and once.
///
/// A pipe ends in one of three ways, and the peer can tell them apart:
///
/// | This end | The peer's `recv`, after the messages sent so far |
/// |---|---|
/// | [`finish`](Self::finish) or [`close`](Self::close) | `Ok(None)` |
/// | is dropped without either | [`ErrorKind::Aborted`] |
/// | dies | [`ErrorKind::PeerLost`], perhaps without the last messages |
///
/// To send and receive at once, [`split`](Self::split) it. To give any wait a deadline, wrap it in
/// [`tokio::time::timeout`]. [`Endpoint`](crate::Endpoint) has an example.
#[derive(Debug)]
pub struct Pipe {
    send: SendHalf,
    recv: RecvHalf,
}

/// Looks at a pipe without keeping it open.
#[derive(Debug, Clone)]
pub(crate) struct Watch {
    session: Arc<Session>,
    id: u64,
}

/// One counted reference to a pipe's state.
pub(super) struct Handle {
    pub(super) session: Arc<Session>,
    id: u64,
    _endpoint: Option<Arc<Lifeline>>,
}

impl Pipe {
    /// How many handles a new pipe has. Its state counts them before `new` is called.
    pub(super) const HANDLES: u8 = 2;

    pub(super) fn new(session: &Arc<Session>, id: u64) -> Self {
        let handle =
            || Handle { session: session.clone(), id, _endpoint: session.endpoint.upgrade() };
        Self { send: SendHalf(handle()), recv: RecvHalf { handle: handle(), failed: false } }
    }

    /// Queues `message`, waiting while the peer is too far behind.
    ///
    /// Success means queued: [`flush`](Self::flush) and [`close`](Self::close) prove delivery.
    /// A message over the peer's [`Limits`](crate::Limits) fails here, and the pipe goes on.
    ///
    /// # Cancel safety
    ///
    /// The message is committed in the poll that returns `Ok`. If the future is dropped earlier,
    /// none of it is sent; afterwards, the pipe sends all of it.
    pub async fn send(&mut self, message: Message) -> Result<()> {
        self.send.send(message).await
    }

    /// Waits for the next message. `None` means that the peer finished cleanly.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing. A large message keeps arriving for the next call.
    pub async fn recv(&mut self) -> Result<Option<Message>> {
        self.recv.recv().await
    }

    /// Waits for the next message's descriptor, so that the caller can choose its buffers or
    /// refuse it. `None` means that the peer finished cleanly.
    ///
    /// From then until the next [`recv`](Self::recv), the peer holds back each message over
    /// 64 KiB until it is accepted, which costs a round trip and saves a copy.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future, or the offer, leaves the message next in line.
    pub async fn recv_offer(&mut self) -> Result<Option<Offer<'_>>> {
        self.recv.recv_offer().await
    }

    /// Waits until the peer's application has taken every message sent so far. If it refused any
    /// since the last flush, this reports the first, and the pipe goes on.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn flush(&mut self) -> Result<()> {
        self.send.flush().await
    }

    /// Ends the sending direction cleanly, without waiting. Receiving goes on.
    pub fn finish(&mut self) {
        self.send.finish();
    }

    /// Finishes, stops receiving, and waits until the peer's application has taken every message.
    ///
    /// Success means delivered. The peer's own `close` fails if this end left any of its messages
    /// untaken.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the pipe finishes in the background; only the proof is lost.
    pub async fn close(self) -> Result<()> {
        // Stopping first means that two ends which close with messages untaken both get an
        // error, instead of waiting for each other.
        drop(self.recv);
        self.send.close().await
    }

    /// Ends both directions now, stops any upload, and drops messages not yet taken. The peer gets
    /// [`ErrorKind::Aborted`] with `reason`.
    pub fn abort(self, reason: &str) {
        self.send.abort(reason);
    }

    /// Separates the directions, for use at once or in different tasks.
    pub fn split(self) -> (SendHalf, RecvHalf) {
        (self.send, self.recv)
    }

    /// Who is at the other end.
    pub fn peer(&self) -> &Peer {
        self.send.peer()
    }

    /// This pipe's counts and the state of its connection.
    pub fn stats(&self) -> Stats {
        self.send.stats()
    }

    /// A view of this pipe that outlives its halves.
    pub(crate) fn watch(&self) -> Watch {
        self.recv.watch()
    }

    /// See [`RecvHalf::was_turned_away`].
    #[cfg(feature = "rpc")]
    pub(crate) fn was_turned_away(&self) -> bool {
        self.recv.was_turned_away()
    }

    pub(crate) fn abort_with(self, reason: Reason) {
        self.send.abort_with(reason);
    }
}

impl Watch {
    /// Whether the peer still listens to this pipe, and answers when asked.
    pub(crate) async fn is_live(&self) -> bool {
        let open = || {
            let ended = self
                .session
                .with(|state| state.update(self.id, |pipe, _| pipe.outbound.has_failed()));
            ended == Some(false)
        };
        open() && self.session.probe().await && open()
    }

    pub(crate) fn peer(&self) -> &Peer {
        &self.session.peer
    }

    /// Resolves once the peer takes no more messages, or is gone.
    #[cfg(feature = "rpc")]
    pub(crate) async fn abandoned(&self) {
        std::future::poll_fn(|cx| {
            let failed = self.session.with(|state| {
                state.update(self.id, |pipe, _| {
                    pipe.outbound.watcher.register(cx);
                    pipe.outbound.has_failed()
                })
            });
            if failed == Some(false) {
                std::task::Poll::Pending
            } else {
                std::task::Poll::Ready(())
            }
        })
        .await;
    }

    #[cfg(feature = "rpc")]
    pub(crate) fn abort(&self, reason: Reason) {
        self.session.with(|state| {
            state.update(self.id, |pipe, common| pipe.abort(reason, aborted(), common))
        });
    }
}

fn aborted() -> Error {
    Error::new(ErrorKind::Aborted, "this end aborted the pipe")
}

impl Handle {
    pub(super) fn with<T>(&self, change: impl FnOnce(&mut PipeState, &mut Common) -> T) -> T {
        let result = self.session.with(|state| state.update(self.id, change));
        result.expect("a pipe's state outlives its handles")
    }

    /// Makes the last change of this handle, from its owner's `drop`.
    pub(super) fn release(&self, change: impl FnOnce(&mut PipeState, &mut Common)) {
        self.with(|pipe, common| {
            change(pipe, common);
            pipe.handles -= 1;
        });
    }

    pub(super) fn watch(&self) -> Watch {
        Watch { session: self.session.clone(), id: self.id }
    }

    pub(super) fn blame(&self, error: Error) -> Error {
        error.with_peer(&self.session.peer)
    }

    pub(super) fn abort(&self, reason: Reason) {
        self.with(|pipe, common| pipe.abort(reason, aborted(), common));
    }

    pub(super) fn stats(&self) -> Stats {
        let (delivered, received) =
            self.with(|pipe, _| (pipe.outbound.receipted(), pipe.inbound.taken()));
        let (path, lanes) =
            self.session.with(|state| (state.lanes.total(state.path), state.lanes.count()));
        Stats { delivered, received, path, lanes }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pipe {} with {}", self.id, self.session.peer)
    }
}
