//! The credit that one pipe uses in one direction.

use crate::wire::RESERVE;

#[derive(Debug, Default)]
pub(in crate::pipe::proto) struct Account {
    pub(super) used: u64,
}

impl Account {
    pub(in crate::pipe::proto) fn used(&self) -> u64 {
        self.used
    }

    /// What it takes from the connection's budget.
    pub(super) fn excess(&self) -> u64 {
        excess_of(self.used)
    }
}

/// What a pipe that uses `total` takes from the connection's budget.
pub(super) fn excess_of(total: u64) -> u64 {
    total.saturating_sub(RESERVE)
}
