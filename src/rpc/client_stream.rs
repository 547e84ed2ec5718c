//! The caller's two ends of a streaming call.

use std::{
    fmt,
    marker::PhantomData,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures::{Stream, StreamExt};
use tokio::time::{Instant, Sleep, sleep_until, timeout_at};

use super::{CallError, StreamingMethod, envelope};
use crate::{Error, ErrorKind, Pipe, RecvHalf, Result, SendHalf};

/// Sends a streaming call's inputs. [`StreamingMethod`] has an example.
///
/// If it is dropped unfinished, a handler that reads its inputs gets an error, not a clean end.
pub struct CallSender<M> {
    half: SendHalf,
    deadline: Option<Instant>,
    method: PhantomData<fn(M)>,
}

/// Receives a streaming call's outputs and its result, also as a [`Stream`], which ends after an
/// error. Dropping it cancels the call.
pub struct CallReceiver<M> {
    /// `None` once the call has ended.
    half: Option<RecvHalf>,
    deadline: Option<Pin<Box<Sleep>>>,
    span: tracing::Span,
    /// Stands in for the name that `M` has.
    name: Option<Arc<str>>,
    method: PhantomData<fn(M)>,
}

pub(super) fn split<M>(
    pipe: Pipe,
    deadline: Option<Instant>,
    span: tracing::Span,
    name: Option<Arc<str>>,
) -> (CallSender<M>, CallReceiver<M>) {
    let (send, recv) = pipe.split();
    let timer = deadline.map(|deadline| Box::pin(sleep_until(deadline)));
    (
        CallSender { half: send, deadline, method: PhantomData },
        CallReceiver { half: Some(recv), deadline: timer, span, name, method: PhantomData },
    )
}

impl<M: StreamingMethod> CallSender<M> {
    /// Queues `input`, waiting while the handler is too far behind. If the call has ended this
    /// fails, and the receiver says why.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped before it is done, none of the input is sent.
    pub async fn send(&mut self, input: M::Input) -> Result<()> {
        let send = self.half.send(envelope::value(&input)?);
        drop(input);
        match self.deadline {
            Some(deadline) => timeout_at(deadline, send).await.unwrap_or_else(|_| Err(expired())),
            None => send.await,
        }
    }

    /// Tells the handler that no more inputs follow.
    pub fn finish(mut self) {
        self.half.finish();
    }
}

impl<M: StreamingMethod> CallReceiver<M> {
    /// Waits for the next output. `None` means that the handler has returned `Ok`, or that its
    /// error was returned before.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub async fn recv(&mut self) -> Result<Option<M::Output>, CallError<M::Error>> {
        self.next().await.transpose()
    }
}

impl<M: StreamingMethod> Stream for CallReceiver<M> {
    type Item = Result<M::Output, CallError<M::Error>>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let Some(half) = &mut this.half else { return Poll::Ready(None) };
        let _entered = this.span.enter();
        let result = match half.poll_recv(cx) {
            Poll::Ready(Ok(Some(message))) => envelope::open(message),
            Poll::Ready(Ok(None)) => {
                Err(CallError::Unknown(Error::protocol("the stream has no result")))
            }
            Poll::Ready(Err(error)) if half.was_turned_away() => Err(CallError::NotRun(error)),
            Poll::Ready(Err(error)) => Err(CallError::Unknown(error)),
            Poll::Pending => {
                let Some(timer) = &mut this.deadline else { return Poll::Pending };
                std::task::ready!(timer.as_mut().poll(cx));
                Err(CallError::Unknown(expired()))
            }
        };
        let name = this.name.as_deref().unwrap_or(M::NAME);
        let result = result.map_err(|error| error.blame(half.peer(), name));
        if !matches!(result, Ok(Some(_))) {
            this.half = None;
        }
        Poll::Ready(result.transpose())
    }
}

fn expired() -> Error {
    Error::new(ErrorKind::TimedOut, "the stream's deadline passed")
}

impl<M> fmt::Debug for CallSender<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CallSender").field(&self.half).finish()
    }
}

impl<M> fmt::Debug for CallReceiver<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CallReceiver").field(&self.half).finish()
    }
}
