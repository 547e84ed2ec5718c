//! The claim: the rate that a flow keeps when other flows hold the queue long.
//!
//! A flow that slows down for every queue gets almost nothing beside TCP, so it slows down only as
//! far as its claim. The link carries at least the highest rate ever delivered, so about half of
//! that rate is no more than a fair share beside one rival. Among many flows the claims cannot all
//! be met, and each shrinks until they can.
//!
//! `model` says what "chosen by trial" and "in simulation" mean for a constant.

use std::time::Duration;

/// The claim, as a share of the highest rate delivered.
///
/// Half is fair beside one rival, and the rest was chosen by trial. It decides the flow's share: in
/// simulation beside TCP the flow gets 61% of the link, but 45% with 0.3 and 77% with 0.8.
const SHARE: f64 = 0.55;

/// The share of itself that a claim loses in each round trip in which it is too high.
///
/// Chosen by trial. It halves a claim in 11 or 12 round trips. With less, an overloaded link drops
/// packets for longer. With more, a brief overload costs more of a claim that was fair.
const DECAY_PER_ROUND: f64 = 0.06;

/// A claim is too high if the flow achieves less than this share of it.
///
/// Chosen by trial. Nearer to 1, the swings of a rival's window wear down a claim that can be met.
/// If it is lower, claims that add up to more than the link last, and keep its queue full.
const MIN_ACHIEVED: f64 = 0.8;

/// About how many round trips the means of the queue and of the achieved rate cover.
///
/// Chosen by trial. Over fewer, the queue of the flow's own probe, which lasts two round trips, is
/// more easily taken for a rival's. Over more, a rival is noticed later.
const MEAN_ROUNDS: f64 = 4.0;

/// Rates are in bytes a second.
#[derive(Debug, Clone, Default)]
pub(super) struct Claim {
    rate: f64,
    highest_delivered: f64,
    mean_queue_seconds: f64,
    /// The mean rate of the flow while it had enough to send.
    mean_achieved: f64,
}

impl Claim {
    /// `rounds` is how many round trips have passed since the last call.
    pub(super) fn record_queue(&mut self, queue: Duration, rounds: f64) {
        self.mean_queue_seconds += (queue.as_secs_f64() - self.mean_queue_seconds) * weight(rounds);
    }

    /// Records the `rate` that a full window achieves. The claim shrinks if that is well under it,
    /// or if the link is `overloaded`.
    pub(super) fn record_achieved(&mut self, rate: f64, overloaded: bool, rounds: f64) {
        self.mean_achieved += (rate - self.mean_achieved) * weight(rounds);
        let is_unmet = self.mean_achieved.max(rate) < self.rate * MIN_ACHIEVED;
        if overloaded || is_unmet {
            self.rate *= 1.0 - DECAY_PER_ROUND * rounds.min(1.0);
        }
    }

    /// Raises the claim to its share of the rate `delivered`, if it is lower.
    pub(super) fn raise(&mut self, delivered: f64) {
        self.rate = self.rate.max(delivered * SHARE);
        self.highest_delivered = self.highest_delivered.max(delivered);
    }

    /// Forgets every rate but `delivered`.
    pub(super) fn restart(&mut self, delivered: f64) {
        self.rate = delivered * SHARE;
        self.highest_delivered = delivered;
    }

    pub(super) fn rate(&self) -> f64 {
        self.rate
    }

    pub(super) fn highest_delivered(&self) -> f64 {
        self.highest_delivered
    }

    pub(super) fn mean_queue(&self) -> Duration {
        Duration::from_secs_f64(self.mean_queue_seconds)
    }
}

/// The weight of a sample in a mean. No sample counts for more than one round trip, so that the
/// first one after a pause does not replace the mean.
fn weight(rounds: f64) -> f64 {
    rounds.min(1.0) / MEAN_ROUNDS
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim_after_delivering(rate: f64) -> Claim {
        let mut claim = Claim::default();
        claim.raise(rate);
        claim
    }

    #[test]
    fn it_is_about_half_of_the_highest_rate_until_it_restarts() {
        let mut claim = claim_after_delivering(1000.0);
        claim.raise(400.0);
        assert_eq!(claim.rate().round(), 550.0);
        assert_eq!(claim.highest_delivered(), 1000.0);

        claim.restart(400.0);
        assert_eq!(claim.rate().round(), 220.0);
        assert_eq!(claim.highest_delivered(), 400.0);
    }

    #[test]
    fn it_shrinks_until_the_flow_nearly_achieves_it() {
        for (achieved, least, most) in [(450.0, 549.0, 551.0), (200.0, 230.0, 250.0)] {
            let mut claim = claim_after_delivering(1000.0);
            for _ in 0..100 {
                claim.record_achieved(achieved, false, 1.0);
            }
            assert!((least..=most).contains(&claim.rate()), "{achieved}: {claim:?}");
        }
    }

    #[test]
    fn it_halves_in_twelve_round_trips_of_overload_even_if_it_is_achieved() {
        let mut claim = claim_after_delivering(1000.0);
        for _ in 0..12 {
            claim.record_achieved(550.0, true, 1.0);
        }
        assert!((250.0..275.0).contains(&claim.rate()), "{claim:?}");
    }

    #[test]
    fn a_sample_after_a_long_pause_counts_as_one_round_trip() {
        let mut claim = claim_after_delivering(1000.0);
        claim.record_queue(Duration::from_millis(100), 500.0);
        claim.record_achieved(550.0, true, 500.0);
        assert_eq!(claim.mean_queue(), Duration::from_millis(25));
        assert_eq!(claim.rate().round(), 517.0);
    }
}
