//! Notices that data flows in both directions at once.
//!
//! Acknowledgements then wait behind the peer's data, so a part of the queue that a flow measures is
//! on the way back, and does nothing to keep its own direction busy.

/// About how many round trips the counts cover. It is as many as the mean queue covers.
const ROUNDS: f64 = 4.0;

/// The least that a two-way flow receives, as a share of what it sends. Acknowledgements alone are
/// under a tenth of this.
const LEAST_SHARE: f64 = 0.25;

/// In bytes, which fade with time.
#[derive(Debug, Clone, Default)]
pub(super) struct Duplex {
    acked: f64,
    received: f64,
}

impl Duplex {
    /// Records what was `acked` and `received` in the `rounds` round trips since the last call.
    pub(super) fn record(&mut self, acked: f64, received: f64, rounds: f64) {
        let kept = (1.0 - rounds / ROUNDS).max(0.0);
        self.acked = self.acked * kept + acked;
        // After a gap, what was received may have come before this flow began to send.
        self.received = self.received * kept + if rounds < 0.5 { received } else { 0.0 };
    }

    pub(super) fn is_two_way(&self) -> bool {
        self.received > self.acked * LEAST_SHARE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_in_both_directions_counts_and_acknowledgements_or_taking_turns_do_not() {
        let mut duplex = Duplex::default();
        duplex.record(3000.0, 40e6, 1.0);
        for (received, is_two_way) in [(60.0, false), (3000.0, true), (60.0, false)] {
            (0..1000).for_each(|_| duplex.record(3000.0, received, 0.01));
            assert_eq!(duplex.is_two_way(), is_two_way);
        }
    }
}
