//! Receiving in two steps.

use std::future::poll_fn;

use super::session::PipeRef;
use crate::{Descriptor, ErrorKind, Message, Result, TensorMut, wire::Reason};

/// A message whose descriptor has arrived, to be accepted or refused.
///
/// ```
/// # async fn step(pipe: &mut tensorduct::Pipe) -> tensorduct::Result<()> {
/// use tensorduct::{DType, TensorMut};
///
/// let weights = TensorMut::zeros(DType::F32, &[1024, 1024])?;
/// if let Some(offer) = pipe.recv_offer().await? {
///     if offer.descriptor().metadata() == "weights" {
///         let message = offer.accept_into(vec![weights]).await?;
///     } else {
///         offer.refuse("only weights are wanted");
///     }
/// }
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "a dropped offer is offered again"]
pub struct Offer<'a> {
    pipe: &'a PipeRef,
    descriptor: Descriptor,
}

impl<'a> Offer<'a> {
    pub(super) fn new(pipe: &'a PipeRef, descriptor: Descriptor) -> Self {
        Self { pipe, descriptor }
    }

    /// What the message holds.
    pub fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    /// Receives the message into new memory, or into the buffers that were posted for it.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves the message next in line.
    pub async fn accept(self) -> Result<Message> {
        let message = poll_fn(|cx| self.pipe.poll_recv(cx, true)).await?;
        Ok(message.expect("an offered message leaves the queue only with an error"))
    }

    /// Receives the message into `buffers`, one for each tensor, of its dtype and shape. The
    /// message's tensors are those buffers, and [`Tensor::try_into_mut`](crate::Tensor::try_into_mut)
    /// gives them back for the next one. If they do not match, the message stays next in line.
    /// Any buffers that were [posted](crate::Pipe::post) for this message and fit it are dropped.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the pipe owns the buffers, and the next receive returns the message in them.
    pub async fn accept_into(self, buffers: Vec<TensorMut>) -> Result<Message> {
        self.descriptor.check_buffers(&buffers)?;
        drop(self.pipe.change(|pipe, _| pipe.post_first(buffers)));
        self.accept().await
    }

    /// Declines the message and stops its upload. The pipe goes on, and the sender's next
    /// [`flush`](crate::Pipe::flush) or [`close`](crate::Pipe::close) fails with `reason`.
    pub fn refuse(self, reason: &str) {
        let reason = Reason::new(ErrorKind::Refused, reason);
        self.pipe.change(|pipe, connection| pipe.refuse(reason, connection));
    }
}
