//! Keeping a share of a link whose queue other flows hold long.
//!
//! ```text
//!  Trim ─ the queue stays long ─▶ Share ─ now and then ─▶ Bid
//!  Cruise ◀─ the queue is short ─┘  ▲◀─ no more rate, or much loss ─┘
//! ```
//!
//! Share yields down to the flow's claim. A bid grows for a few round trips, to learn how much the
//! link can carry, and so what to claim.

use std::time::Duration;

use super::{Backoff, MAX_WINDOW, MIN_PACKETS, Model, PUSH_GAIN, Phase};

/// How much a bid adds in each round trip, and the lasting loss that ends it.
const BID: f64 = 1.5;
pub(super) const BID_LOSS: f64 = 0.05;

/// With a long queue, more loss than this means that the claims on the link are too many.
const LASTING_LOSS: f64 = 0.035;

impl Model {
    pub(super) fn compete(&mut self, now: Duration, rate: f64, saturated: bool, rounds: f64) {
        match self.phase {
            Phase::Share if self.claim.mean_queue() < self.long_queue() * 3 / 4 => {
                self.jump(now, Phase::Cruise, self.window);
                (self.ceiling, self.trim, self.push) =
                    (MAX_WINDOW, Backoff::default(), Backoff::default());
            }
            Phase::Share if saturated => self.share(now, rate, rounds),
            Phase::Bid(..) if self.starved > self.changed + self.round() * 2 => self.end_bid(now),
            Phase::Bid(best, _) if rate > best * PUSH_GAIN => self.phase = Phase::Bid(rate, now),
            Phase::Bid(_, rose) if now > rose + self.round() * 4 => self.end_bid(now),
            Phase::Bid(..) => self.window *= BID.powf(rounds.min(1.0)),
            _ => {}
        }
    }

    pub(super) fn weigh_claim(&mut self, now: Duration, rate: f64, rounds: f64) {
        let loss = if matches!(self.phase, Phase::Bid(..)) { 0.0 } else { self.loss.lasting() };
        // With no queue, as behind a policer, only loss beyond any link's own is ours.
        let full = self.claim.mean_queue() > self.short_queue();
        self.claim.record_rate(rate, loss > LASTING_LOSS * if full { 1.0 } else { 2.0 }, rounds);
        // So much loss is another flow's bid, and a bid in answer would never let the link rest.
        if loss > 2.0 * LASTING_LOSS {
            self.bid.until = self.bid.until.max(now + self.round() * 64);
        }
    }

    /// Yields, until the queue is short or the claim is all that is left.
    fn share(&mut self, now: Duration, rate: f64, rounds: f64) {
        let fair = rate * (self.round_trip.min() + self.short_queue() / 2).as_secs_f64()
            / (1.0 - self.loss.usual());
        self.window += (fair - self.window) * (rounds / 3.0).min(0.25);
        let cornered =
            self.window <= self.claimed() * 1.1 || now > self.changed + self.round() * 24;
        let due = now >= self.bid.until.max(self.changed + self.round() * 8);
        if cornered && due && self.loss.lasting() < LASTING_LOSS {
            self.jump(now, Phase::Bid(rate, now), self.window * BID);
        }
    }

    pub(super) fn end_bid(&mut self, now: Duration) {
        self.jump(now, Phase::Share, self.claimed());
        self.bid.fail(now, self.round() * 12);
        self.loss.forgive();
        self.excused = now;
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

    /// More than this flow would keep alone, even with the fewest packets.
    pub(super) fn long_queue(&self) -> Duration {
        self.short_queue()
            + Duration::from_secs_f64(MIN_PACKETS * self.mtu / self.best_rate.max(1.0))
    }
}
