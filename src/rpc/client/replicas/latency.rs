//! How long a replica's calls take. No I/O, and times are passed in.

use std::time::Duration;

use tokio::time::Instant;

/// The weight of a new sample, when samples come often.
const LEAST_WEIGHT: f64 = 1.0 / 16.0;

/// An estimate that is this old counts for about a third against a new sample.
const MEMORY: Duration = Duration::from_secs(2);

/// The most that a replica's speed counts against it. A slow one so keeps enough calls to show
/// that it has recovered.
const MOST_RATIO: f64 = 32.0;

/// What a replica that has only refused calls is taken to need, and the most that refusals lead to.
const REFUSED: Duration = Duration::from_secs(1);

/// A moving geometric mean, which one long call among short ones hardly moves.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Latency {
    /// The logarithm of the seconds, and when it last changed.
    known: Option<(f64, Instant)>,
}

impl Latency {
    pub(super) fn on_reply(&mut self, taken: Duration, now: Instant) {
        let sample = log_seconds(taken);
        let (mean, changed) = self.known.unwrap_or((sample, now));
        let weight = 1.0 - (-(now - changed).div_duration_f64(MEMORY)).exp();
        self.known = Some((mean + (sample - mean) * weight.max(LEAST_WEIGHT), now));
    }

    /// A call was given up after `waited`, so its reply would have taken at least that.
    pub(super) fn on_no_reply(&mut self, waited: Duration, now: Instant) {
        if self.known.is_none_or(|(mean, _)| log_seconds(waited) > mean) {
            self.on_reply(waited, now);
        }
    }

    /// A refusal is quick, but must not draw more calls. It counts as a call ten times as slow as usual.
    pub(super) fn on_refusal(&mut self, now: Instant) {
        let usual = self.known.map_or(REFUSED, |(mean, _)| Duration::from_secs_f64(mean.exp()));
        self.on_reply((usual * 10).min(REFUSED.max(usual)), now);
    }

    /// How many times as long as `other`'s its calls take. One that is new counts as equal.
    pub(super) fn ratio_to(self, other: Self) -> f64 {
        match (self.known, other.known) {
            (Some((ours, _)), Some((theirs, _))) => {
                (ours - theirs).exp().clamp(1.0 / MOST_RATIO, MOST_RATIO)
            }
            _ => 1.0,
        }
    }
}

fn log_seconds(time: Duration) -> f64 {
    time.max(Duration::from_micros(1)).as_secs_f64().ln()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(millis: impl IntoIterator<Item = u64>, now: Instant) -> Latency {
        let mut latency = Latency::default();
        millis.into_iter().for_each(|taken| latency.on_reply(Duration::from_millis(taken), now));
        latency
    }

    #[test]
    fn one_long_call_counts_little_and_a_stale_estimate_gives_way_at_once() {
        let now = Instant::now();
        let quick = after([1], now);
        assert!(after([1, 10_000], now).ratio_to(quick) < 2.0);

        let mut recovered = after([1000], now);
        assert_eq!(recovered.ratio_to(quick), MOST_RATIO);
        recovered.on_reply(Duration::from_millis(1), now + MEMORY * 5);
        assert!(recovered.ratio_to(quick) < 1.1);
    }

    #[test]
    fn a_replica_that_refuses_looks_slower() {
        let now = Instant::now();
        let (quick, mut refusing) = (after([1], now), after([1], now));
        (0..20).for_each(|_| refusing.on_refusal(now));
        assert!(refusing.ratio_to(quick) > 10.0);
    }
}
