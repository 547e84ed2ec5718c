//! How much of an endpoint's memory budget is spoken for.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::wire::RESERVE;

/// How far memory outside any connection's credit may pass the endpoint's budget, and how much more
/// is then shared evenly. 64 MiB fills the reserves of 2,048 pipes.
const OVERDRAFT: u64 = 64 << 20;

/// An even share is computed as if there were at least this many sessions, so that a client gains
/// little by flooding one connection after another.
const FEWEST_SHARES: u64 = 32;

/// Counts that all sessions of an endpoint add to. Each is exact, but they are read without a lock,
/// so two sessions can pass a limit by one message each.
#[derive(Debug, Default)]
pub(crate) struct MemoryUsage {
    /// The endpoint's budget.
    limit: u64,
    /// The credit that connections hold, used or not.
    lent: AtomicU64,
    /// Messages that wait outside that credit: those in a pipe's reserve, the descriptors of those
    /// that ask, and all that is unread from connections that have ended.
    pub(super) outside_credit: AtomicU64,
    /// How many sessions may hold some of that.
    pub(super) sessions: AtomicU64,
}

impl MemoryUsage {
    pub(crate) fn new(limit: u64) -> Self {
        Self { limit, ..Self::default() }
    }

    pub(crate) fn set_lent(&self, bytes: u64) {
        self.lent.store(bytes, Relaxed);
    }

    pub(crate) fn outside_credit(&self) -> u64 {
        self.outside_credit.load(Relaxed)
    }

    pub(super) fn limit(&self) -> u64 {
        self.limit
    }

    /// Whether a session that has `held` bytes outside its credit may have `more`. Once the budget
    /// is spent, only those below an even share may, so the sessions that spent it starve nobody.
    pub(super) fn admits(&self, held: u64, more: u64) -> bool {
        let total = self.lent.load(Relaxed) + self.outside_credit() + more;
        if total <= self.limit.saturating_add(OVERDRAFT) {
            return true;
        }
        let share = OVERDRAFT / self.sessions.load(Relaxed).max(FEWEST_SHARES);
        held + more <= share.max(RESERVE)
    }
}
