//! Measures what a member's links carry together, for the shares of an all-reduce.
//!
//! An all-reduce goes at the pace of its slowest member, so the mean rate is the same for all. But
//! at its start each member sends what its credit allows as fast as it can, so the peaks differ.

use std::time::Duration;

use tokio::time::Instant;

/// The least time that a sample covers. A stall of the host makes a shorter one too high.
const SPAN: Duration = Duration::from_millis(100);

/// A period ends with an operation, once it has this many samples. Peaks last for two periods.
const SAMPLES_PER_PERIOD: u32 = 20;

#[derive(Default)]
pub(super) struct Meter {
    /// When the present sample began, and the totals then.
    began: Option<(Instant, Traffic)>,
    op: u64,
    samples: u32,
    peak: Traffic,
    peak_before: Traffic,
}

/// In bytes, or in bytes a second.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Traffic {
    pub(super) sent: u64,
    pub(super) received: u64,
}

impl Meter {
    /// The peak of the slower direction, or 0 if there is no sample.
    pub(super) fn rate(&self) -> u64 {
        let Traffic { sent, received } = self.peak.max(self.peak_before);
        sent.min(received)
    }

    /// Drops the present sample, as the links are idle or have changed.
    pub(super) fn pause(&mut self) {
        self.began = None;
    }

    /// To be called often while the operation `op` keeps the links busy.
    pub(super) fn observe(&mut self, op: u64, now: Instant, totals: impl FnOnce() -> Traffic) {
        if std::mem::replace(&mut self.op, op) != op && self.samples >= SAMPLES_PER_PERIOD {
            self.peak_before = std::mem::take(&mut self.peak);
            self.samples = 0;
        }
        if self.began.is_some_and(|(began, _)| now < began + SPAN) {
            return;
        }
        let totals = totals();
        if let Some((began, before)) = self.began.replace((now, totals)) {
            let seconds = (now - began).as_secs_f64();
            let rate = |total: u64, before| (total.saturating_sub(before) as f64 / seconds) as u64;
            let sent = rate(totals.sent, before.sent);
            let received = rate(totals.received, before.received);
            self.peak = self.peak.max(Traffic { sent, received });
            self.samples += 1;
        }
    }
}

impl Traffic {
    fn max(self, other: Self) -> Self {
        Self { sent: self.sent.max(other.sent), received: self.received.max(other.received) }
    }
}
