//! The rate that a flow keeps when other flows hold the queue long.
//!
//! A flow that yields to every queue starves beside TCP. The highest rate ever delivered is a
//! sure lower bound of the link's, so about half of it is no more than a fair share beside one rival.
//! Among many flows the claims cannot all be met, and each shrinks until they can.

use std::time::Duration;

const SHARE: f64 = 0.55;

/// How much of a claim goes in each round trip in which it overloads the link.
const DECAY: f64 = 0.06;

#[derive(Debug, Clone, Default)]
pub(super) struct Claim {
    rate: f64,
    /// The highest rate delivered.
    record: f64,
    /// Means over several round trips: of the queue in seconds, and of our rate when busy.
    queue: f64,
    achieved: f64,
}

impl Claim {
    /// `rounds` is how many round trips have passed since the last call.
    pub(super) fn record_queue(&mut self, queue: Duration, rounds: f64) {
        self.queue += (queue.as_secs_f64() - self.queue) * weight(rounds);
    }

    /// `rate` is what the window achieves, and `overloaded` says that the claims are too many.
    pub(super) fn record_rate(&mut self, rate: f64, overloaded: bool, rounds: f64) {
        self.achieved += (rate - self.achieved) * weight(rounds);
        if overloaded || self.achieved.max(rate) < self.rate * 0.8 {
            self.rate *= 1.0 - DECAY * rounds.min(1.0);
        }
    }

    pub(super) fn raise(&mut self, delivered: f64) {
        self.rate = self.rate.max(delivered * SHARE);
        self.record = self.record.max(delivered);
    }

    /// Forgets every rate above `delivered`.
    pub(super) fn restart(&mut self, delivered: f64) {
        (self.rate, self.record) = (delivered * SHARE, delivered);
    }

    pub(super) fn record(&self) -> f64 {
        self.record
    }

    /// Bytes a second.
    pub(super) fn rate(&self) -> f64 {
        self.rate
    }

    pub(super) fn mean_queue(&self) -> Duration {
        Duration::from_secs_f64(self.queue)
    }
}

fn weight(rounds: f64) -> f64 {
    (rounds / 4.0).min(0.25)
}
