//! Both directions of a pipe in one handle.

use std::sync::Arc;

use super::{
    connect::Node,
    offer::Offer,
    recv_half::RecvHalf,
    send_half::SendHalf,
    session::{NewPipe, Peer, Watch},
    stats::Stats,
};
use crate::{Message, Result, TensorMut};

/// An ordered, two-way channel of [`Message`]s, each of which arrives whole and once.
///
/// A pipe ends in one of three ways, and the peer can tell them apart:
///
/// | This end | The peer's `recv`, after the messages sent so far |
/// |---|---|
/// | [`finish`](Self::finish) or [`close`](Self::close) | `Ok(None)` |
/// | is dropped without either | [`Aborted`](crate::ErrorKind::Aborted) |
/// | dies | [`PeerLost`](crate::ErrorKind::PeerLost), perhaps without the last messages |
///
/// To send and receive at once, [`split`](Self::split) it. To give any wait a deadline, wrap it in
/// [`tokio::time::timeout`]. [`Endpoint`](crate::Endpoint) has an example.
#[derive(Debug)]
pub struct Pipe {
    send: SendHalf,
    recv: RecvHalf,
}

impl Pipe {
    pub(super) fn new(pipe: NewPipe, endpoint: &Arc<Node>) -> Self {
        let (send, recv) = pipe.into_handles();
        Self {
            send: SendHalf::new(send, endpoint.clone()),
            recv: RecvHalf::new(recv, endpoint.clone()),
        }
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
    /// A message that needs more memory than this host has free is refused before any is
    /// allocated. Both ends get [`OutOfMemory`](crate::ErrorKind::OutOfMemory), the sender from its
    /// next `flush` or `close`, and the pipe goes on.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing. A large message keeps arriving for the next call.
    pub async fn recv(&mut self) -> Result<Option<Message>> {
        self.recv.recv().await
    }

    /// Queues `buffers` for a coming message to land in: one for each of its tensors, in order, of
    /// the same dtype and shape. Each call serves one message, the first that has no buffers yet.
    ///
    /// [`recv`](Self::recv) returns the message, whose tensors are those buffers, and
    /// [`Tensor::try_into_mut`](crate::Tensor::try_into_mut) makes them ready to be posted again.
    /// [`TensorMut::from_owner`] makes a buffer of any memory.
    ///
    /// Posting never slows the sender. A message that begins to arrive before its buffers are
    /// posted is copied into them, as is one of at most 64 KiB, and
    /// [`Stats::messages_copied`] counts those. Keep a few sets posted, and post another at once
    /// for each message received.
    ///
    /// If a message does not fit its buffers, `recv` fails with
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), and the message stays next in line until
    /// the buffers are taken back with [`unpost`](Self::unpost).
    ///
    /// ```
    /// # async fn train(pipe: &mut tensorduct::Pipe) -> tensorduct::Result<()> {
    /// use tensorduct::{DType, TensorMut};
    ///
    /// for _ in 0..4 {
    ///     pipe.post(vec![TensorMut::zeros(DType::F32, &[1024, 1024])?]);
    /// }
    /// while let Some(message) = pipe.recv().await? {
    ///     println!("{}", message.tensor("grad")?.as_slice::<f32>()?[0]);
    ///     let buffers = message.into_tensors().map(|(_, tensor)| tensor.try_into_mut());
    ///     pipe.post(buffers.collect::<Result<_, _>>().expect("no clone was kept"));
    /// }
    /// # Ok(()) }
    /// ```
    pub fn post(&mut self, buffers: Vec<TensorMut>) {
        self.recv.post(buffers);
    }

    /// How many [posted](Self::post) sets of buffers the pipe still holds.
    pub fn num_posted(&self) -> usize {
        self.recv.num_posted()
    }

    /// Takes back, in order, each [posted](Self::post) set of buffers that no message has been
    /// matched with. A set whose message has been announced stays, for `recv` to return. If that
    /// message never becomes whole, its buffers are dropped with the pipe.
    pub fn unpost(&mut self) -> Vec<Vec<TensorMut>> {
        self.recv.unpost()
    }

    /// Waits for the next message's descriptor, so that the caller can choose its buffers or
    /// refuse it. `None` means that the peer finished cleanly.
    ///
    /// From then until the next [`recv`](Self::recv), the peer holds back each message over
    /// 64 KiB until it is accepted, which costs a round trip and saves a copy. A reader that knows
    /// what is coming saves both with [`post`](Self::post).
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
    /// [`Aborted`](crate::ErrorKind::Aborted) with `reason`.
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
}
