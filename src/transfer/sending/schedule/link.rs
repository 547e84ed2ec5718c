//! How much one receiver may have asked of another.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

/// The bytes that may be asked for at first, at the least, and at the most.
const FIRST_WINDOW: usize = 2 << 20;
const LEAST_WINDOW: usize = 512 << 10;
const MOST_WINDOW: usize = 24 << 20;

/// The window grows while a block takes less than twice the shortest time seen, plus this. Blocks
/// that would only wait in a queue are better left for another link to take.
const QUEUE: Duration = Duration::from_millis(250);

/// How long a link gets no orders after the sender has had to take a block over from it.
const REST: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Link {
    /// False while it is being dialled.
    pub(super) is_up: bool,
    /// Each block that is asked for, with its size and the time of that.
    asked: BTreeMap<u32, (usize, Instant)>,
    bytes: usize,
    window: usize,
    shortest: Duration,
    rests_until: Option<Instant>,
}

impl Link {
    pub(super) fn new() -> Self {
        Self {
            is_up: false,
            asked: BTreeMap::new(),
            bytes: 0,
            window: FIRST_WINDOW,
            shortest: Duration::MAX,
            rests_until: None,
        }
    }

    pub(super) fn is_resting(&self, now: Instant) -> bool {
        self.rests_until.is_some_and(|end| now < end)
    }

    pub(super) fn has_room(&self, now: Instant) -> bool {
        self.is_up && self.bytes < self.window && !self.is_resting(now)
    }

    pub(super) fn ask(&mut self, block: u32, len: usize, now: Instant) {
        self.asked.insert(block, (len, now));
        self.bytes += len;
    }

    /// The receiver has `block`. Returns whether it was asked for here.
    pub(super) fn on_arrival(&mut self, block: u32, now: Instant) -> bool {
        let was_busy = self.bytes >= self.window / 2;
        let Some((len, asked)) = self.forget(block) else { return false };
        let taken = now - asked;
        self.shortest = self.shortest.min(taken);
        if taken > self.shortest * 2 + QUEUE {
            self.window = self.window.saturating_sub(len / 2).max(LEAST_WINDOW);
        } else if was_busy {
            self.window = (self.window + len).min(MOST_WINDOW);
        }
        true
    }

    pub(super) fn forget(&mut self, block: u32) -> Option<(usize, Instant)> {
        self.asked.remove(&block).inspect(|(len, _)| self.bytes -= len)
    }

    /// Gives up a block that was asked for longer than `patience` ago.
    pub(super) fn take_overdue(&mut self, patience: Duration, now: Instant) -> Option<u32> {
        let (&block, _) = self.asked.iter().find(|(_, (_, asked))| now - *asked > patience)?;
        self.forget(block);
        self.window = LEAST_WINDOW;
        self.rests_until = Some(now + REST);
        Some(block)
    }

    pub(super) fn into_asked(self) -> impl Iterator<Item = u32> {
        self.asked.into_keys()
    }
}
