//! The sending direction of a pipe.

use std::{
    fmt,
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures::Sink;

use super::{
    connect::Node,
    session::{Peer, PipeRef},
    stats::Stats,
};
use crate::{Error, ErrorKind, Message, Result, wire::Reason};

/// The sending direction of a [`Pipe`](crate::Pipe).
///
/// As a [`Sink`], flushing returns at once, since a message needs no further polling to leave,
/// and closing is [`close`](Self::close). Dropping it unfinished still delivers what was sent,
/// followed by an error.
///
/// ```
/// # async fn echo(pipe: tensorduct::Pipe) -> tensorduct::Result<()> {
/// use futures::StreamExt;
///
/// let (send, recv) = pipe.split();
/// recv.forward(send).await
/// # }
/// ```
pub struct SendHalf {
    pipe: PipeRef,
    _endpoint: Arc<Node>,
}

impl SendHalf {
    pub(super) fn new(pipe: PipeRef, endpoint: Arc<Node>) -> Self {
        Self { pipe, _endpoint: endpoint }
    }

    /// See [`Pipe::send`](crate::Pipe::send).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped before it is done, none of the message is sent.
    pub async fn send(&mut self, message: Message) -> Result<()> {
        self.send_and_finish_if(message, false).await
    }

    /// A message that `is_last` and the end after it are one step, and so leave in one packet.
    pub(crate) async fn send_and_finish_if(
        &mut self,
        message: Message,
        is_last: bool,
    ) -> Result<()> {
        let mut slot = Some(self.pipe.prepare(message)?);
        poll_fn(|cx| {
            self.pipe.poll(cx, |pipe, connection, cx| {
                ready!(pipe.poll_ready(cx, connection))?;
                pipe.commit(&mut slot, connection)?;
                if is_last {
                    pipe.finish();
                }
                Poll::Ready(Ok(()))
            })
        })
        .await
    }

    /// See [`Pipe::flush`](crate::Pipe::flush).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn flush(&mut self) -> Result<()> {
        poll_fn(|cx| self.poll_delivered(cx, false)).await
    }

    /// Ends this direction cleanly, without waiting.
    pub fn finish(&mut self) {
        self.pipe.change(|pipe, _| pipe.finish());
    }

    /// Finishes, and waits until the peer's application has taken every message.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the pipe finishes in the background; only the proof is lost.
    pub async fn close(mut self) -> Result<()> {
        poll_fn(|cx| Pin::new(&mut self).poll_close(cx)).await
    }

    /// See [`Pipe::abort`](crate::Pipe::abort). This ends the other half too.
    pub fn abort(self, reason: &str) {
        let text = format!("the peer aborted the pipe: {reason}");
        self.abort_with(Reason::new(ErrorKind::Aborted, &text));
    }

    /// Who is at the other end.
    pub fn peer(&self) -> &Peer {
        self.pipe.peer()
    }

    /// This pipe's counts and the state of its connection.
    pub fn stats(&self) -> Stats {
        Stats::of(&self.pipe)
    }

    /// Resolves once fewer than `most` large messages wait for a connection to take them. Credit
    /// allows far more, and whatever is sent next waits behind them all.
    #[cfg(any(feature = "group", feature = "transfer"))]
    pub(crate) fn poll_backlog_below(&self, most: usize, cx: &Context<'_>) -> Poll<()> {
        self.pipe.change(|pipe, connection| pipe.poll_backlog_below(most, cx, connection))
    }

    #[cfg(feature = "rpc")]
    pub(crate) fn peer_reads_headers(&self) -> bool {
        self.pipe.session().peer_has(crate::wire::Hello::HEADERS)
    }

    pub(crate) fn abort_with(&self, reason: Reason) {
        self.pipe.abort(reason);
    }

    fn poll_delivered(&self, cx: &Context<'_>, with_end: bool) -> Poll<Result<()>> {
        let delivered =
            self.pipe.change(|pipe, connection| pipe.poll_delivered(cx, with_end, connection));
        delivered.map_err(|error| self.pipe.name_peer(error))
    }
}

impl Sink<Message> for SendHalf {
    type Error = Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.pipe.poll(cx, |pipe, connection, cx| pipe.poll_ready(cx, connection))
    }

    fn start_send(self: Pin<&mut Self>, message: Message) -> Result<()> {
        let mut slot = Some(self.pipe.prepare(message)?);
        let committed = self.pipe.change(|pipe, connection| pipe.commit(&mut slot, connection));
        committed.map_err(|error| self.pipe.name_peer(error))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.finish();
        self.poll_delivered(cx, true)
    }
}

impl Drop for SendHalf {
    fn drop(&mut self) {
        self.pipe.drop_sender();
    }
}

impl fmt::Debug for SendHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SendHalf").field(&self.pipe).finish()
    }
}
