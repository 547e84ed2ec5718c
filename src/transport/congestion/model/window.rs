//! The window that the path needs, and the limits on any window.

use std::time::Duration;

use super::Model;

/// The least window, in packets.
///
/// The peer acknowledges every second packet, so four keep one pair on its way while the other is
/// acknowledged. BBR's least window is the same (`BBR.MinPipeCwnd` in draft-ietf-ccwg-bbr).
const MIN_PACKETS: f64 = 4.0;

/// The largest window, 2 GiB.
///
/// quinn does not pace a window of 4 GiB or more. Half of that is still over five times the 375 MB
/// that the fastest and longest link of `docs/wan.md` holds: 10 Gbit/s for 300 ms.
pub(super) const MAX_WINDOW: f64 = (1u64 << 31) as f64;

/// The packets that the window holds beyond the rate × the time.
///
/// The peer acknowledges every second packet, so up to two have arrived and still take up window.
const UNACKED_PACKETS: f64 = 2.0;

/// The queue that a flow aims for is the minimum round trip divided by this, up to
/// `MAX_SCALED_QUEUE`, plus `TIMER_JITTER`. That is from 1 to 5 ms.
///
/// The first two were chosen by trial. With a shorter queue the link idles whenever either end is
/// scheduled late. A longer one delays small messages, and must stay well within the 10 ms that the
/// `shallow` link of `bench wan` can hold.
const QUEUE_DIVISOR: u32 = 10;
const MAX_SCALED_QUEUE: Duration = Duration::from_millis(4);

/// With data in both directions, the flow aims for this many times that queue.
///
/// The delay of a round trip is then spread over four queues, those into and out of each site, and a
/// link idles whenever its own is empty. In a simulated all-reduce among four sites, one of them
/// slow, 1 takes 10 to 15% longer.
const TWO_WAY_QUEUES: u32 = 4;

/// How late a timer may fire. It is the precision that quinn assumes (`TIMER_GRANULARITY`).
const TIMER_JITTER: Duration = Duration::from_millis(1);

/// A queue counts as empty if it is under the queue that the flow aims for, divided by this.
///
/// Chosen by trial. If more counted as empty, a flow that fills its link would keep probing.
/// If less did, jitter would hide that a link has room.
const EMPTY_QUEUE_DIVISOR: u32 = 8;

/// On a path with a shorter round trip than this, a queue is taken to be in the peer's socket
/// buffer and not in the network.
///
/// Chosen by trial, to lie above the round trips within a host or a datacenter and below those
/// between datacenters.
const SHORT_PATH: Duration = Duration::from_millis(2);

/// If the path holds less than the peer's socket buffer, the window is limited to that buffer or to
/// this many times what the path holds, whichever is more.
///
/// It leaves room for one probe, which adds a quarter. Without that, a flow could never find that
/// its path holds more than the buffer.
const SMALL_PATH_GAIN: f64 = 1.25;

/// If the path holds more than the peer's socket buffer, the window is limited to this many times
/// what the path holds.
///
/// Chosen by trial. The measured rate is a round trip old, so with less than 2 the limit would keep
/// slow start from doubling. With more, a peer that stalls loses more packets at its socket.
const LARGE_PATH_GAIN: f64 = 3.0;

impl Model {
    /// The window to cruise with.
    pub(super) fn target_window(&self) -> f64 {
        self.needed_window().min(self.ceiling).max(self.claimed_window())
    }

    /// The window that carries the measured rate with a short queue.
    pub(super) fn needed_window(&self) -> f64 {
        let time = self.round_trip.min() + self.cruising_queue();
        let delivered = self.peak.rate() * time.as_secs_f64();
        // Packets that the link loses take up window too.
        let sent = delivered / (1.0 - self.loss.usual_share());
        sent + UNACKED_PACKETS * self.mtu
    }

    pub(super) fn min_window(&self) -> f64 {
        MIN_PACKETS * self.mtu
    }

    /// The largest window, which depends on the peer's socket buffer. That buffer overflows before
    /// it has delayed packets enough to give any warning.
    pub(super) fn max_window(&self) -> f64 {
        if self.peer_buffer == 0.0 {
            return MAX_WINDOW;
        }
        // On a longer path the queue is in the network, where it holds bytes as the path does.
        let min = self.round_trip.min();
        let time = if min < SHORT_PATH { min } else { min + self.round_trip.queue() };
        let held_by_path = self.peak.rate() * time.as_secs_f64();
        let limit = if held_by_path < self.peer_buffer {
            // What is on a longer path is not in the buffer, so both may be full.
            let on_the_way =
                if min < SHORT_PATH { 0.0 } else { self.peak.rate() * min.as_secs_f64() };
            (self.peer_buffer + on_the_way).max(held_by_path * SMALL_PATH_GAIN)
        } else {
            held_by_path * LARGE_PATH_GAIN
        };
        limit.min(MAX_WINDOW)
    }

    /// The queue that the flow aims for. It is enough to ride out the jitter of timers and
    /// scheduling, and too little to fill a shallow buffer.
    pub(super) fn short_queue(&self) -> Duration {
        (self.round_trip.min() / QUEUE_DIVISOR).min(MAX_SCALED_QUEUE) + TIMER_JITTER
    }

    /// The queue that the flow measures when it cruises alone.
    pub(super) fn cruising_queue(&self) -> Duration {
        self.short_queue() * if self.duplex.is_two_way() { TWO_WAY_QUEUES } else { 1 }
    }

    pub(super) fn queue_is_empty(&self) -> bool {
        self.round_trip.queue() < self.cruising_queue() / EMPTY_QUEUE_DIVISOR
    }
}
