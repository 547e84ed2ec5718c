//! Measures the rate at which bytes are delivered.

use std::{collections::VecDeque, time::Duration};

/// The shortest time over which a rate is measured.
///
/// quinn's pacer sends in bursts of 2 ms (`BURST_INTERVAL_NANOS`), and this covers two of them.
/// Over less, a sample shows how the two ends were scheduled and not what the link carries.
const MIN_SPAN: Duration = Duration::from_millis(4);

/// The history keeps about this many marks for each round trip.
///
/// It bounds the history's memory at any rate. A sample starts at a mark, so it may cover 1/64 of
/// a round trip more than it needs to. Nothing depends on the exact number.
const MARKS_PER_ROUND: u32 = 64;

#[derive(Debug, Clone, Default)]
pub(super) struct Delivery {
    total_acked: u64,
    /// Oldest first.
    marks: VecDeque<Mark>,
}

/// How much had been acknowledged at one time, and when the newest of it had been sent.
#[derive(Debug, Clone, Copy)]
struct Mark {
    time: Duration,
    sent: Duration,
    total_acked: u64,
}

/// The mean rate over about one round trip.
#[derive(Debug, Clone, Copy)]
pub(super) struct Sample {
    /// Bytes a second.
    pub(super) rate: f64,
    /// All the bytes that the sample counts were sent after this time.
    pub(super) sent_after: Duration,
}

impl Delivery {
    /// Records that `bytes` were acknowledged `now`, and that the newest of them were `sent` then.
    /// Returns a sample once the history reaches back far enough.
    pub(super) fn record(&mut self, now: Duration, sent: Duration, bytes: u64) -> Option<Sample> {
        self.total_acked += bytes;

        // The sample runs from the last mark at or before `start`, so older marks can go.
        let start = sent.min(now.saturating_sub(MIN_SPAN));
        while self.marks.get(1).is_some_and(|next| next.time <= start) {
            self.marks.pop_front();
        }

        let mark = Mark { time: now, sent, total_acked: self.total_acked };
        let spacing = (now - start) / MARKS_PER_ROUND;
        match self.marks.back_mut() {
            // Batches that arrive at the same instant share one mark.
            Some(last) if last.time == now => *last = Mark { sent: sent.max(last.sent), ..mark },
            Some(last) if now < last.time + spacing => {}
            _ => self.marks.push_back(mark),
        }

        let first = self.marks.front().filter(|first| first.time <= start && first.time < now)?;
        // Acknowledgements can bunch up on their way back. Taking the longer of the two times
        // keeps the sample from exceeding the rate at which the bytes were sent.
        let time_to_ack = now - first.time;
        let time_to_send = sent.saturating_sub(first.sent);
        let span = time_to_ack.max(time_to_send);
        let acked = self.total_acked - first.total_acked;
        Some(Sample { rate: acked as f64 / span.as_secs_f64(), sent_after: first.sent })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bunched_acknowledgements_do_not_inflate_the_rate() {
        let ms = Duration::from_millis;
        let mut delivery = Delivery::default();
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
