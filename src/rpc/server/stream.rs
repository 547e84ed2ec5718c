//! A handler's two ends of a streaming call.

use std::{
    fmt,
    future::poll_fn,
    marker::PhantomData,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures::Stream;

use super::{admission::admit, line::Line};
use crate::{
    Error, RecvHalf, Result,
    budget::{Budget, Share},
    rpc::{CallError, Payload, envelope},
};

/// What the caller of a streaming method sends, also as a [`Stream`] that ends after an error.
/// [`StreamingMethod`](crate::rpc::StreamingMethod) has an example.
pub struct Inputs<T> {
    half: RecvHalf,
    bytes: Arc<Budget>,
    /// Counts the input that is arriving, or that the handler got last.
    share: Option<Share>,
    arriving: bool,
    failed: bool,
    item: PhantomData<fn() -> T>,
}

/// Sends a streaming method's outputs. The stream ends when the handler returns.
pub struct Outputs<T> {
    line: Line,
    item: PhantomData<fn(T)>,
}

impl<T: Payload> Inputs<T> {
    pub(super) fn new(half: RecvHalf, bytes: Arc<Budget>) -> Self {
        Self { half, bytes, share: None, arriving: false, failed: false, item: PhantomData }
    }

    /// Waits for the next input. `None` means that the caller has finished.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub async fn recv(&mut self) -> Result<Option<T>> {
        poll_fn(|cx| self.poll_input(cx)).await
    }

    #[cfg(feature = "kv")]
    pub(crate) fn watch(&self) -> crate::pipe::Watch {
        self.half.watch()
    }

    /// The memory that the next input will take, once its descriptor has come.
    #[cfg(feature = "kv")]
    pub(crate) async fn next_size(&mut self) -> Result<u64> {
        self.share = None;
        let size = poll_fn(|cx| self.half.poll_head(cx, |head| head.descriptor().memory()));
        Ok(size.await?.unwrap_or(0))
    }

    fn poll_input(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<T>>> {
        ready!(tokio::task::coop::poll_proceed(cx)).made_progress();
        if !self.arriving {
            self.share = None;
            let size = ready!(self.half.poll_head(cx, |head| head.descriptor().memory()))?;
            self.share = Some(admit(&self.bytes, size.unwrap_or(0), "bytes")?);
            self.arriving = true;
        }
        let message = ready!(self.half.poll_recv(cx));
        self.arriving = false;
        let Some(message) = message? else { return Poll::Ready(Ok(None)) };
        Poll::Ready(match envelope::open::<T, ()>(message) {
            Ok(Some(input)) => Ok(Some(input)),
            Err(CallError::Unknown(error)) => Err(error),
            _ => Err(Error::protocol("the caller sent something other than an input")),
        })
    }
}

impl<T: Payload> Stream for Inputs<T> {
    type Item = Result<T>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        if this.failed {
            return Poll::Ready(None);
        }
        let input = ready!(this.poll_input(cx));
        this.failed = input.is_err();
        Poll::Ready(input.transpose())
    }
}

impl<T: Payload> Outputs<T> {
    pub(super) fn new(line: Line) -> Self {
        Self { line, item: PhantomData }
    }

    /// Queues `output`, waiting while the caller is too far behind.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped before it is done, none of the output is sent.
    pub async fn send(&self, output: T) -> Result<()> {
        let message = envelope::value(&output)?;
        drop(output);
        self.line.send(message).await
    }
}

impl<T> fmt::Debug for Inputs<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Inputs").field(&self.half).finish()
    }
}

impl<T> fmt::Debug for Outputs<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outputs").finish_non_exhaustive()
    }
}
