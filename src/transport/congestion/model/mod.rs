//! Finds the window that fills a path and little more. No I/O and no clock: times are passed in.
//!
//! The window that a path needs is its rate × its minimum round trip, plus a short queue. The rate
//! is the highest of the last few busy round trips, since a stall at either end can only hide it.
//! That window yields to other flows' queues, down to the flow's `Claim`.
//!
//! ```text
//!  Search ─ a queue, or heavy loss ─▶ Cruise ─ other flows hold it down ─▶ Bid
//!    ▲                                 │  ▲◀─ no more rate, or much loss ──┘
//!    │       no queue, a long one, or  │  │
//!    │             a search has ended  ▼  │ it gained little
//!    └── gained twice, with no queue ─ Push ─ gained: again
//! ```
//!
//! A flow with share s of a link gains about (1 − s) of what it adds to its window. So pushing
//! only while it gains half takes a flow up to about half of a shared link, and no further.
//! Beside TCP the queue swings too much for so small an experiment, and `sharing` bids instead.

mod sharing;

use std::time::Duration;

use sharing::{Bid, Stake};

use super::{
    claim::Claim,
    delivery::{Delivery, Sample},
    loss::Loss,
    peak::Peak,
    round_trip::RoundTrip,
};

/// How much a push adds, and how much rate it must gain.
const PUSH: f64 = 1.25;
const PUSH_GAIN: f64 = 1.125;

/// A push that gains this much has not found the link's rate, though it may have found a rival.
const SOME_GAIN: f64 = 1.06;

/// How many pushes may be cut short by the application before it is taken to need no more.
const PUSH_TRIES: u8 = 3;

const SHORT_PATH: Duration = Duration::from_millis(2);

const MIN_PACKETS: f64 = 4.0;

/// quinn does not pace a window of 4 GiB or more.
const MAX_WINDOW: f64 = (1u64 << 31) as f64;

#[derive(Debug, Clone)]
pub(super) struct Model {
    window: f64,
    phase: Phase,
    mtu: f64,
    peer_buffer: f64,
    delivery: Delivery,
    round_trip: RoundTrip,
    loss: Loss,
    claim: Claim,
    peak: Peak,
    /// A window that heavy loss forced, which only a push or a bid may pass quickly.
    ceiling: f64,
    /// When the window last jumped, and when we last had too little to send. Only packets sent
    /// after both say what the window achieves.
    changed: Duration,
    starved: Duration,
    /// Losses of packets sent before this are answered already, or were an outage's.
    excused: Duration,
    last_ack: Duration,
    pushes_owed: u8,
    /// How many pushes in a row have gained some rate, but too little to go on.
    doubts: u8,
    stake: Option<Stake>,
    push: Backoff,
    bid: Backoff,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Phase {
    /// Doubles each round trip.
    Search,
    Cruise,
    /// With the rate to beat, and how many pushes in a row have gained.
    Push(f64, u8),
    Bid(Bid),
}

/// Makes an experiment that keeps failing rarer.
#[derive(Debug, Clone, Default)]
struct Backoff {
    until: Duration,
    failures: u32,
}

/// One batch of acknowledgements.
#[derive(Debug, Clone, Copy)]
pub(super) struct Acks {
    pub(super) now: Duration,
    /// When the newest of the packets was sent.
    pub(super) sent: Duration,
    pub(super) bytes: u64,
    /// What is still in flight.
    pub(super) in_flight: u64,
    pub(super) app_limited: bool,
}

impl Model {
    pub(super) fn new(window: u64, mtu: u64) -> Self {
        Self {
            window: window as f64,
            phase: Phase::Search,
            mtu: mtu as f64,
            peer_buffer: 0.0,
            delivery: Delivery::default(),
            round_trip: RoundTrip::default(),
            loss: Loss::default(),
            claim: Claim::default(),
            peak: Peak::default(),
            ceiling: MAX_WINDOW,
            changed: Duration::ZERO,
            starved: Duration::ZERO,
            excused: Duration::ZERO,
            last_ack: Duration::ZERO,
            pushes_owed: 0,
            doubts: 0,
            stake: None,
            push: Backoff::default(),
            bid: Backoff::default(),
        }
    }

    pub(super) fn window(&self) -> u64 {
        self.window.max(MIN_PACKETS * self.mtu) as u64
    }

    pub(super) fn set_mtu(&mut self, mtu: u64) {
        self.mtu = mtu as f64;
    }

    pub(super) fn set_peer_buffer(&mut self, bytes: u64) {
        self.peer_buffer = bytes as f64;
    }

    pub(super) fn on_acks(&mut self, acks: Acks) {
        let Acks { now, sent, bytes, in_flight, app_limited } = acks;
        let (acked, flight) = (bytes as f64, (bytes + in_flight) as f64);
        // A flow that has yielded has little in the queue, and a longer route looks like a rival.
        let quiet = (app_limited && flight < MIN_PACKETS * self.mtu) || self.has_yielded();
        self.round_trip.record(now, now.saturating_sub(sent), quiet);
        let rounds = now.saturating_sub(self.last_ack).div_duration_f64(self.round());
        self.claim.record_queue(self.round_trip.queue(), rounds);
        self.loss.acked(acked / self.mtu, self.window / self.mtu, rounds);
        if app_limited {
            self.starved = now;
        }
        // What an outage swallowed says nothing of the rate, so the estimate outlives it, as it
        // does a silence.
        if now.saturating_sub(self.last_ack) > self.round() * 4 + Duration::from_millis(100) {
            // The first acknowledgement may be of packets from before the outage.
            (self.excused, self.starved) = (sent.max(now.saturating_sub(self.round() * 2)), now);
        }
        self.last_ack = now;
        let sample = self.delivery.record(now, sent, bytes);
        if let Some(Sample { rate, since }) = sample {
            self.peak.record(rate, if since > self.starved { rounds } else { 0.0 });
            self.claim.raise(rate);
        }

        if self.phase == Phase::Search {
            if flight >= self.window / 2.0 {
                self.window += acked;
            }
            if self.round_trip.queue() > self.short_queue() && sent >= self.changed {
                self.end_search(now);
            }
        } else if let Some(sample) = sample {
            self.ceiling = (self.ceiling + acked / 256.0).min(MAX_WINDOW);
            if sample.since > self.starved {
                self.weigh_claim(now, sample, rounds);
            }
            self.steer(now, sample, rounds);
            self.window = self.window.max(self.claimed());
        }
        // On a short path the queue is the peer's socket buffer, which overflows without warning.
        if self.peer_buffer > 0.0 {
            // On a longer one the queue is the network's, and holds bytes as the path does.
            let min = self.round_trip.min();
            let time = if min < SHORT_PATH { min } else { min + self.round_trip.queue() };
            let path = self.peak.rate() * time.as_secs_f64();
            let most = if path < self.peer_buffer {
                self.peer_buffer.max(path * 1.25)
            } else {
                path * 3.0
            };
            self.window = self.window.min(most);
        }
        self.window = self.window.min(MAX_WINDOW);
    }

    /// With no `bytes`, a router has marked packets instead of dropping them. Returns whether the
    /// loss is put down to the link, and not to congestion or an outage.
    pub(super) fn on_loss(&mut self, now: Duration, sent: Duration, bytes: u64) -> bool {
        if sent <= self.excused || self.last_ack.is_zero() {
            return false;
        }
        let heavy = if bytes == 0 { Some(0.1) } else { self.loss.lost(bytes as f64 / self.mtu) };
        let Some(share) = heavy else { return self.loss.is_random() };
        match self.phase {
            Phase::Search => self.end_search(now),
            Phase::Push(..) => {
                self.end_push(now);
                self.ceiling = self.window;
            }
            Phase::Bid(_) if self.loss.lasting() < sharing::BID_LOSS => return false,
            Phase::Bid(_) => {
                self.end_bid(now);
                self.ceiling = self.window;
            }
            Phase::Cruise => {
                self.jump(now, Phase::Cruise, self.window * (1.0 - (share * 1.5).min(0.3)));
                self.ceiling = self.window;
                self.push.fail(now, self.round());
            }
        }
        self.excused = now;
        false
    }

    fn steer(&mut self, now: Duration, Sample { rate, since }: Sample, rounds: f64) {
        let settled = since >= self.changed;
        match self.phase {
            Phase::Cruise if settled && since > self.starved => {
                self.window = self.target();
                self.experiment(now);
            }
            Phase::Cruise => self.window = self.window.max(self.target()),
            Phase::Push(..) if self.starved > self.changed => {
                self.jump(now, Phase::Cruise, self.target());
                self.push.wait(now, self.round());
            }
            Phase::Push(before, gains) if settled && self.peak.rate() >= before * PUSH_GAIN => {
                (self.ceiling, self.push, self.doubts) = (MAX_WINDOW, Backoff::default(), 0);
                if gains > 0 && self.queue_is_empty() {
                    self.jump(now, Phase::Search, self.window);
                } else {
                    let phase = Phase::Push(self.peak.rate(), gains.saturating_add(1));
                    self.jump(now, phase, self.window * PUSH);
                }
            }
            Phase::Push(before, _) if settled && self.peak.rate() >= before * SOME_GAIN => {
                self.doubts = self.doubts.saturating_add(1);
                self.jump(now, Phase::Cruise, self.target());
                if self.doubts > 1 {
                    self.push.fail(now, self.round())
                } else {
                    self.push.wait(now, self.round())
                }
            }
            Phase::Push(..) if settled => self.end_push(now),
            Phase::Bid(bid) => self.go_on_bidding(now, bid, rate, rounds),
            _ => {}
        }
    }

    /// Starts a bid or a push, if one is called for.
    fn experiment(&mut self, now: Duration) {
        let wanting = self.pushes_owed > 0 || self.queue_is_empty() || self.is_crowded();
        if self.bid_is_due(now) {
            self.start_bid(now);
        } else if wanting && now >= self.push.until {
            self.pushes_owed = self.pushes_owed.saturating_sub(1);
            self.jump(now, Phase::Push(self.peak.rate(), 0), self.window * PUSH + self.mtu);
        }
    }

    fn end_search(&mut self, now: Duration) {
        // The window has nearly doubled in the round trip that the news took to arrive.
        self.jump(now, Phase::Cruise, (self.window * 0.55).max(self.needed()).min(self.window));
        self.pushes_owed = PUSH_TRIES;
    }

    fn end_push(&mut self, now: Duration) {
        self.jump(now, Phase::Cruise, self.target().min(self.window / PUSH));
        self.push.fail(now, self.round());
        (self.pushes_owed, self.doubts) = (0, 0);
    }

    fn jump(&mut self, now: Duration, phase: Phase, window: f64) {
        tracing::trace!(?now, ?phase, window, rate = self.peak.rate(), queue = ?self.round_trip.queue());
        (self.phase, self.changed) = (phase, now);
        self.window = window.max(MIN_PACKETS * self.mtu);
    }

    fn target(&self) -> f64 {
        self.needed().min(self.ceiling).max(self.claimed())
    }

    /// The window that carries the rate with a short queue. Lost packets use window too.
    fn needed(&self) -> f64 {
        let time = self.round_trip.min() + self.short_queue();
        self.peak.rate() * time.as_secs_f64() / (1.0 - self.loss.usual()) + 2.0 * self.mtu
    }

    /// Enough to ride out the jitter of timers and scheduling, and too little to fill a shallow
    /// buffer.
    fn short_queue(&self) -> Duration {
        (self.round_trip.min() / 10).min(Duration::from_millis(4)) + Duration::from_millis(1)
    }

    fn queue_is_empty(&self) -> bool {
        self.round_trip.queue() < self.short_queue() / 8
    }

    fn round(&self) -> Duration {
        (self.round_trip.min() + self.round_trip.queue()).max(Duration::from_millis(4))
    }
}

impl Backoff {
    fn fail(&mut self, now: Duration, round: Duration) {
        self.failures = (self.failures + 1).min(5);
        self.wait(now, round);
    }

    fn wait(&mut self, now: Duration, round: Duration) {
        self.until = now + round * (4 << self.failures);
    }
}
