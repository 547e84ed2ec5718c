//! The round trip of the empty path, and how long the queue is now.
//!
//! `model` says what "chosen by trial" and "in simulation" mean for a constant.

use std::time::Duration;

/// How long a quiet path must stay slower than the minimum before the minimum is raised, as it must
/// be after a change of route.
///
/// BBR keeps its minimum as long (`MinRTTFilterLen` in draft-ietf-ccwg-bbr). If it is shorter, a
/// rival's queue is sooner taken for part of the path. If it is longer, a flow whose route has
/// grown stays slow for longer.
const MIN_LIFETIME: Duration = Duration::from_secs(10);

/// A sample confirms the minimum if it exceeds it by no more than the minimum divided by this.
///
/// Chosen by trial. The margin, about 3%, is for jitter. It is also the most by which a route can
/// grow and be taken for a queue for ever.
const MARGIN_DIVISOR: u32 = 32;

/// The queue is measured over slices of time, this many to the minimum round trip.
///
/// Chosen by trial. With more, a burst may pass for a standing queue and end slow start early. With
/// fewer, slow start sees the queue later and overshoots more. In simulation at 100 Mbit/s the
/// queue drops 4% of the packets of the first 600 ms, but 9% with 1.
const SLICES_PER_ROUND: u32 = 8;

/// The shortest slice.
///
/// quinn's pacer sends in bursts of 2 ms (`BURST_INTERVAL_NANOS`). A slice as long includes the
/// first packet of a burst, which did not wait behind the others.
const MIN_SLICE: Duration = Duration::from_millis(2);

#[derive(Debug, Clone, Default)]
pub(super) struct RoundTrip {
    /// The round trip of the empty path.
    min: Option<Duration>,
    /// The quiet samples since the minimum was last confirmed. They were all above it.
    above_min: Option<Least>,
    /// The least sample of the last whole slice and of all since, so one late packet is no queue.
    standing: Duration,
    slice: Option<Least>,
}

/// The least of a run of samples, and when the run began.
#[derive(Debug, Clone)]
struct Least {
    sample: Duration,
    since: Duration,
}

impl RoundTrip {
    /// `is_quiet` says that this flow has next to nothing in the path's queue.
    pub(super) fn record(&mut self, now: Duration, sample: Duration, is_quiet: bool) {
        self.update_min(now, sample, is_quiet);
        self.update_standing(now, sample);
    }

    /// The round trip of the empty path, or zero before the first sample.
    pub(super) fn min(&self) -> Duration {
        self.min.unwrap_or_default()
    }

    /// How long packets wait in the bottleneck's queue, whichever flow has filled it.
    pub(super) fn queue(&self) -> Duration {
        self.standing.saturating_sub(self.min())
    }

    fn update_min(&mut self, now: Duration, sample: Duration, is_quiet: bool) {
        let min = self.min.unwrap_or(sample);
        if sample <= min + min / MARGIN_DIVISOR {
            self.min = Some(min.min(sample));
            self.above_min = None;
        } else if is_quiet {
            // The lifetime runs from the first slow sample, and not from the last confirmation.
            // Otherwise one slow packet after a long pause would raise the minimum.
            let least = self.above_min.get_or_insert(Least { sample, since: now });
            least.sample = least.sample.min(sample);
            if now > least.since + MIN_LIFETIME {
                self.min = Some(least.sample);
                self.above_min = None;
            }
        }
    }

    fn update_standing(&mut self, now: Duration, sample: Duration) {
        let slice_length = (self.min() / SLICES_PER_ROUND).max(MIN_SLICE);
        let least = self.slice.get_or_insert(Least { sample, since: now });
        least.sample = least.sample.min(sample);
        if now >= least.since + slice_length {
            self.standing = least.sample;
            self.slice = None;
        }
        self.standing = self.standing.min(sample);
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    /// Records the same sample at each millisecond of `times`.
    fn record(round_trip: &mut RoundTrip, times: Range<u64>, sample: u64, is_quiet: bool) {
        for now in times {
            round_trip.record(ms(now), ms(sample), is_quiet);
        }
    }

    fn path_of_40_ms() -> RoundTrip {
        let mut round_trip = RoundTrip::default();
        record(&mut round_trip, 0..100, 40, false);
        round_trip
    }

    #[test]
    fn a_shorter_sample_lowers_the_minimum_at_once() {
        let mut round_trip = path_of_40_ms();
        assert_eq!(round_trip.min(), ms(40));
        round_trip.record(ms(100), ms(30), false);
        assert_eq!(round_trip.min(), ms(30));
    }

    #[test]
    fn a_lasting_delay_is_a_queue_and_one_late_packet_is_not() {
        let mut round_trip = path_of_40_ms();
        round_trip.record(ms(100), ms(90), false);
        assert_eq!(round_trip.queue(), ms(0));
        record(&mut round_trip, 101..115, 60, false);
        assert_eq!(round_trip.queue(), ms(20));
        round_trip.record(ms(115), ms(45), false);
        assert_eq!(round_trip.queue(), ms(5));
    }

    #[test]
    fn the_minimum_rises_after_ten_seconds_but_only_on_a_quiet_path() {
        let mut round_trip = path_of_40_ms();
        record(&mut round_trip, 100..20_000, 100, false);
        record(&mut round_trip, 20_000..30_001, 100, true);
        assert_eq!(round_trip.min(), ms(40));
        round_trip.record(ms(30_001), ms(120), true);
        assert_eq!(round_trip.min(), ms(100));
    }

    #[test]
    fn a_sample_near_the_minimum_restarts_the_ten_seconds() {
        let mut round_trip = path_of_40_ms();
        record(&mut round_trip, 100..9000, 100, true);
        round_trip.record(ms(9000), ms(41), true);
        record(&mut round_trip, 9001..18_000, 100, true);
        assert_eq!(round_trip.min(), ms(40));
    }
}
