//! Copying a tensor, wherever it and its destination lie.

use std::{future::poll_fn, ops::Range};

use bytes::Bytes;

use super::{Lent, Loan, Tensor, TensorMut};
use crate::{Error, Result, cuda::Copies};

/// Keeps a copy from writing to a buffer whose owner has been told that the work is cancelled.
struct EndOnDrop(Copies);

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        self.0.end();
    }
}

impl Tensor {
    /// Fills `buffer`, which has the same dtype and shape, and gives it back. Either may be on a GPU.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the buffer. It blocks until the copies have ended, and gives up those
    /// that wait for a stream's work.
    pub async fn copy_into(&self, buffer: TensorMut) -> Result<TensorMut> {
        if self.spec() != buffer.spec() {
            let text =
                format!("the tensor is {}, but its buffer is {}", self.spec(), buffer.spec());
            return Err(Error::invalid(text));
        }
        let copies = EndOnDrop(Copies::default());
        let (loan, memory) = Loan::anywhere(buffer);
        self.start_copy(0..self.byte_len(), memory, &copies.0);
        poll_fn(|cx| copies.0.poll(cx)).await?;
        Ok(loan.reclaim().expect("every copy has given its memory back"))
    }

    /// The same elements in host memory. That is a copy only if the tensor is on a GPU.
    ///
    /// # Cancel safety
    ///
    /// As for [`copy_into`](Self::copy_into).
    pub async fn to_host(&self) -> Result<Self> {
        if !self.is_on_device() {
            return Ok(self.clone());
        }
        let copy = self.copy_into(TensorMut::to_overwrite(self.spec().clone())?).await?;
        copy.freeze().with_encoding(self.encoding())
    }

    /// Copies the bytes in `range` to as many: now if both are on the host, and otherwise among `copies`.
    pub(crate) fn start_copy(&self, range: Range<usize>, to: Lent, copies: &Copies) {
        let on_host = |tensor: &Self| tensor.to_bytes().expect("the tensor is on the host");
        match (self.device_bytes().map(|bytes| bytes.slice(range.clone())), to) {
            (None, Lent::Host(mut to)) => to.bytes_mut().copy_from_slice(&on_host(self)[range]),
            (None, Lent::Device(to)) => {
                let from = on_host(self).slice(range);
                for (place, piece) in to.pieces() {
                    copies.upload(piece, filler(from.slice(place)));
                }
            }
            (Some(from), mut to) => {
                for (place, piece) in from.pieces() {
                    let part = to.split_to(place.len());
                    let copies_on = copies.clone();
                    copies.download(piece, move |bytes| {
                        match part {
                            Lent::Host(mut part) => part.bytes_mut().copy_from_slice(bytes),
                            Lent::Device(part) => {
                                copies_on.upload(part, filler(Bytes::copy_from_slice(bytes)))
                            }
                        }
                        Ok(())
                    });
                }
            }
        }
    }
}

fn filler(bytes: Bytes) -> impl FnOnce(&mut [u8]) -> Result<()> {
    move |pinned| {
        pinned.copy_from_slice(&bytes);
        Ok(())
    }
}
