//! What a connection and its controller tell each other, past quinn.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Only the connection's task uses it. It is atomic because quinn owns the controller.
#[derive(Debug, Default)]
pub(in crate::transport) struct Hints {
    peer_buffer: AtomicU64,
    /// How many of the next bytes to send twice.
    twice: AtomicU64,
}

impl Hints {
    pub(in crate::transport) fn set_peer_buffer(&self, bytes: u64) {
        self.peer_buffer.store(bytes, Relaxed);
    }

    /// The size of the peer's socket buffer, or 0 until its hello says.
    pub(super) fn peer_buffer(&self) -> u64 {
        self.peer_buffer.load(Relaxed)
    }

    /// Has the repair of `lost` bytes sent twice.
    ///
    /// Once all else is sent, a repair that is lost costs the message another round trip, and on a
    /// long, lossy link one usually is. The window has room then, and the copies are a few percent
    /// of it.
    pub(super) fn repeat_repairs(&self, lost: u64, window: u64) {
        // A repair can be a little larger than what was lost.
        let bytes = self.twice.load(Relaxed) + lost * 5 / 4;
        self.twice.store(bytes.min(window / 16), Relaxed);
    }

    pub(super) fn repeat_nothing(&self) {
        self.twice.store(0, Relaxed);
    }

    /// Whether to send a second copy of these `bytes`, which the peer drops if it has the first.
    pub(in crate::transport) fn repeats(&self, bytes: usize) -> bool {
        let left = self.twice.load(Relaxed).checked_sub(bytes as u64);
        left.inspect(|&left| self.twice.store(left, Relaxed)).is_some()
    }
}
