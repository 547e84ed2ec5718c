//! Keeping a share of a link whose queue other flows hold long.
//!
//! A flow bids when it has yielded down to its claim, or when its pushes keep gaining a little. It
//! grows for a few round trips, to learn how much the link can carry, and so what to claim. It bids
//! again soon only if it has learnt more.

use std::time::Duration;

use super::{Backoff, MAX_WINDOW, MIN_PACKETS, Model, PUSH_GAIN, Phase};

/// How much a bid adds in each round trip, and the lasting loss that ends it.
const BID: f64 = 1.5;
pub(super) const BID_LOSS: f64 = 0.08;

/// With a long queue, more loss than this means that the claims on the link are too many.
const LASTING_LOSS: f64 = 0.035;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Bid {
    /// The rate when it last rose clearly, and when that was.
    rate: f64,
    rose: Duration,
}

impl Model {
    pub(super) fn bid_is_due(&self, now: Duration) -> bool {
        (self.has_yielded() || (self.doubts > 1 && self.is_crowded()))
            && now >= self.bid.until
            && self.loss.lasting() < LASTING_LOSS
    }

    pub(super) fn start_bid(&mut self, now: Duration) {
        (self.to_beat, self.doubts) = (self.claim.record(), 0);
        let bid = Bid { rate: self.claim.rate(), rose: now };
        self.jump(now, Phase::Bid(bid), self.window * BID);
    }

    pub(super) fn go_on_bidding(&mut self, now: Duration, bid: Bid, rate: f64, rounds: f64) {
        if rate > bid.rate * PUSH_GAIN {
            self.phase = Phase::Bid(Bid { rate, rose: now });
        } else if now > bid.rose + self.round() * 3
            || self.starved > self.changed + self.round() * 2
        {
            self.end_bid(now);
        } else {
            self.window *= BID.powf(rounds.min(1.0));
        }
    }

    pub(super) fn end_bid(&mut self, now: Duration) {
        self.ceiling = MAX_WINDOW;
        self.peak.restart(self.claim.rate());
        self.jump(now, Phase::Cruise, self.claimed());
        self.bid.fail(now, self.round() * 6);
        self.loss.forgive();
        self.excused = now;
    }

    pub(super) fn weigh_claim(&mut self, now: Duration, rate: f64, rounds: f64) {
        let loss = if matches!(self.phase, Phase::Bid(_)) { 0.0 } else { self.loss.lasting() };
        // With no queue, as behind a policer, only loss beyond any link's own is ours.
        let full = self.claim.mean_queue() > self.short_queue();
        self.claim.record_rate(rate, loss > LASTING_LOSS * if full { 1.0 } else { 2.0 }, rounds);
        // What a bid has won shows only after it has ended.
        if self.phase == Phase::Cruise && self.claim.record() > self.to_beat * PUSH_GAIN {
            self.to_beat = f64::INFINITY;
            self.bid = Backoff { until: now + self.round() * 8, failures: 0 };
        }
        // So much loss is another flow's bid, and a bid in answer would never let the link rest.
        if loss > 2.0 * LASTING_LOSS {
            self.bid.until = self.bid.until.max(now + self.round() * 16);
        }
    }

    /// Whether the queue is long although the flow is near its claim, so that little of it is ours.
    pub(super) fn has_yielded(&self) -> bool {
        self.phase == Phase::Cruise
            && self.is_crowded()
            && self.claimed() >= self.needed()
            && self.peak.rate() < self.claim.rate() * 1.5
    }

    /// The window that carries the claim. Past a limit, a longer queue earns no more.
    pub(super) fn claimed(&self) -> f64 {
        let min = self.round_trip.min();
        let queue = self
            .claim
            .mean_queue()
            .max(self.round_trip.queue())
            .min(min * 4 + Duration::from_millis(20));
        self.claim.rate() * (min + queue).as_secs_f64()
    }

    /// Whether the queue is longer than this flow would keep it alone, even with the fewest packets.
    pub(super) fn is_crowded(&self) -> bool {
        let fewest = Duration::from_secs_f64(MIN_PACKETS * self.mtu / self.peak.rate().max(1.0));
        self.claim.mean_queue() > self.short_queue() + fewest
    }
}
