//! Gauges that are sums over all of a process's endpoints, servers or clients.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::series::Metric;

/// One series of a gauge. The sum is kept here, so it is right whenever a recorder is installed.
#[derive(Debug)]
pub(crate) struct Level {
    metric: &'static Metric,
    label: (&'static str, &'static str),
    total: AtomicU64,
}

/// One owner's part of a level, which is taken away when it is dropped.
#[derive(Debug)]
pub(crate) struct Portion {
    level: &'static Level,
    amount: u64,
}

impl Level {
    pub(super) const fn new(metric: &'static Metric, name: &'static str, of: &'static str) -> Self {
        Self { metric, label: (name, of), total: AtomicU64::new(0) }
    }

    pub(crate) fn portion(&'static self, amount: u64) -> Portion {
        let mut portion = Portion { level: self, amount: 0 };
        portion.set(amount);
        portion
    }

    pub(super) fn publish(&self) {
        let series = self.metric.with(&[self.label]);
        // Another thread may have published a newer sum just before this one's.
        let mut published = None;
        while let total = self.total.load(SeqCst)
            && published != Some(total)
        {
            series.set(total as f64);
            published = Some(total);
        }
    }
}

impl Portion {
    pub(crate) fn amount(&self) -> u64 {
        self.amount
    }

    pub(crate) fn set(&mut self, amount: u64) {
        if amount != self.amount {
            self.level.total.fetch_add(amount.wrapping_sub(self.amount), SeqCst);
            self.amount = amount;
            self.level.publish();
        }
    }
}

impl Drop for Portion {
    fn drop(&mut self) {
        self.set(0);
    }
}
