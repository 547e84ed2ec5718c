//! When each row of a table with an expiry was last used.

use bytemuck::{bytes_of, pod_read_unaligned};
use tokio::time::Instant;

use crate::{
    DType, Result, TensorSpec,
    kv::{Expiry, server::pages::Pages},
};

/// Times are in steps or in milliseconds, from when the shard was made.
pub(super) struct Usage {
    /// A row that has been idle for this long has expired.
    limit: i64,
    clock: Clock,
    last_used: Pages,
}

enum Clock {
    Steps(i64),
    Since(Instant),
}

impl Usage {
    pub(super) fn new(expiry: Expiry) -> Result<Self> {
        let (limit, clock) = match expiry {
            Expiry::Steps(steps) => (steps.into(), Clock::Steps(0)),
            Expiry::Time(time) => (time.as_millis(), Clock::Since(Instant::now())),
        };
        let last_used = Pages::new(TensorSpec::new(DType::I64, &[0])?);
        Ok(Self { limit: limit.try_into().unwrap_or(i64::MAX), clock, last_used })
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

    pub(super) fn reserve(&mut self, rows: usize) -> Result<()> {
        self.last_used.reserve(rows)
    }

    #[inline]
    pub(super) fn note_use(&mut self, slot: usize, time: i64) {
        self.last_used.row_mut(slot).copy_from_slice(bytes_of(&time));
    }

    #[inline]
    pub(super) fn idle(&self, slot: usize, now: i64) -> i64 {
        now.saturating_sub(pod_read_unaligned(self.last_used.row(slot)))
    }

    #[inline]
    pub(super) fn has_expired(&self, slot: usize, now: i64) -> bool {
        self.idle(slot, now) >= self.limit
    }
}
