//! The receiving direction of a pipe.

use std::{
    fmt,
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures::Stream;

use super::{
    connect::Node,
    offer::Offer,
    proto::Incoming,
    session::{Peer, PipeRef, Watch},
    stats::Stats,
};
use crate::{Message, Result, TensorMut};

/// The receiving direction of a [`Pipe`](crate::Pipe).
///
/// As a [`Stream`] it ends when the peer finishes, or after the first error.
/// Dropping it tells the peer to stop sending.
pub struct RecvHalf {
    pipe: PipeRef,
    /// Whether the `Stream` has given an error.
    failed: bool,
    _endpoint: Arc<Node>,
}

impl RecvHalf {
    pub(super) fn new(pipe: PipeRef, endpoint: Arc<Node>) -> Self {
        Self { pipe, failed: false, _endpoint: endpoint }
    }

    /// See [`Pipe::recv`](crate::Pipe::recv).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub async fn recv(&mut self) -> Result<Option<Message>> {
        poll_fn(|cx| self.poll_recv(cx)).await
    }

    /// See [`Pipe::recv_offer`](crate::Pipe::recv_offer).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future, or the offer, leaves the message next in line.
    pub async fn recv_offer(&mut self) -> Result<Option<Offer<'_>>> {
        self.pipe.change(|pipe, _| pipe.set_ask_first(true));
        let descriptor = poll_fn(|cx| self.poll_head(cx, Incoming::share_descriptor)).await?;
        Ok(descriptor.map(|descriptor| Offer::new(&self.pipe, descriptor.to_descriptor())))
    }

    /// See [`Pipe::post`](crate::Pipe::post).
    pub fn post(&mut self, buffers: Vec<TensorMut>) {
        self.pipe.change(|pipe, _| pipe.post(buffers));
    }

    /// See [`Pipe::num_posted`](crate::Pipe::num_posted).
    pub fn num_posted(&self) -> usize {
        self.pipe.change(|pipe, _| pipe.posted())
    }

    /// See [`Pipe::unpost`](crate::Pipe::unpost).
    pub fn unpost(&mut self) -> Vec<Vec<TensorMut>> {
        self.pipe.change(|pipe, _| pipe.unpost()).into()
    }

    /// Who is at the other end.
    pub fn peer(&self) -> &Peer {
        self.pipe.peer()
    }

    /// This pipe's counts and the state of its connection.
    pub fn stats(&self) -> Stats {
        Stats::of(&self.pipe)
    }

    /// Looks at the next message without granting or taking it. `look` runs under the session's
    /// lock, so it must be brief.
    pub(crate) fn poll_head<T>(
        &mut self,
        cx: &mut Context<'_>,
        look: impl FnOnce(&mut Incoming) -> T,
    ) -> Poll<Result<Option<T>>> {
        self.pipe.poll_head(cx, look)
    }

    pub(crate) fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Message>>> {
        self.pipe.poll_recv(cx, false)
    }

    /// Whether the peer has said that it will take no message of ours, and has taken none.
    #[cfg(feature = "rpc")]
    pub(crate) fn was_turned_away(&self) -> bool {
        self.pipe.change(|pipe, _| pipe.was_turned_away())
    }

    /// Takes no more messages, and tells the peer why.
    #[cfg(feature = "rpc")]
    pub(crate) fn stop(&self, why: &crate::Error) {
        self.pipe.change(|pipe, connection| pipe.stop_receiving(why, connection));
    }

    pub(crate) fn watch(&self) -> Watch {
        self.pipe.watch()
    }

    /// Asks the sender to keep at most `bytes` ahead of this reader.
    pub(crate) fn set_window(&mut self, bytes: u64) {
        self.pipe.change(|pipe, _| pipe.set_window(bytes));
    }
}

impl Stream for RecvHalf {
    type Item = Result<Message>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.failed {
            return Poll::Ready(None);
        }
        let next = ready!(self.poll_recv(cx));
        self.failed = next.is_err();
        Poll::Ready(next.transpose())
    }
}

impl Drop for RecvHalf {
    fn drop(&mut self) {
        self.pipe.drop_receiver();
    }
}

impl fmt::Debug for RecvHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RecvHalf").field(&self.pipe).finish()
    }
}
