//! What a connection and its controller tell each other, past quinn.

use std::{
    fmt,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use quinn_proto::congestion::Controller;

use crate::sync::lock;

/// Only the connection's task uses it. It is atomic because quinn owns the controller.
#[derive(Default)]
pub(in crate::transport) struct Hints {
    peer_buffer: AtomicU64,
    /// How many of the next bytes to send twice.
    twice: AtomicU64,
    bypass: AtomicBool,
    /// Held by the endpoint and by each of its admitted connections, which it thereby counts.
    company: OnceLock<Arc<()>>,
    acknowledged: AtomicU64,
    acknowledged_bytes: AtomicU64,
    received: AtomicU64,
    /// What the next controller that quinn asks for is to be.
    kept: Mutex<Option<Box<dyn Controller>>>,
}

impl Hints {
    pub(in crate::transport) fn set_peer_buffer(&self, bytes: u64) {
        self.peer_buffer.store(bytes, Relaxed);
    }

    /// The size of the peer's socket buffer, or 0 until its hello says.
    pub(super) fn peer_buffer(&self) -> u64 {
        self.peer_buffer.load(Relaxed)
    }

    pub(in crate::transport) fn join(&self, company: &Arc<()>) {
        self.company.get_or_init(|| company.clone());
    }

    /// Whether the endpoint has other connections, which may start on the same link at once.
    pub(super) fn has_company(&self) -> bool {
        self.company.get().is_some_and(|company| Arc::strong_count(company) > 2)
    }

    pub(in crate::transport) fn count_received(&self, bytes: usize) {
        self.received.store(self.received.load(Relaxed) + bytes as u64, Relaxed);
    }

    /// The bytes that have been received since the last call.
    pub(super) fn take_received(&self) -> u64 {
        self.received.swap(0, Relaxed)
    }

    /// While this is set, the congestion window holds no packet back.
    pub(in crate::transport) fn set_bypass(&self, bypass: bool) {
        self.bypass.store(bypass, Relaxed);
    }

    pub(super) fn bypasses_window(&self) -> bool {
        self.bypass.load(Relaxed)
    }

    pub(super) fn count_acknowledged(&self, bytes: u64) {
        self.acknowledged.store(self.acknowledged() + 1, Relaxed);
        self.acknowledged_bytes.store(self.acknowledged_bytes() + bytes, Relaxed);
    }

    pub(in crate::transport) fn acknowledged_bytes(&self) -> u64 {
        self.acknowledged_bytes.load(Relaxed)
    }

    /// How many of our packets the peer has acknowledged. quinn counts only the frames that say so,
    /// which a peer that hears nothing goes on repeating.
    pub(in crate::transport) fn acknowledged(&self) -> u64 {
        self.acknowledged.load(Relaxed)
    }

    /// Has `controller` go on in the place of the next new one.
    pub(in crate::transport) fn keep_controller(&self, controller: Box<dyn Controller>) {
        *lock(&self.kept) = Some(controller);
    }

    pub(super) fn take_kept_controller(&self) -> Option<Box<dyn Controller>> {
        lock(&self.kept).take()
    }

    /// Has the repair of `lost` bytes sent twice.
    ///
    /// Once all else is sent, a repair that is lost costs the message another round trip, and on a
    /// long, lossy link one usually is. The window has room then, and the copies are a few percent
    /// of it.
    pub(super) fn repeat_repairs(&self, lost: u64, window: u64) {
        // A repair has new headers, so it can be a little larger than what was lost. A sixteenth of
        // the window covers the 4% of loss that is taken to be random.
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

impl fmt::Debug for Hints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hints").finish_non_exhaustive()
    }
}
