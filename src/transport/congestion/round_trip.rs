//! The round trip of the empty path, and how long the queue is now.

use std::time::Duration;

/// How long a minimum stands once a quiet path has stopped confirming it, as after a new route.
const LIFETIME: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Default)]
pub(super) struct RoundTrip {
    /// Zero until the first sample.
    min: Duration,
    sampled: bool,
    confirmed: Duration,
    /// The least that the path has taken since then with nothing of ours in its queue.
    quiet: Option<Duration>,
    /// The least of the last whole slice of time, so that one late packet is not a queue.
    standing: Duration,
    slice: Option<(Duration, Duration)>,
}

impl RoundTrip {
    pub(super) fn record(&mut self, now: Duration, sample: Duration, quiet: bool) {
        if !std::mem::replace(&mut self.sampled, true) {
            self.min = sample;
        }
        if sample <= self.min + self.min / 32 {
            (self.min, self.confirmed, self.quiet) = (self.min.min(sample), now, None);
        } else if quiet {
            // The clock starts at the first doubt, so that one slow packet does not decide.
            if self.quiet.is_none() {
                self.confirmed = now;
            }
            let least = self.quiet.map_or(sample, |least| least.min(sample));
            self.quiet = Some(least);
            if now > self.confirmed + LIFETIME {
                (self.min, self.confirmed, self.quiet) = (least, now, None);
            }
        }

        let (began, least) = self.slice.get_or_insert((now, sample));
        *least = sample.min(*least);
        if now >= *began + (self.min / 8).max(Duration::from_millis(2)) {
            self.standing = *least;
            self.slice = None;
        }
        self.standing = self.standing.min(sample);
    }

    pub(super) fn min(&self) -> Duration {
        self.min
    }

    /// How long packets wait in the bottleneck's queue, ours or anyone's.
    pub(super) fn queue(&self) -> Duration {
        self.standing.saturating_sub(self.min)
    }
}
