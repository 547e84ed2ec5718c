//! The credit that the pipes of a connection share, in one direction.
//!
//! Both ends keep this account. The sender charges a message earlier than the receiver and
//! releases it later, so a sender that keeps within the budget is never seen to exceed it.

use crate::wire::RESERVE;

#[derive(Debug)]
pub(super) struct Pool {
    budget: u64,
    used: u64,
}

/// The credit that one pipe uses.
#[derive(Debug, Default)]
pub(super) struct Account(u64);

impl Pool {
    pub(super) fn new(budget: u64) -> Self {
        Self { budget, used: 0 }
    }

    /// Whether the pipe with `account` may use `total`. It must leave free as much as it takes,
    /// so that pipes whose readers have paused never use up the pool.
    pub(super) fn offers(&self, account: &Account, total: u64) -> bool {
        let others = self.used - beyond_reserve(account.0);
        total <= RESERVE || beyond_reserve(total) <= self.budget.saturating_sub(others) / 2
    }

    /// Whether charging `cost` to `account` keeps within the budget.
    pub(super) fn covers(&self, account: &Account, cost: u64) -> bool {
        let others = self.used - beyond_reserve(account.0);
        beyond_reserve(account.0.saturating_add(cost)) <= self.budget.saturating_sub(others)
    }

    pub(super) fn charge(&mut self, account: &mut Account, cost: u64) {
        self.set(account, account.0 + cost);
    }

    pub(super) fn release(&mut self, account: &mut Account, cost: u64) {
        self.set(account, account.0 - cost);
    }

    pub(super) fn release_all(&mut self, account: &mut Account) {
        self.set(account, 0);
    }

    fn set(&mut self, account: &mut Account, total: u64) {
        self.used = self.used - beyond_reserve(account.0) + beyond_reserve(total);
        account.0 = total;
    }
}

impl Account {
    pub(super) fn used(&self) -> u64 {
        self.0
    }
}

fn beyond_reserve(total: u64) -> u64 {
    total.saturating_sub(RESERVE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_paused_pipe_takes_half_of_what_is_left() {
        let mut pool = Pool::new(1 << 20);
        for share in [1 << 19, 1 << 18, 1 << 17] {
            let mut account = Account::default();
            assert!(pool.offers(&account, RESERVE + share));
            assert!(!pool.offers(&account, RESERVE + share + 1));
            pool.charge(&mut account, RESERVE + share);
        }
    }

    #[test]
    fn the_reserve_needs_no_budget() {
        let (pool, account) = (Pool::new(0), Account::default());
        assert!(pool.offers(&account, RESERVE) && pool.covers(&account, RESERVE));
        assert!(!pool.offers(&account, RESERVE + 1) && !pool.covers(&account, RESERVE + 1));
    }
}
