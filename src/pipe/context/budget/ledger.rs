//! Decides how much credit each connection holds. No I/O, clock or lock.
//!
//! Credit is a promise, so it counts against the budget whether or not it is used, and only the
//! peer can give it back. Each connection has a *target*, and its peer returns what is unused above
//! that:
//!
//! - A quarter of the budget is split evenly, so that a connection starts without asking.
//! - Those that want more share the rest evenly, each up to what it wants.
//! - A peer whose messages lie unread cannot return their credit. So the last eighth of what can be
//!   lent goes out only in thin slices, and some is left however many connections are stuck.

use std::collections::{BTreeMap, BTreeSet};

use crate::pipe::proto::{Demand, Terms};

/// A slice is this fraction of what is free. With the default budget the first is 384 KiB, and the
/// 200th still 176 KiB.
const SLICES: u64 = 256;

#[derive(Debug)]
pub(super) struct Ledger {
    total: u64,
    /// The most that one connection may hold, and the same if it wants that for a long path.
    most: u64,
    most_on_long_path: u64,
    loans: BTreeMap<u64, Loan>,
    next_id: u64,
    /// The credit that all connections hold.
    lent: u64,
    /// How many connections are not adjustable, and the credit that those hold.
    fixed_count: u64,
    fixed_held: u64,
    /// The connections that want more than the even share, and those that hold less than their
    /// targets. A change visits only these, since a server may have thousands that are idle.
    eager: BTreeSet<u64>,
    short: BTreeSet<u64>,
    /// The even share that the targets were set with.
    even_in_targets: u64,
    /// What waits outside any credit, as last measured.
    outside_credit: u64,
    /// Into how many parts the even quarter is split: a power of two, so that it seldom changes.
    even_parts: u64,
    /// The connections whose terms have changed since `take_changed`.
    changed: Vec<u64>,
}

/// One connection's credit.
#[derive(Debug)]
struct Loan {
    held: u64,
    terms: Terms,
    demand: Demand,
    /// Whether the peer takes notices. If not, it keeps what the hello gave it.
    adjustable: bool,
}

impl Ledger {
    pub(super) fn new(total: u64, most: u64, most_on_long_path: u64) -> Self {
        Self {
            total,
            most,
            most_on_long_path,
            loans: BTreeMap::new(),
            next_id: 0,
            lent: 0,
            fixed_count: 0,
            fixed_held: 0,
            eager: BTreeSet::new(),
            short: BTreeSet::new(),
            even_in_targets: 0,
            outside_credit: 0,
            even_parts: 1,
            changed: Vec::new(),
        }
    }

    /// Adds a connection. Returns its id, and the credit for its hello.
    pub(super) fn add(&mut self) -> (u64, u64) {
        let id = self.next_id;
        self.next_id += 1;
        self.even_parts = self.even_parts.max((self.loans.len() as u64 + 1).next_power_of_two());
        let held = self.even_share().min(self.first_credit());
        let terms = Terms { granted: 0, target: held, heard: 0 };
        self.loans.insert(id, Loan { held, terms, demand: Demand::default(), adjustable: false });
        self.lent += held;
        self.fixed_count += 1;
        self.fixed_held += held;
        self.rebalance(id);
        (id, held)
    }

    /// Takes back all that a connection held.
    pub(super) fn remove(&mut self, id: u64) {
        let Some(loan) = self.loans.remove(&id) else { return };
        self.lent -= loan.held;
        if !loan.adjustable {
            self.fixed_count -= 1;
            self.fixed_held -= loan.held;
        }
        self.eager.remove(&id);
        self.short.remove(&id);
        // It shrinks later than it grows, so that a count that hovers does not flood all peers
        // with notices.
        let count = self.loans.len() as u64;
        if count * 8 <= self.even_parts * 3 {
            self.even_parts = count.next_power_of_two();
        }
        self.rebalance(id);
    }

    /// The peer of connection `id` takes notices.
    pub(super) fn make_adjustable(&mut self, id: u64) {
        if let Some(loan) = self.loans.get_mut(&id).filter(|loan| !loan.adjustable) {
            loan.adjustable = true;
            self.fixed_count -= 1;
            self.fixed_held -= loan.held;
            self.rebalance(id);
        }
    }

    /// Takes in a peer's notice, whose return of credit has been checked.
    pub(super) fn set_demand(&mut self, id: u64, demand: Demand) {
        let Some(loan) =
            self.loans.get_mut(&id).filter(|loan| loan.adjustable && loan.demand != demand)
        else {
            return;
        };
        let returned = demand.returned.wrapping_sub(loan.demand.returned);
        loan.held -= returned;
        loan.demand = demand;
        self.lent -= returned;
        self.rebalance(id);
    }

    /// Brings a connection's credit toward its target, as far as what is free allows.
    pub(super) fn top_up(&mut self, id: u64) {
        let Some(loan) = self.loans.get(&id).filter(|loan| loan.held < loan.terms.target) else {
            return;
        };
        let (held, target) = (loan.held, loan.terms.target);
        // What it holds counts as free, so that asking again and again gains it nothing.
        let room = self.lendable().saturating_sub(self.lent - held);
        let allowed = target.min(self.most_of(room).max(room / SLICES));
        // A trickle is not worth a notice.
        if allowed < target && allowed <= held + held / 4 {
            return;
        }
        let loan = self.loans.get_mut(&id).expect("it was just found");
        loan.held = allowed;
        loan.terms.granted = loan.terms.granted.wrapping_add(allowed - held);
        self.lent += allowed - held;
        if allowed == target {
            self.short.remove(&id);
        }
        self.changed.push(id);
    }

    pub(super) fn set_outside_credit(&mut self, bytes: u64) {
        self.outside_credit = bytes;
    }

    pub(super) fn terms(&self, id: u64) -> Option<Terms> {
        self.loans.get(&id).map(|loan| loan.terms)
    }

    pub(super) fn lent(&self) -> u64 {
        self.lent
    }

    /// The connections whose terms have changed. One may be listed twice.
    pub(super) fn take_changed(&mut self) -> Vec<u64> {
        std::mem::take(&mut self.changed)
    }

    /// Sets the targets after a change of connection `cause`, and tops up those that are below theirs.
    fn rebalance(&mut self, cause: u64) {
        let even = self.even_share();
        let mut affected: Vec<u64> = if std::mem::replace(&mut self.even_in_targets, even) == even {
            self.eager.iter().copied().chain([cause]).collect()
        } else {
            self.loans.keys().copied().collect()
        };
        affected.retain(|id| self.loans.get(id).is_some_and(|loan| loan.adjustable));
        self.eager =
            affected.iter().copied().filter(|id| self.loans[id].demand.wanted > even).collect();
        let cap = self.cap_on_wants();
        for id in affected {
            let loan = self.loans.get_mut(&id).expect("it was just found");
            let wanted = loan.demand.wanted;
            let terms = Terms { target: wanted.min(cap).max(even), heard: wanted, ..loan.terms };
            if terms != loan.terms {
                loan.terms = terms;
                self.changed.push(id);
            }
            if loan.held < terms.target {
                self.short.insert(id);
            } else {
                self.short.remove(&id);
            }
        }
        let mut short: Vec<_> = self.short.iter().map(|&id| (self.loans[&id].held, id)).collect();
        // The poorest go first, in case there is not enough for all.
        short.sort_unstable();
        for (_, id) in short {
            self.top_up(id);
        }
    }

    /// The most that a connection gets by wanting it, such that all targets fit together.
    fn cap_on_wants(&self) -> u64 {
        let even = self.even_share();
        let modest = self.loans.len() as u64 - self.fixed_count - self.eager.len() as u64;
        let sum_with = |cap: u64| {
            let targets =
                self.eager.iter().map(|id| self.loans[id].demand.wanted.min(cap).max(even));
            targets.fold(self.fixed_held + modest * even, u64::saturating_add)
        };
        let room = self.most_of(self.lendable());
        let mut cap = self.most_on_long_path;
        while cap > even && sum_with(cap) > room {
            // Above the usual most, the steps are small: a long path needs all that is to spare.
            cap = if cap > self.most { self.most.max(cap / 8 * 7) } else { cap / 2 };
        }
        cap
    }

    /// The most that a hello may give. A peer that takes no notices never gives it back, so all such
    /// peers share half of the budget. The first gets half of that, and each later one an eighth of
    /// what is left.
    fn first_credit(&self) -> u64 {
        let left = (self.total / 2).saturating_sub(self.fixed_held);
        let share = if self.fixed_held == 0 { left / 2 } else { left / 8 };
        let free = self.free();
        share.min(self.most_of(free) / 2).max(free / SLICES)
    }

    fn even_share(&self) -> u64 {
        self.most.min(self.total / 4 / self.even_parts)
    }

    /// Three quarters of the budget. The rest is for what waits outside credit, and for the memory
    /// that messages take beyond their cost.
    fn lendable(&self) -> u64 {
        (self.total / 4 * 3).min(self.total.saturating_sub(self.outside_credit))
    }

    fn free(&self) -> u64 {
        self.lendable().saturating_sub(self.lent)
    }

    /// `room` without the eighth that is lent only in slices.
    fn most_of(&self, room: u64) -> u64 {
        room.saturating_sub(self.lendable() / 8)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn ledger() -> Ledger {
        Ledger::new(1024 * MIB, 256 * MIB, 256 * MIB)
    }

    fn join(ledger: &mut Ledger) -> u64 {
        let (id, _) = ledger.add();
        ledger.make_adjustable(id);
        id
    }

    fn want(ledger: &mut Ledger, id: u64, wanted: u64) {
        ledger.set_demand(id, Demand { wanted, ..ledger.loans[&id].demand });
    }

    /// Every peer gives back what it holds above its target.
    fn return_surplus(ledger: &mut Ledger) {
        for id in Vec::from_iter(ledger.loans.keys().copied()) {
            let Loan { held, terms, demand, .. } = ledger.loans[&id];
            let returned = demand.returned + held.saturating_sub(terms.target);
            ledger.set_demand(id, Demand { returned, ..demand });
        }
    }

    #[test]
    fn a_lone_connection_has_all_that_it_may_from_its_hello() {
        let mut ledger = ledger();
        let (id, credit) = ledger.add();
        ledger.make_adjustable(id);
        assert_eq!((credit, ledger.take_changed()), (256 * MIB, vec![]));
    }

    #[test]
    fn clients_that_come_and_go_one_at_a_time_cost_a_lasting_one_a_single_notice() {
        let mut ledger = ledger();
        let lasting = join(&mut ledger);
        for _ in 0..100 {
            let passing = join(&mut ledger);
            ledger.remove(passing);
        }
        assert_eq!(ledger.take_changed(), [lasting]);
    }

    #[test]
    fn one_busy_connection_among_a_thousand_idle_ones_gets_all_that_it_may() {
        let mut ledger = ledger();
        for _ in 0..1000 {
            join(&mut ledger);
        }
        return_surplus(&mut ledger);
        want(&mut ledger, 500, u64::MAX);
        assert_eq!(ledger.loans[&500].held, 256 * MIB);
    }

    #[test]
    fn a_long_path_gets_more_only_while_the_others_have_what_they_want() {
        let mut ledger = Ledger::new(1024 * MIB, 256 * MIB, 640 * MIB);
        let long = join(&mut ledger);
        want(&mut ledger, long, 640 * MIB);
        assert_eq!(ledger.loans[&long].held, 640 * MIB);

        let other = join(&mut ledger);
        return_surplus(&mut ledger);
        assert_eq!([long, other].map(|id| ledger.loans[&id].held), [490 * MIB, 128 * MIB]);

        want(&mut ledger, other, 256 * MIB);
        return_surplus(&mut ledger);
        assert_eq!([long, other].map(|id| ledger.loans[&id].held / MIB), [375, 256]);
    }

    #[test]
    fn busy_connections_get_equal_shares_and_a_modest_one_what_it_wants() {
        let mut ledger = ledger();
        for _ in 0..17 {
            let id = join(&mut ledger);
            want(&mut ledger, id, if id == 16 { 16 * MIB } else { 256 * MIB });
        }
        return_surplus(&mut ledger);
        assert!((0..16).all(|id| ledger.loans[&id].held == 32 * MIB));
        assert_eq!(ledger.loans[&16].held, 16 * MIB);
    }

    #[test]
    fn peers_that_never_give_credit_back_stay_within_the_budget_and_leave_some_for_the_next() {
        for adjustable in [false, true] {
            let mut ledger = ledger();
            for _ in 0..200 {
                let (id, _) = ledger.add();
                if adjustable {
                    ledger.make_adjustable(id);
                    want(&mut ledger, id, 256 * MIB);
                }
            }
            let (_, credit) = ledger.add();
            assert!(ledger.lent() <= 768 * MIB && credit > 128 << 10, "{credit} {ledger:?}");
        }
    }

    #[test]
    fn a_dozen_peers_that_take_no_notices_each_get_megabytes_and_leave_much_to_one_that_does() {
        let mut ledger = ledger();
        assert!((0..13).all(|_| ledger.add().1 > 4 * MIB));
        let id = join(&mut ledger);
        want(&mut ledger, id, u64::MAX);
        assert_eq!(ledger.loans[&id].held, 128 * MIB);
    }

    #[test]
    fn what_waits_outside_credit_is_not_lent_until_it_is_read() {
        let mut ledger = ledger();
        ledger.set_outside_credit(1024 * MIB);
        let id = join(&mut ledger);
        assert_eq!(ledger.lent(), 0);
        ledger.set_outside_credit(0);
        ledger.top_up(id);
        assert_eq!(ledger.lent(), 256 * MIB);
    }
}
