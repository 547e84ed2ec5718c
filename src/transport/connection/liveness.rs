//! When to probe a silent peer, and when to give it up. No I/O, and times are passed in.
//!
//! QUIC's own timers will not do. They are multiples of a round trip that one pause of either
//! process inflates, and its probes back off without limit.

use std::time::{Duration, Instant};

/// The longest that a connection goes without asking for an acknowledgement. It holds a NAT's
/// mapping open, and shows the peer a new one promptly.
const LONGEST_KEEP_ALIVE: Duration = Duration::from_secs(2);

/// An unanswered keep-alive is repeated this many times in each of its intervals. It bounds how
/// long after an outage the connection notices that the path is back.
const PROBES_PER_KEEP_ALIVE: u32 = 8;

/// This many "port unreachable" answers in a row mean that the peer's process is gone. Linux sends
/// one a second, so they may be a little over two of those apart.
const REFUSALS: u32 = 3;
const LONGEST_GAP_IN_REFUSALS: Duration = Duration::from_millis(2500);

/// A NAT that has moved a client to another port also refuses packets, until the client's next
/// keep-alive shows the new one. So the peer must have been silent for two of those as well.
const SILENCE_WITH_REFUSALS: Duration = LONGEST_KEEP_ALIVE.saturating_mul(2);

/// A handshake that has had no acknowledgement for this long is repeated without ECN marks. It is
/// just under quinn's first retransmission, at three times the initial round trip of 100 ms.
const MARKED_HANDSHAKE: Duration = Duration::from_millis(250);

pub(super) struct Liveness {
    limit: Duration,
    keep_alive: Duration,
    /// The count of frames that have come, and when it last rose.
    frames: u64,
    heard: Instant,
    /// The same for acknowledged packets, which show that the path works in both directions.
    acks: u64,
    acknowledged: Instant,
    /// How many probes have left since then.
    probes: u32,
    next_probe: Instant,
    /// How many probes in a row were refused since the peer was heard, and when the last was.
    refusals: u32,
    refused: Instant,
}

/// Why a peer is given up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Silent,
    PortClosed,
}

impl Liveness {
    pub(super) fn new(limit: Duration, now: Instant) -> Self {
        let keep_alive = (limit / 10).min(LONGEST_KEEP_ALIVE);
        Self {
            limit,
            keep_alive,
            frames: 0,
            heard: now,
            acks: 0,
            acknowledged: now,
            probes: 0,
            next_probe: now + keep_alive,
            refusals: 0,
            refused: now,
        }
    }

    /// Takes in how many frames have come in all, and how many of our packets are acknowledged.
    pub(super) fn on_frames(&mut self, frames: u64, acks: u64, now: Instant) {
        if frames > self.frames {
            self.frames = frames;
            self.heard = now;
            self.refusals = 0;
        }
        if acks > self.acks {
            self.acks = acks;
            self.acknowledged = now;
            self.probes = 0;
            self.next_probe = now + self.keep_alive;
        }
    }

    /// When [`take_probe`](Self::take_probe) next says yes. No verdict is due before then.
    pub(super) fn next_probe(&self) -> Instant {
        self.next_probe
    }

    /// Whether to send a probe now.
    pub(super) fn take_probe(&mut self, now: Instant) -> bool {
        if now < self.next_probe {
            return false;
        }
        self.probes += 1;
        self.next_probe = now + self.keep_alive / PROBES_PER_KEEP_ALIVE;
        true
    }

    /// Whether a probe is unanswered.
    pub(super) fn is_probing(&self) -> bool {
        self.probes > 0
    }

    /// The peer's host has refused some packet since the last probe.
    pub(super) fn on_refusal(&mut self, now: Instant) {
        if now > self.refused + LONGEST_GAP_IN_REFUSALS {
            self.refusals = 0;
        }
        self.refusals += 1;
        self.refused = now;
    }

    /// Whether to give the peer up. It is asked at each probe, so silence is judged a little before
    /// the limit in order to be known within it.
    pub(super) fn verdict(&self, now: Instant) -> Option<Verdict> {
        let silence = now.saturating_duration_since(self.heard);
        let still_refused = now <= self.refused + LONGEST_GAP_IN_REFUSALS;
        if self.refusals >= REFUSALS && still_refused && silence >= SILENCE_WITH_REFUSALS {
            Some(Verdict::PortClosed)
        } else if silence >= self.limit - self.keep_alive / 4 {
            Some(Verdict::Silent)
        } else {
            None
        }
    }

    /// Whether a handshake has gone unanswered so long that the path may drop ECN marks.
    pub(super) fn handshake_is_stuck(&self, now: Instant) -> bool {
        now >= self.acknowledged + MARKED_HANDSHAKE
    }

    /// Whether a probe has had to be repeated.
    pub(super) fn is_repeating_probes(&self) -> bool {
        self.probes > 1
    }

    /// Whether our packets have not reached the peer for two keep-alives.
    pub(super) fn is_unheard(&self) -> bool {
        self.probes > PROBES_PER_KEEP_ALIVE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Probes a peer that was last heard at 0, and returns the verdict and its time in ms.
    fn judge(limit: u64, is_refused: impl Fn(u128) -> bool) -> (Verdict, u128) {
        let start = Instant::now();
        let mut liveness = Liveness::new(Duration::from_secs(limit), start);
        loop {
            let now = liveness.next_probe();
            let ms = (now - start).as_millis();
            assert!(liveness.take_probe(now));
            if is_refused(ms) {
                liveness.on_refusal(now);
            }
            if let Some(verdict) = liveness.verdict(now) {
                return (verdict, ms);
            }
        }
    }

    #[test]
    fn silence_is_known_just_within_the_limit() {
        assert_eq!(judge(20, |_| false), (Verdict::Silent, 19_500));
        assert_eq!(judge(600, |_| false), (Verdict::Silent, 599_500));
    }

    #[test]
    fn refusals_end_it_within_five_seconds_whatever_the_limit_even_at_one_a_second() {
        assert_eq!(judge(600, |_| true), (Verdict::PortClosed, 4000));
        assert_eq!(judge(20, |ms| ms % 1000 == 500), (Verdict::PortClosed, 4500));
    }

    #[test]
    fn stray_refusals_in_an_outage_end_nothing() {
        assert_eq!(judge(20, |ms| ms % 3000 == 0).0, Verdict::Silent);
    }

    #[test]
    fn any_frame_from_the_peer_forgives_the_refusals_so_far() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut liveness = Liveness::new(Duration::from_secs(20), start);
        (0..5).for_each(|_| liveness.on_refusal(at(1)));
        liveness.on_frames(1, 0, at(1));
        liveness.on_refusal(at(3));
        assert_eq!(liveness.verdict(at(5)), None);
    }
}
