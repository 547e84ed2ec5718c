//! One message on its way out.

use std::{
    sync::{Arc, OnceLock},
    task::Waker,
};

use bytes::Bytes;

use crate::{
    Message, Result,
    wire::{EncodedDescriptor, Fetch, Layout, StripeHeader},
};

/// A message to commit, with the slow part of its encoding done before the lock is taken.
#[derive(Debug)]
pub(crate) struct Outgoing {
    pub(super) message: Message,
    pub(super) descriptor: EncodedDescriptor,
    /// Present if the message is on a GPU, to tell its pipe when a stripe has reached the host.
    pub(super) on_fetched: Option<Waker>,
}

/// A message that stripes are cut from.
#[derive(Debug)]
pub(super) struct Source {
    pub(super) number: u64,
    message: Message,
    on_fetched: Option<Waker>,
    stripe_shift: u8,
    /// Made at its first stripe, and so as a rule outside the lock.
    layout: OnceLock<Layout>,
}

/// One stripe for a connection to send.
#[derive(Debug, Clone)]
pub(crate) struct Stripe {
    pub(crate) header: StripeHeader,
    pub(super) source: Arc<Source>,
    /// Its bytes from a GPU. They are kept, since a lane may fail to deliver them.
    pub(super) fetch: Option<Arc<Fetch>>,
}

impl Stripe {
    pub(crate) fn cut(&self) -> Result<Vec<Bytes>> {
        self.source.layout().cut_fetched(
            &self.source.message,
            self.header.index,
            self.fetch.as_deref(),
        )
    }
}

impl Outgoing {
    /// `message` is within the peer's limits.
    pub(crate) fn new(message: Message, on_fetched: impl FnOnce() -> Waker) -> Self {
        Self {
            descriptor: EncodedDescriptor::if_large(message.descriptor()),
            on_fetched: message.is_on_device().then(on_fetched),
            message,
        }
    }
}

impl Source {
    pub(super) fn new(number: u64, outgoing: Outgoing, stripe_shift: u8) -> Self {
        let Outgoing { message, on_fetched, .. } = outgoing;
        Self { number, message, on_fetched, stripe_shift, layout: OnceLock::new() }
    }

    pub(super) fn is_on_device(&self) -> bool {
        self.on_fetched.is_some()
    }

    /// The size of its largest stripe.
    pub(super) fn stripe_bytes(&self) -> u64 {
        self.message.descriptor().byte_len().min(1 << self.stripe_shift)
    }

    /// Starts to bring stripe `index` of a message on a GPU to the host. That only queues work.
    pub(super) fn fetch(&self, index: u64) -> Fetch {
        let waker = self.on_fetched.as_ref().expect("the message is on a GPU");
        self.layout().fetch(&self.message, index, waker)
    }

    fn layout(&self) -> &Layout {
        self.layout.get_or_init(|| {
            Layout::new(self.message.descriptor(), self.stripe_shift)
                .expect("a connection cuts stripes of a size that is allowed")
        })
    }
}
