//! The two directions of a pipe, as separate handles.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures::{Sink, Stream};
use tokio::task::coop;

use super::{Offer, Peer, Stats, handle::Handle, inbound::Head};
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
#[derive(Debug)]
pub struct SendHalf(pub(super) Handle);

/// The receiving direction of a [`Pipe`](crate::Pipe).
///
/// As a [`Stream`] it ends when the peer finishes, or after the first error.
/// Dropping it tells the peer to stop sending.
#[derive(Debug)]
pub struct RecvHalf {
    pub(super) handle: Handle,
    /// Whether the `Stream` has given an error.
    pub(super) failed: bool,
}

impl SendHalf {
    /// See [`Pipe::send`](crate::Pipe::send).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped before it is done, none of the message is sent.
    pub async fn send(&mut self, message: Message) -> Result<()> {
        self.check(&message)?;
        let mut slot = Some(message);
        poll_fn(|cx| {
            cooperate(cx, |cx| {
                self.0.with(|pipe, common| {
                    ready!(pipe.outbound.poll_ready(cx))?;
                    Poll::Ready(pipe.outbound.commit(&mut slot, &mut pipe.out, common))
                })
            })
        })
        .await
        .map_err(|error| self.0.blame(error))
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
        self.0.with(|pipe, _| pipe.outbound.end(|| None));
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
        self.0.abort(Reason::new(
            ErrorKind::Aborted,
            &format!("the peer aborted the pipe: {reason}"),
        ));
    }

    /// Who is at the other end.
    pub fn peer(&self) -> &Peer {
        &self.0.session.peer
    }

    /// This pipe's counts and the state of its connection.
    pub fn stats(&self) -> Stats {
        self.0.stats()
    }

    pub(crate) fn abort_with(&self, reason: Reason) {
        self.0.abort(reason);
    }

    fn check(&self, message: &Message) -> Result<()> {
        message.descriptor().check(&self.0.session.limits).map_err(|error| self.0.blame(error))
    }

    fn poll_delivered(&self, cx: &Context<'_>, ended: bool) -> Poll<Result<()>> {
        let delivered = self.0.with(|pipe, _| pipe.outbound.poll_delivered(cx, ended));
        delivered.map_err(|error| self.0.blame(error))
    }
}

impl Sink<Message> for SendHalf {
    type Error = Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let ready = cooperate(cx, |cx| self.0.with(|pipe, _| pipe.outbound.poll_ready(cx)));
        ready.map_err(|error| self.0.blame(error))
    }

    fn start_send(self: Pin<&mut Self>, message: Message) -> Result<()> {
        self.check(&message)?;
        let mut slot = Some(message);
        let committed =
            self.0.with(|pipe, common| pipe.outbound.commit(&mut slot, &mut pipe.out, common));
        committed.map_err(|error| self.0.blame(error))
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
        let reason =
            || Reason::new(ErrorKind::Aborted, "the peer dropped the pipe without finishing it");
        self.0.release(|pipe, _| pipe.outbound.end(|| Some(reason())));
    }
}

impl RecvHalf {
    /// See [`Pipe::recv`](crate::Pipe::recv).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub async fn recv(&mut self) -> Result<Option<Message>> {
        poll_fn(|cx| self.poll_recv(cx, false)).await
    }

    /// See [`Pipe::recv_offer`](crate::Pipe::recv_offer).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future, or the offer, leaves the message next in line.
    pub async fn recv_offer(&mut self) -> Result<Option<Offer<'_>>> {
        self.handle.with(|pipe, _| pipe.inbound.prefer(None, true, &mut pipe.out));
        let descriptor = poll_fn(|cx| self.poll_head(cx, |head| head.descriptor.clone())).await?;
        Ok(descriptor.map(|descriptor| Offer::new(self, descriptor)))
    }

    /// Who is at the other end.
    pub fn peer(&self) -> &Peer {
        &self.handle.session.peer
    }

    /// This pipe's counts and the state of its connection.
    pub fn stats(&self) -> Stats {
        self.handle.stats()
    }

    /// Looks at the next message without granting or taking it.
    pub(crate) fn poll_head<T>(
        &mut self,
        cx: &mut Context<'_>,
        look: impl FnOnce(Head<'_>) -> T,
    ) -> Poll<Result<Option<T>>> {
        let head =
            self.handle.with(|pipe, _| pipe.inbound.poll_head(cx).map_ok(|head| head.map(look)));
        head.map_err(|error| self.handle.blame(error))
    }

    /// `ask_first` says whether later large messages should wait to be accepted.
    pub(crate) fn poll_recv(
        &mut self,
        cx: &mut Context<'_>,
        ask_first: bool,
    ) -> Poll<Result<Option<Message>>> {
        let taken = cooperate(cx, |cx| {
            self.handle.with(|pipe, common| {
                pipe.inbound.prefer(None, ask_first, &mut pipe.out);
                let message = ready!(pipe.inbound.poll_take(cx, &mut pipe.out, common))?;
                Poll::Ready(Ok((message, pipe.inbound.take_target())))
            })
        });
        Poll::Ready(match ready!(taken) {
            Ok((Some(message), Some(buffers))) => message.copied_into(buffers).map(Some),
            Ok((message, _)) => Ok(message),
            Err(error) => Err(self.handle.blame(error)),
        })
    }

    /// Whether the peer has said that it will take no message of ours, and has taken none.
    #[cfg(feature = "rpc")]
    pub(crate) fn was_turned_away(&self) -> bool {
        self.handle.with(|pipe, _| pipe.outbound.told && pipe.outbound.receipted() == 0)
    }

    pub(crate) fn watch(&self) -> super::Watch {
        self.handle.watch()
    }

    /// Asks the sender to keep at most `bytes` ahead of this reader.
    pub(crate) fn set_window(&mut self, bytes: u64) {
        self.handle.with(|pipe, _| pipe.inbound.prefer(Some(bytes), false, &mut pipe.out));
    }
}

impl Stream for RecvHalf {
    type Item = Result<Message>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.failed {
            return Poll::Ready(None);
        }
        let next = ready!(self.poll_recv(cx, false));
        self.failed = next.is_err();
        Poll::Ready(next.transpose())
    }
}

impl Drop for RecvHalf {
    fn drop(&mut self) {
        let why = || {
            let error = Error::new(ErrorKind::Closed, "the peer has stopped receiving");
            (error.clone(), Reason::from(&error))
        };
        self.handle.release(|pipe, common| pipe.inbound.stop(why, &mut pipe.out, common));
    }
}

/// Makes a loop that is always ready yield now and then, so that the driver gets its turn.
fn cooperate<T>(cx: &mut Context<'_>, poll: impl FnOnce(&mut Context<'_>) -> Poll<T>) -> Poll<T> {
    let budget = ready!(coop::poll_proceed(cx));
    let result = ready!(poll(cx));
    budget.made_progress();
    Poll::Ready(result)
}
