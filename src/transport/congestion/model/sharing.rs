//! Keeping a share of a link whose queue other flows hold long.
//!
//! A flow bids when it has yielded down to its claim, or when its pushes keep gaining a little. It
//! grows for a few round trips, to learn how much the link can carry, and so what to claim. It bids
//! again soon only if it has learnt more.

use std::time::Duration;

use super::{Backoff, MAX_WINDOW, MIN_PACKETS, Model, PUSH_GAIN, Phase, SOME_GAIN, Sample};

/// How much a bid adds in each round trip, and the lasting loss that ends it.
const BID: f64 = 1.5;
pub(super) const BID_LOSS: f64 = 0.08;

/// How many round trips a bid goes on without gaining.
const BID_PATIENCE: f64 = 3.0;

/// With a long queue, more loss than this means that the claims on the link are too many.
const LASTING_LOSS: f64 = 0.035;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Bid {
    /// The rate when it last rose clearly, and how many round trips ago that was.
    rate: f64,
    age: f64,
}

/// The last bid, until its last packets have shown what it won.
#[derive(Debug, Clone, Copy)]
pub(super) struct Stake {
    /// The claim and the highest rate ever, before it.
    claim: f64,
    record: f64,
    /// The highest rate since.
    won: f64,
    ended: Duration,
}

impl Model {
    pub(super) fn bid_is_due(&self, now: Duration) -> bool {
        let cornered = self.has_yielded() && self.peak.rate() < self.claim.record() * 0.8;
        (cornered || (self.doubts > 1 && self.is_crowded()))
            && now >= self.bid.until
            && self.loss.lasting() < LASTING_LOSS
    }

    pub(super) fn start_bid(&mut self, now: Duration) {
        let (claim, record) = (self.claim.rate(), self.claim.record());
        self.stake = Some(Stake { claim, record, won: 0.0, ended: Duration::MAX });
        self.doubts = 0;
        self.jump(now, Phase::Bid(Bid { rate: claim, age: 0.0 }), self.window * BID);
    }

    pub(super) fn go_on_bidding(&mut self, now: Duration, bid: Bid, rate: f64, rounds: f64) {
        let rounds = rounds.min(1.0);
        if rate > bid.rate * PUSH_GAIN {
            self.phase = Phase::Bid(Bid { rate, age: 0.0 });
        } else if self.starved > self.changed + self.round() * 2 {
            // It has shown nothing of the link.
            self.stake.take_if(|stake| stake.won < stake.record);
            self.end_bid(now);
        } else if bid.age > BID_PATIENCE {
            self.end_bid(now);
        } else {
            self.phase = Phase::Bid(Bid { age: bid.age + rounds, ..bid });
            self.window *= BID.powf(rounds);
        }
    }

    pub(super) fn end_bid(&mut self, now: Duration) {
        self.ceiling = MAX_WINDOW;
        self.jump(now, Phase::Cruise, self.claimed());
        self.bid.fail(now, self.round() * 6);
        self.stake.iter_mut().for_each(|stake| stake.ended = now);
        self.loss.forgive();
        self.excused = now;
    }

    /// `sample` is what the window achieves.
    pub(super) fn weigh_claim(&mut self, now: Duration, sample: Sample, rounds: f64) {
        let loss = if matches!(self.phase, Phase::Bid(_)) { 0.0 } else { self.loss.lasting() };
        // With no queue, as behind a policer, only loss beyond any link's own is ours.
        let full = self.claim.mean_queue() > self.short_queue();
        let lossy = loss > LASTING_LOSS * if full { 1.0 } else { 2.0 };
        // A deep buffer loses nothing, however far the claims exceed the link.
        let bloated =
            self.claim.mean_queue() > self.longest_queue() && self.peak.rate() < self.claim.rate();
        self.claim.record_rate(sample.rate, lossy || bloated, rounds);
        self.settle_stake(now, sample);
        // So much loss is another flow's bid, and a bid in answer would never let the link rest.
        if loss > 2.0 * LASTING_LOSS {
            self.bid.until = self.bid.until.max(now + self.round() * 16);
        }
    }

    fn settle_stake(&mut self, now: Duration, Sample { rate, since }: Sample) {
        self.stake.iter_mut().for_each(|stake| stake.won = stake.won.max(rate));
        let Some(stake) = self.stake.take_if(|stake| since >= stake.ended) else { return };
        if stake.won > stake.record * PUSH_GAIN {
            self.bid = Backoff { until: now + self.round() * 6, failures: 0 };
        } else if stake.won < stake.claim * SOME_GAIN {
            // With rivals a larger window would have won something, so the link has slowed.
            self.claim.restart(stake.won);
            self.bid = Backoff::default();
        }
    }

    /// Whether the queue is long although the flow has yielded all that it will, so that little of
    /// it is ours.
    pub(super) fn has_yielded(&self) -> bool {
        let least = self.claimed().max(MIN_PACKETS * self.mtu);
        self.phase == Phase::Cruise && self.is_crowded() && least >= self.needed()
    }

    /// The window that carries the claim.
    pub(super) fn claimed(&self) -> f64 {
        let queue = self.claim.mean_queue().max(self.round_trip.queue()).min(self.longest_queue());
        self.claim.rate() * (self.round_trip.min() + queue).as_secs_f64()
    }

    /// Whether the queue is longer than this flow would keep it alone, even with the fewest packets.
    pub(super) fn is_crowded(&self) -> bool {
        let fewest = Duration::from_secs_f64(MIN_PACKETS * self.mtu / self.claim.record().max(1.0));
        self.claim.mean_queue() > self.short_queue() + fewest
    }

    /// A longer queue earns a claim no more window.
    fn longest_queue(&self) -> Duration {
        self.round_trip.min() * 4 + Duration::from_millis(20)
    }
}
