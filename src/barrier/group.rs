//! The barriers of one set of ranks.

use std::collections::{BTreeMap, BTreeSet};

use tokio::sync::oneshot;

use crate::{Error, Result};

/// The barrier that is being filled, and the members that are behind it.
#[derive(Debug, Default)]
pub(super) struct Group {
    /// Those that have arrived, each with the ticket of its arrival.
    waiting: BTreeMap<u32, (u64, oneshot::Sender<Result<()>>)>,
    /// How many failed barriers each absent member has yet to arrive at, and why the last failed.
    behind: BTreeMap<u32, (u64, Error)>,
}

impl Group {
    /// If `rank` is behind, counts its arrival at a barrier that has failed, and returns why.
    pub(super) fn catch_up(&mut self, rank: u32) -> Option<Error> {
        let (count, error) = self.behind.remove(&rank)?;
        if count > 1 {
            self.behind.insert(rank, (count - 1, error.clone()));
        }
        Some(error)
    }

    pub(super) fn add_waiter(&mut self, rank: u32, ticket: u64) -> oneshot::Receiver<Result<()>> {
        let (answer, outcome) = oneshot::channel();
        self.waiting.insert(rank, (ticket, answer));
        outcome
    }

    /// The ticket with which `rank` waits, if it does.
    pub(super) fn ticket_of(&self, rank: u32) -> Option<u64> {
        self.waiting.get(&rank).map(|(ticket, _)| *ticket)
    }

    pub(super) fn waiters(&self) -> usize {
        self.waiting.len()
    }

    pub(super) fn missing(&self, ranks: &BTreeSet<u32>) -> Vec<u32> {
        ranks.iter().copied().filter(|rank| !self.waiting.contains_key(rank)).collect()
    }

    pub(super) fn pass(&mut self) {
        self.answer(&Ok(()));
    }

    /// Fails those who wait now, and the others of `ranks` when they come.
    pub(super) fn fail(&mut self, ranks: &BTreeSet<u32>, error: &Error) {
        for rank in self.missing(ranks) {
            let count = self.behind.get(&rank).map_or(0, |(count, _)| *count);
            self.behind.insert(rank, (count + 1, error.clone()));
        }
        self.answer(&Err(error.clone()));
    }

    /// The holder of `rank` will call no more, and the next knows of no earlier barrier.
    pub(super) fn forget(&mut self, rank: u32) {
        self.behind.remove(&rank);
    }

    /// Forgets the failed barriers that none of `members` has been through. Whoever was at them has
    /// gone, so they put nobody out of step.
    pub(super) fn forget_unwitnessed(&mut self, members: impl Iterator<Item = u32>) {
        let behind = |rank| self.behind.get(&rank).map_or(0, |(count, _)| *count);
        let unwitnessed = members.map(behind).min().unwrap_or(u64::MAX);
        self.behind.retain(|_, (count, _)| {
            *count = count.saturating_sub(unwitnessed);
            *count > 0
        });
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.behind.is_empty()
    }

    fn answer(&mut self, outcome: &Result<()>) {
        for (_, answer) in std::mem::take(&mut self.waiting).into_values() {
            let _ = answer.send(outcome.clone());
        }
    }
}
