//! When each row of a table with an expiry was last used.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use tokio::time::Instant;

use crate::kv::Expiry;

/// The times are kept in pages of this many, so that growing copies none.
const PAGE: usize = 1024;

/// Times are in steps or in milliseconds, from when the shard was made.
pub(super) struct Usage {
    /// A row that has been idle for this long has expired.
    limit: i64,
    clock: Clock,
    /// Atomic, so that pulls can run beside each other and beside a save.
    last_used: Vec<Box<[AtomicI64; PAGE]>>,
}

enum Clock {
    Steps(i64),
    Since(Instant),
}

impl Usage {
    pub(super) fn new(expiry: Expiry) -> Self {
        let (limit, clock) = match expiry {
            Expiry::Steps(steps) => (steps.into(), Clock::Steps(0)),
            Expiry::Time(time) => (time.as_millis(), Clock::Since(Instant::now())),
        };
        Self { limit: limit.try_into().unwrap_or(i64::MAX), clock, last_used: Vec::new() }
    }

    pub(super) fn now(&self) -> i64 {
        match self.clock {
            Clock::Steps(steps) => steps,
            Clock::Since(start) => start.elapsed().as_millis() as i64,
        }
    }

    /// Counts a push, if time is kept in those.
    pub(super) fn count_step(&mut self) {
        if let Clock::Steps(steps) = &mut self.clock {
            *steps += 1;
        }
    }

    /// Sets the time back to 0, if it passes by itself.
    pub(super) fn restart(&mut self) {
        if let Clock::Since(start) = &mut self.clock {
            *start = Instant::now();
        }
    }

    pub(super) fn reserve(&mut self, rows: usize) {
        while self.last_used.len() * PAGE < rows {
            self.last_used.push(Box::new([const { AtomicI64::new(i64::MIN) }; PAGE]));
        }
    }

    #[inline]
    pub(super) fn note_use(&self, slot: usize, time: i64) {
        let last_used = self.of(slot);
        // Reading first leaves a popular row's cache line shared among the cores.
        if last_used.load(Relaxed) < time {
            last_used.fetch_max(time, Relaxed);
        }
    }

    #[inline]
    pub(super) fn idle(&self, slot: usize, now: i64) -> i64 {
        now.saturating_sub(self.of(slot).load(Relaxed))
    }

    /// When the row in `slot` expires, unless it is used before.
    #[inline]
    pub(super) fn expires_at(&self, slot: usize) -> i64 {
        self.of(slot).load(Relaxed).saturating_add(self.limit)
    }

    #[inline]
    fn of(&self, slot: usize) -> &AtomicI64 {
        &self.last_used[slot / PAGE][slot % PAGE]
    }
}
