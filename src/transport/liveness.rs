//! A limit on a peer's silence that no estimate can stretch.
//!
//! QUIC's idle timeout is at least three probe timeouts. One pause of either process inflates the
//! round trip that they are made of, and with it the wait for a peer that has died.

use std::time::{Duration, Instant};

pub(super) struct Liveness {
    limit: Duration,
    /// The count of frames received, and when it was last seen to rise.
    heard: (u64, Instant),
    pub(super) next_check: Instant,
}

impl Liveness {
    pub(super) fn new(limit: Duration, now: Instant) -> Self {
        Self { limit, heard: (0, now), next_check: now }
    }

    /// Whether the peer has been silent for 9/10 to all of the limit. Due at `next_check`.
    pub(super) fn has_lapsed(&mut self, frames: u64, now: Instant) -> bool {
        if frames > self.heard.0 {
            self.heard = (frames, now);
        }
        self.next_check = now + self.limit / 10;
        now >= self.heard.1 + self.limit / 10 * 9
    }
}
