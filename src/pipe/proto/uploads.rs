//! One pipe's messages with stripes that no connection has taken.

use std::{collections::VecDeque, sync::Arc};

use super::outgoing::{Source, Stripe};
use crate::wire::{Fetch, StripeHeader};

/// How much of a pipe's stripes is brought from a GPU before a connection wants it: what the fastest
/// path sends in a millisecond, which is several times as long as one copy takes.
const READ_AHEAD: u64 = 8 << 20;

/// A smaller stripe counts as this much of that, since each has a cost of its own.
const LEAST_STRIPE: u64 = 64 << 10;

/// Oldest first.
#[derive(Debug, Default)]
pub(super) struct Uploads(VecDeque<Upload>);

#[derive(Debug)]
pub(super) struct Upload {
    source: Arc<Source>,
    /// The index of the first stripe that no connection has taken.
    next: u64,
    stripes: u64,
    /// For a message on a GPU, those of the stripes from `next` on that have been started.
    fetches: VecDeque<Fetch>,
}

impl Uploads {
    #[cfg(any(feature = "group", feature = "transfer"))]
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn push(&mut self, source: Source, stripes: u64) {
        let fetches = VecDeque::new();
        self.0.push_back(Upload { source: Arc::new(source), next: 0, stripes, fetches });
        self.read_ahead();
    }

    /// The number of the next stripe's message, if that stripe's bytes are on the host.
    pub(super) fn ready_message(&self) -> Option<u64> {
        let Upload { source, fetches, .. } = self.0.front()?;
        let is_ready = !source.is_on_device() || fetches.front().is_some_and(Fetch::is_done);
        is_ready.then_some(source.number)
    }

    /// The next stripe, which is ready, and whether it is its message's last.
    pub(super) fn pop_stripe(&mut self, pipe: u64) -> Option<(Stripe, bool)> {
        let upload = self.0.front_mut()?;
        let stripe = Stripe {
            header: StripeHeader { pipe, message: upload.source.number, index: upload.next },
            source: upload.source.clone(),
            fetch: upload.fetches.pop_front().map(Arc::new),
        };
        upload.next += 1;
        let is_last = upload.next == upload.stripes;
        if is_last {
            self.0.pop_front();
        }
        self.read_ahead();
        Some((stripe, is_last))
    }

    /// Removes the oldest message, if its number is below `count`.
    pub(super) fn pop_before(&mut self, count: u64) -> Option<Upload> {
        self.0.front().filter(|upload| upload.source.number < count)?;
        let upload = self.0.pop_front();
        self.read_ahead();
        upload
    }

    fn read_ahead(&mut self) {
        let mut room = READ_AHEAD;
        for upload in self.0.iter_mut().take_while(|upload| upload.source.is_on_device()) {
            let each = upload.source.stripe_bytes().max(LEAST_STRIPE);
            let left = upload.stripes - upload.next;
            let wanted = left.min(room / each);
            for ahead in upload.fetches.len() as u64..wanted {
                upload.fetches.push_back(upload.source.fetch(upload.next + ahead));
            }
            if wanted < left {
                return;
            }
            room -= wanted * each;
        }
    }
}
