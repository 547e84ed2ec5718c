//! How much of an endpoint's memory budget is spoken for.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{Error, ErrorKind, Result, wire::RESERVE};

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
    outside_credit: AtomicU64,
    /// How many [`OutsideCredit`]s may hold some of that.
    holders: AtomicU64,
}

/// One session's part of what waits outside credit. Dropping it stops counting that part.
#[derive(Debug)]
pub(crate) struct OutsideCredit {
    endpoint: Arc<MemoryUsage>,
    bytes: u64,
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

    /// Whether a session that has `held` bytes outside its credit may have `more`. Once the budget
    /// is spent, only those below an even share may, so the sessions that spent it starve nobody.
    fn admits(&self, held: u64, more: u64) -> bool {
        let total = self.lent.load(Relaxed) + self.outside_credit() + more;
        if total <= self.limit.saturating_add(OVERDRAFT) {
            return true;
        }
        let share = OVERDRAFT / self.holders.load(Relaxed).max(FEWEST_SHARES);
        held + more <= share.max(RESERVE)
    }
}

impl OutsideCredit {
    pub(crate) fn new(endpoint: Arc<MemoryUsage>) -> Self {
        endpoint.holders.fetch_add(1, Relaxed);
        Self { endpoint, bytes: 0 }
    }

    /// Counts `bytes` more, unless the endpoint has no room for this session to hold them.
    pub(crate) fn try_add(&mut self, bytes: u64) -> Result<()> {
        if bytes > 0 {
            if !self.endpoint.admits(self.bytes, bytes) {
                return Err(self.overloaded());
            }
            self.add(bytes);
        }
        Ok(())
    }

    pub(super) fn add(&mut self, bytes: u64) {
        self.bytes += bytes;
        self.endpoint.outside_credit.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn remove(&mut self, bytes: u64) {
        if bytes > 0 {
            self.bytes -= bytes;
            self.endpoint.outside_credit.fetch_sub(bytes, Relaxed);
        }
    }

    #[cold]
    fn overloaded(&self) -> Error {
        let text = format!(
            "the receiver has spent its endpoint_memory_budget of {} bytes on unread messages, \
             and this connection's pipes hold more than their share; read them, or use fewer",
            self.endpoint.limit
        );
        Error::new(ErrorKind::Overloaded, text)
    }
}

impl Drop for OutsideCredit {
    fn drop(&mut self) {
        self.remove(self.bytes);
        self.endpoint.holders.fetch_sub(1, Relaxed);
    }
}
