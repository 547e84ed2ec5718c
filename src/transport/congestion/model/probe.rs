//! A probe tries a window that is a quarter larger for two round trips, to see if the rate rises.
//!
//! Flows share a full link in proportion to their windows. So a flow with a share s of the link,
//! whose window grows by a quarter, multiplies its rate by 1.25 ÷ (1 + s ÷ 4). It probes again only
//! while that gain is large, which takes it up to about half of a shared link and no further.

use std::time::Duration;

use super::{MAX_WINDOW, Model, Phase, Sample};

/// What a probe multiplies the window by.
///
/// Linux's BBR probes with the same gain (`bbr_pacing_gain`). On a full link it adds a quarter of a
/// round trip to the queue.
const GROWTH: f64 = 1.25;

/// A rate that has risen by this factor has clearly risen.
///
/// It is half of what a probe adds. By the formula above, a flow gains as much while it has up to
/// 44% of the link.
pub(super) const CLEAR_GAIN: f64 = 1.125;

/// A rate that has risen by less than this factor is taken not to have risen.
///
/// It is about a quarter of what a probe adds. By the formula above, a flow gains as much while it
/// has up to 72% of the link, so a gain between this and `CLEAR_GAIN` suggests a rival.
pub(super) const SMALL_GAIN: f64 = 1.06;

/// This many small gains in a row are taken to show a rival.
///
/// One may be noise in the measured rate, and two is the fewest that rules out a single accident.
const SMALL_GAINS_OF_A_RIVAL: u8 = 2;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Probe {
    rate_before: f64,
    /// True if this probe directly follows one that gained clearly.
    follows_gain: bool,
}

impl Model {
    /// An empty queue means that the link has room. A crowded one means that the flow may have less
    /// than its share.
    pub(super) fn probe_is_due(&self, now: Duration) -> bool {
        let may_gain = self.probes_pending > 0 || self.queue_is_empty() || self.is_crowded();
        (may_gain && self.probe_backoff.is_over(now)) || self.rivals_have_left(now)
    }

    pub(super) fn start_probe(&mut self, now: Duration) {
        self.probes_pending = self.probes_pending.saturating_sub(1);
        let probe = Probe { rate_before: self.peak.rate(), follows_gain: false };
        // The extra packet keeps the growth of a small window from being rounded away.
        self.enter(now, Phase::Probe(probe), self.window * GROWTH + self.mtu);
    }

    pub(super) fn continue_probe(&mut self, now: Duration, probe: Probe, sample: Sample) {
        if self.last_idle > self.phase_started {
            // The flow did not fill the larger window, so the probe has neither gained nor failed.
            self.enter(now, Phase::Cruise, self.target_window());
            self.probe_backoff.wait(now, self.round());
            return;
        }
        if !self.is_from_this_phase(sample) {
            return;
        }
        let rate = self.peak.rate();
        if rate >= probe.rate_before * CLEAR_GAIN {
            self.grow_after_clear_gain(now, probe);
        } else if rate >= probe.rate_before * SMALL_GAIN {
            self.end_probe_with_small_gain(now);
        } else {
            self.end_failed_probe(now);
        }
    }

    /// Ends a probe that gained nothing, or that caused heavy loss.
    pub(super) fn end_failed_probe(&mut self, now: Duration) {
        let window = self.target_window().min(self.window / GROWTH);
        self.enter(now, Phase::Cruise, window);
        self.probe_backoff.wait_longer(now, self.round());
        self.probes_pending = 0;
        self.small_gains = 0;
    }

    pub(super) fn probes_show_a_rival(&self) -> bool {
        self.small_gains >= SMALL_GAINS_OF_A_RIVAL
    }

    fn grow_after_clear_gain(&mut self, now: Duration, probe: Probe) {
        self.ceiling = MAX_WINDOW;
        self.probe_backoff.reset();
        self.small_gains = 0;
        if probe.follows_gain && self.queue_is_empty() {
            // Two gains have built no queue, so the link may be much faster than the flow.
            self.enter(now, Phase::SlowStart, self.window);
        } else {
            let next = Probe { rate_before: self.peak.rate(), follows_gain: true };
            self.enter(now, Phase::Probe(next), self.window * GROWTH);
        }
    }

    fn end_probe_with_small_gain(&mut self, now: Duration) {
        self.small_gains = self.small_gains.saturating_add(1);
        self.enter(now, Phase::Cruise, self.target_window());
        if self.probes_show_a_rival() {
            self.probe_backoff.wait_longer(now, self.round());
        } else {
            self.probe_backoff.wait(now, self.round());
        }
    }
}
