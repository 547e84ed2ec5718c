//! One message on its way out.

use std::sync::OnceLock;

use bytes::Bytes;

use crate::{
    Message, Result,
    wire::{EncodedDescriptor, Layout},
};

/// A message to commit, with the slow part of its encoding done before the lock is taken.
#[derive(Debug)]
pub(crate) struct Outgoing {
    pub(super) message: Message,
    pub(super) descriptor: EncodedDescriptor,
}

/// A message that stripes are cut from.
#[derive(Debug)]
pub(crate) struct Source {
    pub(super) number: u64,
    message: Message,
    stripe_shift: u8,
    /// Made by the first task that cuts a stripe, and so outside the lock.
    layout: OnceLock<Layout>,
}

impl Outgoing {
    /// `message` is within the peer's limits.
    pub(crate) fn new(message: Message) -> Self {
        Self { descriptor: EncodedDescriptor::if_large(message.descriptor()), message }
    }
}

impl Source {
    pub(super) fn new(number: u64, message: Message, stripe_shift: u8) -> Self {
        Self { number, message, stripe_shift, layout: OnceLock::new() }
    }

    /// The bytes of stripe `index`.
    pub(crate) fn cut(&self, index: u64) -> Result<Vec<Bytes>> {
        let layout = self.layout.get_or_init(|| {
            Layout::new(self.message.descriptor(), self.stripe_shift)
                .expect("a connection cuts stripes of a size that is allowed")
        });
        layout.cut(&self.message, index)
    }
}
