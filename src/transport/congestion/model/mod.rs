//! Finds the window that fills a path and little more. No I/O and no clock: times are passed in.
//!
//! The window that a path needs is its rate × its minimum round trip, plus a short queue. The rate
//! is the highest of the last few busy round trips, since a stall at either end can only hide it.
//! When other flows lengthen the queue, that window delivers less and so shrinks, but only down to
//! the flow's `Claim`.
//!
//! This file takes acknowledgements and losses, and holds the state. `window` computes the sizes
//! of window, `probe` and `capacity_probe` try larger ones, and `sharing` deals with other flows.
//!
//! Here and in the modules that this one uses, a constant that was "chosen by trial" has no
//! derivation: it works on the links of `bench sweep` and `bench wan`, and values near it may work
//! as well. A figure "in simulation" is from the link in `tests/simulation.rs`, at 50 Mbit/s with a
//! round trip and a buffer of 40 ms unless it says otherwise, and with that file's TCP.

mod backoff;
mod capacity_probe;
mod probe;
mod sharing;
#[cfg(test)]
mod tests;
mod window;

use std::time::Duration;

use backoff::Backoff;
use capacity_probe::{CapacityProbe, CapacityProbeResult};
use probe::Probe;
use window::MAX_WINDOW;

use super::{
    claim::Claim,
    delivery::{Delivery, Sample},
    duplex::Duplex,
    loss::Loss,
    peak::Peak,
    round_trip::RoundTrip,
};

/// Slow start grows the window only while at least this share of it is in flight.
///
/// The window doubles in a round trip, so a flow that filled it a round trip ago fills half of it
/// now. A flow that uses less has no need of more.
const SLOW_START_MIN_USE: f64 = 0.5;

/// On a long path where no packet has waited, slow start triples a window that is smaller than
/// this, about as BBR's start does (`BBR.StartupPacingGain` is 2.77). That saves two round trips,
/// and what it may overshoot beyond doubling is under 1 MiB.
const TRIPLED_WINDOW: f64 = (2 << 20) as f64;

/// On a shorter path those two round trips are not worth any overshoot.
const LONG_PATH: Duration = Duration::from_millis(50);

/// The share of the window that is kept when slow start ends.
///
/// The window has nearly doubled in the round trip that the news of a queue took to arrive, so half
/// of it was enough. The rest is a margin, chosen by trial.
const SLOW_START_KEPT: f64 = 0.55;

/// After slow start, up to this many probes are made even though there is a queue.
///
/// Chosen by trial. Slow start may have ended on a rival's queue or on a stall, short of the link's
/// rate. The first probe that gains nothing cancels the others, so the number only limits the tries
/// that prove nothing, as when the application runs out of data.
const PROBES_AFTER_SLOW_START: u8 = 3;

/// Heavy loss cuts the window by this many times the share that was lost.
///
/// A cut of just that share would leave the queue full. The further half, chosen by trial, makes
/// room in it. In simulation a queue of 3 ms drops 3.4%, but 4.7% with 1.
const CUT_PER_LOSS: f64 = 1.5;

/// The largest share of the window that one cut takes.
///
/// It leaves 0.7, as BBR does (`BBR.Beta` in draft-ietf-ccwg-bbr) and as quinn's Cubic does.
const MAX_CUT: f64 = 0.3;

/// The share of loss that an ECN mark stands for.
///
/// quinn does not say how many packets were marked, so this is a choice and not a measurement. It
/// cuts the window by 15%, which is half of the largest cut.
const ECN_LOSS_SHARE: f64 = 0.1;

/// The ceiling rises by one byte for this many bytes acknowledged.
///
/// Chosen by trial. It is 0.4% in a round trip, so a ceiling doubles in about 180. If it rose more
/// slowly, a chance burst of loss would hold the window down for longer. If it rose faster, a
/// shallow queue would overflow more: in simulation a queue of 3 ms drops 3.4%, but 6.2% with 32.
const ACKED_PER_CEILING_BYTE: f64 = 256.0;

/// A gap between acknowledgements is a silence, either an outage or an idle pause, if it is longer
/// than this many round trips plus `SILENCE_MARGIN`.
///
/// Both were chosen by trial. A busy flow hears from its peer in every round trip, and the margin
/// keeps a scheduling delay on a short path from counting. If they are smaller, real congestion is
/// ignored as an outage. If they are larger, a short outage cuts the window.
const SILENCE_ROUNDS: u32 = 4;
const SILENCE_MARGIN: Duration = Duration::from_millis(100);

/// When a silence ends, only the loss of packets sent in this many last round trips still counts.
///
/// A packet that was sent earlier would have been acknowledged by now if the path had been working.
/// One round trip is the least for which that holds, and the second allows for a queue.
const ROUNDS_COUNTED_AFTER_SILENCE: u32 = 2;

/// The least time that counts as a round trip when the model waits or takes a mean.
///
/// It equals the shortest span of a rate sample (`MIN_SPAN` in `delivery`). Without it, on a short
/// path a wait of several round trips would be over before one new sample had been taken.
const MIN_ROUND: Duration = Duration::from_millis(4);

/// Sizes are in bytes, rates are in bytes a second, and times are since the connection began.
#[derive(Debug, Clone)]
pub(super) struct Model {
    window: f64,
    phase: Phase,
    mtu: f64,
    /// The size of the peer's socket buffer, or zero if it is not known.
    peer_buffer: f64,
    delivery: Delivery,
    round_trip: RoundTrip,
    duplex: Duplex,
    loss: Loss,
    claim: Claim,
    peak: Peak,
    /// The window that heavy loss last forced. Cruising passes it only slowly, unless the claim
    /// needs more. A probe that gains rate lifts it.
    ceiling: f64,
    /// When the phase was entered. Only packets sent after this show what its window achieves.
    phase_started: Duration,
    /// When the flow last had too little to send, or came out of a silence. Only packets sent after
    /// this show what the link can carry.
    last_idle: Duration,
    /// The loss of a packet that was sent up to this time is ignored. Either the window has already
    /// been cut for it, or an outage or a capacity probe caused it.
    ignore_loss_until: Duration,
    last_ack: Duration,
    /// When the flow last had enough to send and found the queue crowded.
    last_crowded: Option<Duration>,
    /// Whether a packet has waited in a queue during a slow start, or one has ended.
    has_waited: bool,
    /// How many of the probes that follow slow start are still to be made.
    probes_pending: u8,
    /// How many probes in a row have gained some rate, but too little to go on.
    small_gains: u8,
    probe_backoff: Backoff,
    capacity_probe_backoff: Backoff,
    /// Present from the start of a capacity probe until its last packets are acknowledged.
    capacity_probe_result: Option<CapacityProbeResult>,
}

/// ```text
///  SlowStart ─ a queue, or heavy loss ─▶ Cruise ─ other flows hold it down ─▶ CapacityProbe
///    ▲                                    │  ▲◀──── no more rate, or heavy loss ───┘
///    │          no queue, a long one, or  │  │
///    │              slow start has ended  ▼  │ it gained little, or heavy loss
///    └──── gained twice, with no queue ── Probe ─ gained: again
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
enum Phase {
    /// The window doubles in each round trip, or at first triples.
    SlowStart,
    /// The window follows the measured rate.
    Cruise,
    /// The window is a quarter larger, to see whether the rate rises.
    Probe(Probe),
    /// The window grows in each round trip, to see how much a shared link can carry.
    CapacityProbe(CapacityProbe),
}

/// One batch of acknowledgements.
#[derive(Debug, Clone, Copy)]
pub(super) struct Acks {
    pub(super) now: Duration,
    /// When the newest of the packets was sent.
    pub(super) sent: Duration,
    pub(super) bytes: u64,
    /// What the peer has sent since the last batch.
    pub(super) received: u64,
    /// What is still in flight.
    pub(super) in_flight: u64,
    /// True if the application has given the flow too little to fill its window.
    pub(super) app_limited: bool,
}

impl Model {
    pub(super) fn new(window: u64, mtu: u64) -> Self {
        Self {
            window: window as f64,
            phase: Phase::SlowStart,
            mtu: mtu as f64,
            peer_buffer: 0.0,
            delivery: Delivery::default(),
            round_trip: RoundTrip::default(),
            duplex: Duplex::default(),
            loss: Loss::default(),
            claim: Claim::default(),
            peak: Peak::default(),
            ceiling: MAX_WINDOW,
            phase_started: Duration::ZERO,
            last_idle: Duration::ZERO,
            ignore_loss_until: Duration::ZERO,
            last_ack: Duration::ZERO,
            last_crowded: None,
            has_waited: false,
            probes_pending: 0,
            small_gains: 0,
            probe_backoff: Backoff::default(),
            capacity_probe_backoff: Backoff::default(),
            capacity_probe_result: None,
        }
    }

    pub(super) fn window(&self) -> u64 {
        self.window.max(self.min_window()) as u64
    }

    pub(super) fn set_mtu(&mut self, mtu: u64) {
        self.mtu = mtu as f64;
    }

    pub(super) fn set_peer_buffer(&mut self, bytes: u64) {
        self.peer_buffer = bytes as f64;
    }

    /// For a flow that starts beside others: their overshoots add up, and it may take their queue
    /// for a long path.
    pub(super) fn start_cautiously(&mut self) {
        self.has_waited = true;
    }

    pub(super) fn on_acks(&mut self, acks: Acks) {
        let Acks { now, sent, bytes, received, in_flight, app_limited } = acks;
        let acked = bytes as f64;
        let was_in_flight = (bytes + in_flight) as f64;

        // The minimum round trip may rise only while this flow adds next to nothing to the queue.
        // That includes a flow that has yielded, because a longer route looks to it like a rival.
        let is_quiet = (app_limited && was_in_flight < self.min_window()) || self.has_yielded();
        self.round_trip.record(now, now.saturating_sub(sent), is_quiet);

        let gap = now.saturating_sub(self.last_ack);
        let rounds = gap.div_duration_f64(self.round());
        self.last_ack = now;
        self.claim.record_queue(self.round_trip.queue(), rounds);
        self.duplex.record(acked, received as f64, rounds);
        self.loss.record_acked(acked / self.mtu, self.window / self.mtu, rounds);
        if app_limited {
            self.last_idle = now;
        }
        if gap > self.round() * SILENCE_ROUNDS + SILENCE_MARGIN {
            self.end_silence(now, sent);
        }

        let sample = self.delivery.record(now, sent, bytes);
        if let Some(sample) = sample {
            let busy_rounds = if self.was_busy(sample) { rounds } else { 0.0 };
            self.peak.record(sample.rate, busy_rounds);
            self.claim.raise(sample.rate);
        }

        if self.phase == Phase::SlowStart {
            if was_in_flight >= self.window * SLOW_START_MIN_USE {
                self.window += acked * self.slow_start_gain(now.saturating_sub(sent));
            }
            if self.round_trip.queue() > self.cruising_queue() && sent >= self.phase_started {
                self.end_slow_start(now);
            }
        } else if let Some(sample) = sample {
            self.ceiling = (self.ceiling + acked / ACKED_PER_CEILING_BYTE).min(MAX_WINDOW);
            self.steer(now, sample, rounds);
        }
        self.window = self.window.min(self.max_window());
    }

    /// Takes the loss of `bytes`, the newest of which were `sent` then. With no `bytes`, a router
    /// has marked packets (ECN) instead of dropping them.
    ///
    /// Returns true if the loss is taken to be the link's own, and not congestion or an outage.
    pub(super) fn on_loss(&mut self, now: Duration, sent: Duration, bytes: u64) -> bool {
        if sent <= self.ignore_loss_until || self.last_ack.is_zero() {
            return false;
        }
        let heavy_share = match bytes {
            0 => Some(ECN_LOSS_SHARE),
            _ => self.loss.record_lost(bytes as f64 / self.mtu),
        };
        let Some(share) = heavy_share else { return self.loss.is_random() };

        // Slow start always overshoots, so its loss does not show where a ceiling belongs.
        let sets_ceiling = self.phase != Phase::SlowStart;
        match self.phase {
            Phase::SlowStart => self.end_slow_start(now),
            Phase::Cruise => self.cut_window(now, share),
            Phase::Probe(_) => self.end_failed_probe(now),
            Phase::CapacityProbe(_) => self.end_capacity_probe(now),
        }
        if sets_ceiling {
            self.ceiling = self.window;
        }
        self.ignore_loss_until = now;
        false
    }

    /// Sets the window from a new sample of the rate, in any phase but slow start.
    fn steer(&mut self, now: Duration, sample: Sample, rounds: f64) {
        if self.was_busy(sample) {
            self.update_claim(now, sample, rounds);
        }
        match self.phase {
            Phase::SlowStart => {}
            Phase::Cruise => self.cruise(now, sample),
            Phase::Probe(probe) => self.continue_probe(now, probe, sample),
            Phase::CapacityProbe(probe) => self.continue_capacity_probe(now, probe, sample, rounds),
        }
        self.window = self.window.max(self.claimed_window());
    }

    fn cruise(&mut self, now: Duration, sample: Sample) {
        if !self.is_from_this_phase(sample) || !self.was_busy(sample) {
            // The sample does not show what this window achieves, so it is no reason to shrink it.
            self.window = self.window.max(self.target_window());
            return;
        }
        self.window = self.target_window();
        if self.capacity_probe_is_due(now) {
            self.start_capacity_probe(now);
        } else if self.probe_is_due(now) {
            self.start_probe(now);
        }
    }

    /// What an outage swallowed says nothing of the link's rate. So its losses are ignored, and it
    /// counts as idle time, in which the measured rate does not age.
    fn end_silence(&mut self, now: Duration, sent: Duration) {
        // `sent` alone is not enough: the first acknowledgement may be of packets from before the
        // outage.
        let recently = now.saturating_sub(self.round() * ROUNDS_COUNTED_AFTER_SILENCE);
        self.ignore_loss_until = sent.max(recently);
        self.last_idle = now;
    }

    /// What each acknowledged byte adds to the window, given the round trip that it took.
    fn slow_start_gain(&mut self, taken: Duration) -> f64 {
        // quinn sends bursts of ten packets or more, so on a slow or shared link some always wait.
        self.has_waited |= taken > self.round_trip.min() + self.short_queue();
        let is_long = self.round_trip.min() >= LONG_PATH;
        if is_long && !self.has_waited && self.window < TRIPLED_WINDOW { 2.0 } else { 1.0 }
    }

    fn end_slow_start(&mut self, now: Duration) {
        let window = (self.window * SLOW_START_KEPT).max(self.needed_window()).min(self.window);
        self.enter(now, Phase::Cruise, window);
        self.probes_pending = PROBES_AFTER_SLOW_START;
        self.has_waited = true;
    }

    fn cut_window(&mut self, now: Duration, share_lost: f64) {
        let cut = (share_lost * CUT_PER_LOSS).min(MAX_CUT);
        self.enter(now, Phase::Cruise, self.window * (1.0 - cut));
        self.probe_backoff.wait_longer(now, self.round());
    }

    /// Starts `phase`, or starts it again, with a new window.
    fn enter(&mut self, now: Duration, phase: Phase, window: f64) {
        let queue = self.round_trip.queue();
        tracing::trace!(?now, ?phase, window, rate = self.peak.rate(), ?queue);
        self.phase = phase;
        self.phase_started = now;
        self.window = window.max(self.min_window());
    }

    /// True if all the bytes of `sample` were sent since the phase started.
    fn is_from_this_phase(&self, sample: Sample) -> bool {
        sample.sent_after >= self.phase_started
    }

    /// True if the flow had enough to send all through `sample`.
    fn was_busy(&self, sample: Sample) -> bool {
        sample.sent_after > self.last_idle
    }

    /// The present round trip, queue included. It is the model's unit of time.
    fn round(&self) -> Duration {
        (self.round_trip.min() + self.round_trip.queue()).max(MIN_ROUND)
    }
}
