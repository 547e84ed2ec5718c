//! A capacity probe finds out how much a shared link can carry, and so what the flow may claim.
//!
//! Beside TCP the queue swings too much for an ordinary probe to measure anything. So a flow that
//! other flows hold down grows its window for several round trips, until the rate stops rising, and
//! then returns to its claim. Heavy loss ends it too. That loss hits every flow on the link, so a
//! probe is repeated soon only if it found a higher rate than any before.

use std::time::Duration;

use super::{
    MAX_WINDOW, Model, Phase, Sample,
    probe::{CLEAR_GAIN, SMALL_GAIN},
};

/// What the probe multiplies the window by in each round trip.
///
/// Chosen by trial, to trade share against loss. In simulation beside TCP in a buffer of 160 ms,
/// the flow gets 48% of the link and the queue drops 2.1%. With 2.5 it gets 56%, and the queue
/// drops 5.8%.
const GROWTH_PER_ROUND: f64 = 1.3;

/// A flow that has yielded probes only if its rate is under this share of its highest rate.
///
/// Chosen by trial. Nearer to 1, a flow that has nearly all of the link still probes. If it were
/// under the share that is claimed, a flow could be held at its claim without that starting a
/// probe.
const HELD_DOWN_SHARE: f64 = 0.8;

/// The probe ends after this many round trips without a clear gain.
///
/// Linux's BBR waits as long before it takes a link to be full (`bbr_full_bw_cnt`).
const MAX_ROUNDS_WITHOUT_GAIN: f64 = 3.0;

/// The probe ends if the flow has too little to send, unless that is within this many round trips
/// of its start.
///
/// Chosen by trial. It is the time that a new window takes to yield its first whole sample: one
/// round trip to send it, and one for the last acknowledgement.
const IDLE_GRACE_ROUNDS: u32 = 2;

/// The unit of the wait between probes, in round trips. The wait is one unit after a probe that
/// found a higher rate, and otherwise doubles from 8 units to 128.
///
/// Chosen by trial. With less, the bursts of loss come more often. With more, a flow that joins a
/// busy link takes longer to reach its share.
const WAIT_UNIT_ROUNDS: u32 = 8;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct CapacityProbe {
    /// The rate at the last clear gain. At first it is the claim.
    rate_to_beat: f64,
    rounds_without_gain: f64,
}

/// What a probe has found so far. It outlasts the probe, whose last packets are still in flight
/// when it ends.
#[derive(Debug, Clone, Copy)]
pub(super) struct CapacityProbeResult {
    claim_before: f64,
    highest_rate_before: f64,
    highest_rate_since: f64,
    ended: Option<Duration>,
}

impl Model {
    pub(super) fn capacity_probe_is_due(&self, now: Duration) -> bool {
        let is_held_down = self.has_yielded()
            && self.peak.rate() < self.claim.highest_delivered() * HELD_DOWN_SHARE;
        let has_rival = self.probes_show_a_rival() && self.is_crowded();
        (is_held_down || has_rival) && self.capacity_probe_backoff.is_over(now)
    }

    pub(super) fn start_capacity_probe(&mut self, now: Duration) {
        self.capacity_probe_result = Some(CapacityProbeResult {
            claim_before: self.claim.rate(),
            highest_rate_before: self.claim.highest_delivered(),
            highest_rate_since: 0.0,
            ended: None,
        });
        self.small_gains = 0;
        let probe = CapacityProbe { rate_to_beat: self.claim.rate(), rounds_without_gain: 0.0 };
        self.enter(now, Phase::CapacityProbe(probe), self.window * GROWTH_PER_ROUND);
    }

    pub(super) fn continue_capacity_probe(
        &mut self,
        now: Duration,
        mut probe: CapacityProbe,
        sample: Sample,
        rounds: f64,
    ) {
        if sample.rate > probe.rate_to_beat * CLEAR_GAIN {
            probe.rate_to_beat = sample.rate;
            probe.rounds_without_gain = 0.0;
            self.phase = Phase::CapacityProbe(probe);
        } else if self.last_idle > self.phase_started + self.round() * IDLE_GRACE_ROUNDS {
            // The flow ran out of data, so a low rate says nothing about the link.
            if let Some(result) = self.capacity_probe_result
                && result.highest_rate_since < result.highest_rate_before
            {
                self.capacity_probe_result = None;
            }
            self.end_capacity_probe(now);
        } else if probe.rounds_without_gain > MAX_ROUNDS_WITHOUT_GAIN {
            self.end_capacity_probe(now);
        } else {
            // A gap in the acknowledgements counts as one round trip at most.
            let rounds = rounds.min(1.0);
            probe.rounds_without_gain += rounds;
            self.phase = Phase::CapacityProbe(probe);
            self.window *= GROWTH_PER_ROUND.powf(rounds);
        }
    }

    pub(super) fn end_capacity_probe(&mut self, now: Duration) {
        self.ceiling = MAX_WINDOW;
        self.enter(now, Phase::Cruise, self.claimed_window());
        // The probe counts as a failure until its result shows otherwise.
        self.capacity_probe_backoff.wait_longer(now, self.round() * WAIT_UNIT_ROUNDS);
        if let Some(result) = &mut self.capacity_probe_result {
            result.ended = Some(now);
        }
        // The loss that the probe caused is no reason to shrink the claim or the window.
        self.loss.clear_lasting();
        self.ignore_loss_until = now;
    }

    /// Adds `sample` to the last probe's result, and acts on the result once it is complete.
    pub(super) fn update_capacity_probe_result(&mut self, now: Duration, sample: Sample) {
        let Some(result) = &mut self.capacity_probe_result else { return };
        result.highest_rate_since = result.highest_rate_since.max(sample.rate);
        let is_complete = result.ended.is_some_and(|ended| sample.sent_after >= ended);
        if !is_complete {
            return;
        }
        let result = *result;
        self.capacity_probe_result = None;

        if result.highest_rate_since > result.highest_rate_before * CLEAR_GAIN {
            // The link carries more than was known, and may carry more still.
            self.capacity_probe_backoff.reset();
            self.capacity_probe_backoff.extend_to(now + self.round() * WAIT_UNIT_ROUNDS);
        } else if result.highest_rate_since < result.claim_before * SMALL_GAIN {
            // A larger window would have taken some rate from a rival. It took none, so there is no
            // rival, and the link itself has slowed.
            self.claim.restart(result.highest_rate_since);
            self.capacity_probe_backoff.reset();
        }
    }
}
