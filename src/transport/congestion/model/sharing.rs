//! Keeps a share of a link whose queue other flows hold long.
//!
//! The window never stays below the one that carries the flow's `Claim` through that queue. The
//! claim shrinks while the link is overloaded, and a capacity probe can raise it.

use std::time::Duration;

use super::{Model, Phase, Sample};

/// With a standing queue, more lasting loss than this means that the link is overloaded.
///
/// It is just above the most random loss that `docs/wan.md` promises to work with. If it were lower,
/// random loss would wear down the claim, and so would TCP BBR, which ignores loss. If it were higher,
/// many flows on one link would keep its queue dropping more.
const OVERLOAD_LOSS: f64 = 0.035;

/// More lasting loss than this means that the link is overloaded, with or without a queue.
///
/// Chosen by trial, as twice `OVERLOAD_LOSS` and far more than a bad link is expected to lose.
/// If it were higher, a flow would keep sending more than a policer lets through.
const SEVERE_LOSS: f64 = 2.0 * OVERLOAD_LOSS;

/// After as much loss as shows an overload, no capacity probe starts for this many round trips.
///
/// Chosen by trial. It outlasts the ten round trips over which that loss is remembered. With fewer,
/// flows answer each other's probes. With more, a flow takes longer to win back its share.
const ROUNDS_AFTER_LOSS: u32 = 32;

/// For this many round trips after the queue was crowded, an empty one starts a probe at once.
///
/// Chosen by trial. It is twice what the mean queue covers. Without such probes, the last flows of an
/// all-reduce among 16 simulated sites do not speed up, and it takes 7% longer.
const ROUNDS_AFTER_CROWDING: u32 = 8;

/// The longest queue through which a claim is carried is this many minimum round trips, plus
/// `LONGEST_QUEUE_MARGIN`.
///
/// Both were chosen by trial, and the margin is for short paths. If they are smaller, the flow
/// loses share in a deep buffer: in simulation beside TCP in one of 160 ms it gets 48%, but 31%
/// with 1 round trip. If they are larger, a claim that is too high builds a longer queue: for 8 s
/// after the rate halves in a buffer of 1 s, the mean is 55 ms, but 122 ms with 16.
const LONGEST_QUEUE_ROUNDS: u32 = 4;
const LONGEST_QUEUE_MARGIN: Duration = Duration::from_millis(20);

impl Model {
    /// `sample` must be from a time when the flow had enough to send.
    pub(super) fn update_claim(&mut self, now: Duration, sample: Sample, rounds: f64) {
        // The loss during a capacity probe is the probe's doing, and not the claim's.
        let loss = match self.phase {
            Phase::CapacityProbe(_) => 0.0,
            _ => self.loss.lasting_share(),
        };
        self.claim.record_achieved(sample.rate, self.is_overloaded(loss), rounds);
        self.update_capacity_probe_result(now, sample);
        if self.is_crowded() {
            self.last_crowded = Some(now);
        }
        // So much loss may be another flow's capacity probe. If each probe were answered with
        // another, the link would never rest.
        if loss > OVERLOAD_LOSS {
            self.capacity_probe_backoff.extend_to(now + self.round() * ROUNDS_AFTER_LOSS);
        }
    }

    /// The window that carries the claim through the present queue.
    pub(super) fn claimed_window(&self) -> f64 {
        let queue = self.claim.mean_queue().max(self.round_trip.queue()).min(self.longest_queue());
        self.claim.rate() * (self.round_trip.min() + queue).as_secs_f64()
    }

    /// True if the queue is long although the flow has slowed down as far as it will. Little of the
    /// queue is then its own.
    pub(super) fn has_yielded(&self) -> bool {
        self.phase == Phase::Cruise
            && self.is_crowded()
            && self.claimed_window().max(self.min_window()) >= self.needed_window()
    }

    /// True if the queue is longer than this flow would keep it if it were alone.
    pub(super) fn is_crowded(&self) -> bool {
        // On a slow link even the least window makes a long queue. The floor on the rate only
        // prevents a division by zero before the first sample.
        let link_rate = self.claim.highest_delivered().max(1.0);
        let min_window_time = Duration::from_secs_f64(self.min_window() / link_rate);
        self.claim.mean_queue() > self.cruising_queue() + min_window_time
    }

    /// True if the queue was crowded a short time ago and is now empty. The flows that filled it have
    /// paused or ended, so what this one has learnt beside them no longer holds.
    pub(super) fn rivals_have_left(&self, now: Duration) -> bool {
        let is_recent = |time| now < time + self.round() * ROUNDS_AFTER_CROWDING;
        self.last_crowded.is_some_and(is_recent) && self.queue_is_empty()
    }

    /// True if the claims of all flows seem to add up to more than the link carries.
    fn is_overloaded(&self, loss: f64) -> bool {
        let queue = self.claim.mean_queue();
        // With no queue, as behind a policer, only loss far beyond a bad link's shows an overload.
        let loss_limit = if queue > self.short_queue() { OVERLOAD_LOSS } else { SEVERE_LOSS };
        // A deep buffer loses nothing, however far the claims exceed the link.
        let is_bloated = queue > self.longest_queue() && self.peak.rate() < self.claim.rate();
        loss > loss_limit || is_bloated
    }

    fn longest_queue(&self) -> Duration {
        self.round_trip.min() * LONGEST_QUEUE_ROUNDS + LONGEST_QUEUE_MARGIN
    }
}
