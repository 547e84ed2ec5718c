//! Measures the rate at which bytes are delivered.

use std::{collections::VecDeque, time::Duration};

/// The shortest span of a sample. Over less, scheduling says more than the link does.
const MIN_SPAN: Duration = Duration::from_millis(4);

/// The history keeps about this many marks for each round trip.
const MARKS: u32 = 64;

#[derive(Debug, Clone, Default)]
pub(super) struct Delivery {
    total: u64,
    marks: VecDeque<Mark>,
}

/// How much had been acknowledged at one time, and when the newest of it had been sent.
#[derive(Debug, Clone, Copy)]
struct Mark {
    time: Duration,
    sent: Duration,
    total: u64,
}

/// The mean rate over about one round trip.
#[derive(Debug, Clone, Copy)]
pub(super) struct Sample {
    /// Bytes a second.
    pub(super) rate: f64,
    /// All the bytes that it counts were sent after this.
    pub(super) since: Duration,
}

impl Delivery {
    /// Notes that `bytes`, the newest of them `sent` then, were acknowledged `now`.
    pub(super) fn record(&mut self, now: Duration, sent: Duration, bytes: u64) -> Option<Sample> {
        self.total += bytes;
        let start = sent.min(now.saturating_sub(MIN_SPAN));
        while self.marks.get(1).is_some_and(|next| next.time <= start) {
            self.marks.pop_front();
        }
        let mark = Mark { time: now, sent, total: self.total };
        match self.marks.back_mut() {
            Some(last) if last.time == now => *last = Mark { sent: sent.max(last.sent), ..mark },
            Some(last) if now < last.time + (now - start) / MARKS => {}
            _ => self.marks.push_back(mark),
        }
        let first = self.marks.front().filter(|first| first.time <= start && first.time < now)?;
        // Acknowledgements that bunch up cannot make the rate exceed that of sending.
        let span = (now - first.time).max(sent.saturating_sub(first.sent));
        Some(Sample {
            rate: (self.total - first.total) as f64 / span.as_secs_f64(),
            since: first.sent,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bunched_acknowledgements_do_not_inflate_the_rate() {
        let (mut delivery, ms) = (Delivery::default(), Duration::from_millis);
        for sent in 0..200 {
            // Acknowledgements are held back for up to 10 ms, and then come together.
            let now = (sent + 20u64).next_multiple_of(10);
            if let Some(sample) = delivery.record(ms(now), ms(sent), 1000) {
                assert!(sample.rate <= 1_000_001.0, "{sample:?} at {sent}");
                assert!(sent < 50 || sample.rate > 650_000.0, "{sample:?} at {sent}");
            }
        }
    }
}
