//! What all pipes of a connection share.

use super::{credit::Pool, effects::Effects};
use crate::wire::Layout;

/// The least that a pipe may send ahead, which keeps a local link busy while its reader works.
const MIN_PATH_WINDOW: u64 = 4 << 20;

/// With lanes, stripes are 128 KiB, so that all lanes finish a message at about the same time.
const LANE_STRIPE_SHIFT: u8 = 17;

/// The part of a connection's state that each pipe's state machine reads and changes.
#[derive(Debug)]
pub(crate) struct ConnectionState {
    /// The peer's credit, which our messages use.
    pub(super) sending: Pool,
    /// Our credit, which the peer's messages use.
    pub(super) receiving: Pool,
    /// How many bytes a pipe must send ahead to keep the path full.
    pub(super) path_window: u64,
    /// New messages are cut into stripes of `1 << stripe_shift` bytes.
    pub(super) stripe_shift: u8,
    pub(crate) effects: Effects,
}

impl ConnectionState {
    /// The budgets are those of the two hellos.
    pub(crate) fn new(our_budget: u64, peer_budget: u64) -> Self {
        Self {
            sending: Pool::new(peer_budget),
            receiving: Pool::new(our_budget),
            path_window: MIN_PATH_WINDOW,
            stripe_shift: *Layout::SHIFTS.end(),
            effects: Effects::default(),
        }
    }

    /// `window` is the congestion window, summed over the lanes.
    pub(crate) fn set_congestion_window(&mut self, window: u64) {
        // A message stays in flight for one round trip, its receipt takes another, and each
        // repair of a loss one more.
        self.path_window = window.saturating_mul(4).max(MIN_PATH_WINDOW);
    }

    /// Cuts later messages into stripes that several lanes can share.
    pub(crate) fn expect_lanes(&mut self) {
        self.stripe_shift = LANE_STRIPE_SHIFT;
    }
}
