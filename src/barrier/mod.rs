//! Who is a member and who has arrived: one implementation for the KV store and the graph store.
//!
//! Each member's nth barrier over a set of ranks meets the others' nth, or fails. Two things keep
//! that true. A barrier that fails does so also for the members yet to come, so that a late arrival
//! never counts toward the next (`group`). And members number their calls, so that one which never
//! reached the server is counted all the same (`numbers`).

mod group;
mod members;
mod numbers;

use std::time::Duration;

pub(crate) use members::{Arrival, Members, Membership};
pub(crate) use numbers::{CallNumber, Calls};

/// As long as PyTorch waits: members may be a whole evaluation apart.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
