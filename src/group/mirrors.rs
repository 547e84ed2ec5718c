//! The host's copies of an operation's tensors that are on a GPU. The group works on those.

use std::{
    sync::{Arc, Mutex, Weak},
    task::{Context, Poll},
};

use super::data::SharedTensors;
use crate::{
    Error, Result, TensorMut, TensorSpec,
    cuda::{Copies, DeviceBytes},
    sync::lock,
    tensor::Lent,
};

#[derive(Default)]
pub(super) struct Mirrors {
    /// The operation's tensors, and the GPU's bytes for those of them that have yet to be filled.
    tensors: Weak<Mutex<Vec<TensorMut>>>,
    unfilled: Vec<(usize, DeviceBytes)>,
    /// Present once any copy has been started.
    copies: Option<Copies>,
    lack_of_memory: Option<Error>,
}

impl Mirrors {
    /// Memory to stand in for the tensor with `spec` and `bytes`, at `place` among the operation's.
    pub(super) fn add(
        &mut self,
        place: usize,
        spec: &TensorSpec,
        bytes: &DeviceBytes,
    ) -> TensorMut {
        self.unfilled.push((place, bytes.clone()));
        self.or_empty(TensorMut::to_overwrite(spec.clone()))
    }

    /// Keeps an error for [`check`](Self::check).
    pub(super) fn or_empty(&mut self, allocated: Result<TensorMut>) -> TensorMut {
        allocated.unwrap_or_else(|error| {
            self.lack_of_memory = Some(error);
            TensorMut::empty()
        })
    }

    pub(super) fn share(&mut self, tensors: Vec<TensorMut>) -> SharedTensors {
        let tensors = Arc::new(Mutex::new(tensors));
        self.tensors = Arc::downgrade(&tensors);
        tensors
    }

    /// Fails if the host had no memory for one.
    pub(super) fn check(&self) -> Result<()> {
        self.lack_of_memory.clone().map_or(Ok(()), Err)
    }

    /// Starts to fill them, if there are any. The operation must wait for the copies.
    pub(super) fn download(&mut self) -> Option<Copies> {
        for (index, bytes) in self.unfilled.drain(..) {
            let copies = self.copies.get_or_insert_default();
            for (place, piece) in bytes.pieces() {
                let tensors = self.tensors.clone();
                copies.download(piece, move |bytes| {
                    // They are gone if the group has ended.
                    if let Some(tensors) = tensors.upgrade()
                        && let Some(mirror) = lock(&tensors).get_mut(index)
                    {
                        mirror.bytes_mut()[place].copy_from_slice(bytes);
                    }
                    Ok(())
                });
            }
        }
        self.copies.clone()
    }

    /// Starts to copy an operation's `result` to the GPU.
    pub(super) fn upload(&mut self, result: TensorMut, to: &DeviceBytes) {
        let copies = self.copies.get_or_insert_default();
        result.freeze().start_copy(0..to.len(), Lent::Device(to.clone()), copies);
    }

    /// Resolves once no copy is under way.
    pub(super) fn poll_copies(&self, cx: &Context<'_>) -> Poll<Result<()>> {
        self.copies.as_ref().map_or(Poll::Ready(Ok(())), |copies| copies.poll(cx))
    }

    /// Blocks until then, but for no kernel: a copy that waits for one fails.
    pub(super) fn end_copies(&self) {
        if let Some(copies) = &self.copies {
            copies.end();
        }
    }
}
