//! The credit that the peer gives this end.

use super::{
    account::{Account, excess_of},
    receiving::{Demand, Terms},
};

/// The least that is ever wanted, which spares the notices for many small steps.
const LEAST_WANTED: u64 = 1 << 20;

#[derive(Debug)]
pub(in crate::pipe::proto) struct SendCredit {
    budget: u64,
    /// The most that the peer would make the budget. If it takes no notices, the budget.
    largest: u64,
    /// The same on a path that a pipe cannot fill with that, and whether this is one.
    long_path_budget: u64,
    path_is_long: bool,
    /// The excess of all pipes.
    used: u64,
    terms: Terms,
    demand: Demand,
    /// The largest budget that was needed since the last `age`, and in the period before.
    needed: u64,
    needed_before: u64,
}

impl SendCredit {
    /// Both are from the peer's hello.
    pub(in crate::pipe::proto) fn new(budget: u64, largest: u64) -> Self {
        Self {
            budget,
            largest: largest.max(budget),
            long_path_budget: 0,
            path_is_long: false,
            used: 0,
            terms: Terms { granted: 0, target: budget, heard: 0 },
            demand: Demand::default(),
            needed: 0,
            needed_before: 0,
        }
    }

    pub(in crate::pipe::proto) fn with_long_path_budget(self, long_path_budget: u64) -> Self {
        Self { long_path_budget, ..self }
    }

    /// Takes in how many bytes a pipe must send ahead to keep the path full.
    pub(in crate::pipe::proto) fn set_path_window(&mut self, bytes: u64) {
        self.path_is_long = bytes > self.largest / 2;
    }

    /// Whether the pipe with `account` may use `total` now.
    pub(in crate::pipe::proto) fn allows(&self, account: &Account, total: u64) -> bool {
        self.budget_for(account, total) <= self.budget.min(self.terms.target)
    }

    /// Whether it could, if the peer gave all the credit that it does on any path.
    pub(in crate::pipe::proto) fn could_allow(&self, account: &Account, total: u64) -> bool {
        self.budget_for(account, total) <= self.largest
    }

    /// Notes that the pipe with `account` would use `total`. Returns whether more is wanted now.
    pub(in crate::pipe::proto) fn note_need(&mut self, account: &Account, total: u64) -> bool {
        let needed = self.budget_for(account, total);
        self.needed = self.needed.max(needed);
        let before = self.demand.wanted;
        self.demand.wanted = before.max(self.wanted_for(needed));
        self.demand.wanted > before
    }

    /// Whether the peer has yet to answer what we last said that we want.
    pub(in crate::pipe::proto) fn awaits_answer(&self) -> bool {
        self.terms.heard < self.demand.wanted
    }

    pub(in crate::pipe::proto) fn charge(&mut self, account: &mut Account, cost: u64) {
        self.set(account, account.used + cost);
    }

    pub(in crate::pipe::proto) fn release(&mut self, account: &mut Account, cost: u64) {
        self.set(account, account.used - cost);
    }

    pub(in crate::pipe::proto) fn release_all(&mut self, account: &mut Account) {
        self.set(account, 0);
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub(in crate::pipe::proto) fn used(&self) -> u64 {
        self.used
    }

    /// Takes in the receiver's notice.
    pub(in crate::pipe::proto) fn set_terms(&mut self, terms: Terms) {
        let granted = terms.granted.wrapping_sub(self.terms.granted);
        self.budget = self.budget.saturating_add(granted);
        self.terms = terms;
        self.return_surplus();
    }

    /// What to tell the receiver.
    pub(in crate::pipe::proto) fn demand(&mut self) -> Demand {
        // While messages still use more than the target, each receipt would cost a notice. Those
        // returns wait for `age`.
        if self.used <= self.terms.target {
            self.return_surplus();
        }
        self.demand
    }

    /// Starts a new period, and stops wanting what the last two did not need.
    pub(in crate::pipe::proto) fn age(&mut self) {
        self.demand.wanted = self.wanted_for(self.needed.max(self.needed_before));
        self.needed_before = std::mem::take(&mut self.needed);
        self.return_surplus();
    }

    /// The budget with which the pipe with `account` may use `total`. A pipe must leave free as
    /// much as it takes, so that pipes whose readers have paused never use up the budget.
    fn budget_for(&self, account: &Account, total: u64) -> u64 {
        match excess_of(total) {
            0 => 0,
            excess => excess.saturating_mul(2).saturating_add(self.used - account.excess()),
        }
    }

    /// Two to four times the need, so that a growing flow asks before it has to wait.
    fn wanted_for(&self, needed: u64) -> u64 {
        if needed == 0 {
            return 0;
        }
        let ample = needed.saturating_mul(2).checked_next_power_of_two().unwrap_or(u64::MAX);
        let most = if self.path_is_long { self.long_path_budget } else { 0 };
        ample.max(LEAST_WANTED).min(most.max(self.largest))
    }

    /// Gives back the credit that is over the target and unused.
    fn return_surplus(&mut self) {
        let surplus = self.budget.saturating_sub(self.terms.target.max(self.used));
        self.budget -= surplus;
        self.demand.returned = self.demand.returned.wrapping_add(surplus);
    }

    fn set(&mut self, account: &mut Account, total: u64) {
        self.used = self.used - account.excess() + excess_of(total);
        account.used = total;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::RESERVE;

    const MIB: u64 = 1 << 20;

    #[test]
    fn each_paused_pipe_takes_half_of_what_is_left() {
        let mut credit = SendCredit::new(MIB, MIB);
        for share in [MIB / 2, MIB / 4, MIB / 8] {
            let mut account = Account::default();
            assert!(credit.allows(&account, RESERVE + share));
            assert!(!credit.allows(&account, RESERVE + share + 1));
            credit.charge(&mut account, RESERVE + share);
        }
    }

    #[test]
    fn more_than_the_largest_budget_is_wanted_only_on_a_long_path_and_never_for_one_message() {
        let mut credit = SendCredit::new(0, 256 * MIB).with_long_path_budget(600 * MIB);
        for (path_window, wanted) in [(128 * MIB, 256 * MIB), (129 * MIB, 600 * MIB)] {
            credit.set_path_window(path_window);
            assert!(credit.note_need(&Account::default(), 200 * MIB));
            assert_eq!(credit.demand().wanted, wanted);
            assert!(!credit.could_allow(&Account::default(), 200 * MIB));
        }
    }

    #[test]
    fn the_reserve_needs_no_budget() {
        let credit = SendCredit::new(0, 0);
        assert!(credit.allows(&Account::default(), RESERVE));
        assert!(!credit.allows(&Account::default(), RESERVE + 1));
    }

    #[test]
    fn a_lower_target_takes_back_only_the_credit_that_is_unused() {
        let mut credit = SendCredit::new(8 * MIB, 8 * MIB);
        let mut account = Account::default();
        credit.charge(&mut account, RESERVE + 3 * MIB);
        credit.set_terms(Terms { granted: 0, target: MIB, heard: 0 });
        assert_eq!(credit.demand().returned, 5 * MIB);
        credit.release_all(&mut account);
        assert_eq!(credit.demand().returned, 7 * MIB);
    }

    #[test]
    fn a_need_is_wanted_at_once_and_forgotten_after_two_quiet_periods() {
        let mut credit = SendCredit::new(0, 256 * MIB);
        assert!(credit.note_need(&Account::default(), 3 * MIB));
        assert!(credit.awaits_answer());
        for wanted in [16 * MIB, 16 * MIB, 0] {
            credit.age();
            assert_eq!(credit.demand().wanted, wanted);
        }
    }
}
