//! Who is a member and who has arrived: one implementation for the KV store and the graph store.
//!
//! Each member's nth barrier over a set of ranks meets the others' nth. When one gives up, the
//! barrier fails for those who wait and also for those yet to come, so that a late arrival never
//! counts toward the next. A rank's new holder is not told of what its last holder missed.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::sync::oneshot;

use crate::{
    Error, ErrorKind, Result,
    sync::{Watched, lock},
    text::list,
};

/// As long as PyTorch waits: members may be a whole evaluation apart.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// The ranks `0..size`.
#[derive(Debug)]
pub(crate) struct Members {
    size: u32,
    state: Mutex<State>,
    /// How many ranks have joined and then gone.
    gone: Watched<u32>,
}

/// One holding of a rank. Dropping it without `leave` counts as dying.
#[derive(Debug)]
pub(crate) struct Membership {
    members: Arc<Members>,
    rank: u32,
    ticket: u64,
    how: &'static str,
}

#[derive(Debug, Default)]
struct State {
    seats: HashMap<u32, Seat>,
    groups: BTreeMap<BTreeSet<u32>, Group>,
    tickets: u64,
}

#[derive(Debug)]
enum Seat {
    Held(u64),
    Vacated(Error),
}

#[derive(Debug, Default)]
struct Group {
    waiting: BTreeMap<u32, (u64, oneshot::Sender<Result<()>>)>,
    /// How many failed barriers each absent member has yet to arrive at, and why the last failed.
    owed: HashMap<u32, (u64, Error)>,
}

/// Fails the barrier if its arrival is dropped while it waits.
struct Arrival<'a> {
    members: &'a Members,
    ranks: BTreeSet<u32>,
    rank: u32,
    ticket: u64,
}

impl Members {
    pub(crate) fn new(size: u32) -> Arc<Self> {
        Arc::new(Self { size, state: Mutex::default(), gone: Watched::default() })
    }

    pub(crate) fn check_rank(&self, rank: u32) -> Result<()> {
        if rank >= self.size {
            return Err(Error::invalid(format!(
                "rank {rank} is not below the {} that are expected",
                self.size
            )));
        }
        Ok(())
    }

    /// Seats `rank`. Any earlier holder has died, as far as barriers are concerned. A `newcomer`
    /// knows of no earlier barrier, unlike a member that only lost its connection.
    pub(crate) fn join(self: &Arc<Self>, rank: u32, newcomer: bool) -> Result<Membership> {
        self.check_rank(rank)?;
        let mut state = lock(&self.state);
        if let Some(Seat::Held(_)) = state.seats.get(&rank) {
            state.vacate(rank, "was replaced");
        }
        let State { seats, groups, .. } = &mut *state;
        if newcomer && !seats.values().any(|seat| matches!(seat, Seat::Held(_))) {
            // The first of a new job.
            groups.values_mut().for_each(|group| group.owed.clear());
        } else if newcomer && seats.contains_key(&rank) {
            groups.values_mut().for_each(|group| drop(group.owed.remove(&rank)));
        }
        state.tickets += 1;
        let ticket = state.tickets;
        state.seats.insert(rank, Seat::Held(ticket));
        self.count_gone(&state);
        Ok(Membership { members: self.clone(), rank, ticket, how: "died or lost its connection" })
    }

    /// Waits for all of `ranks`, or all members. With a `fault`, fails the barrier for everyone.
    pub(crate) async fn arrive(
        &self,
        rank: u32,
        ranks: Option<BTreeSet<u32>>,
        timeout: Duration,
        fault: Option<Error>,
    ) -> Result<()> {
        let ranks = ranks.unwrap_or_else(|| (0..self.size).collect());
        ranks.iter().try_for_each(|&rank| self.check_rank(rank))?;
        if !ranks.contains(&rank) {
            return Err(Error::invalid(format!(
                "rank {rank} is not among the barrier's: {}",
                list(&ranks)
            )));
        }
        let (ticket, mut outcome) = lock(&self.state).enter(&ranks, rank, fault)?;
        let arrival = Arrival { members: self, ranks, rank, ticket };
        if let Ok(outcome) = tokio::time::timeout(timeout, &mut outcome).await {
            return outcome.expect("every waiter is answered");
        }
        arrival.fail(|missing| {
            let text = format!("the barrier timed out after {timeout:?}; missing: {missing}");
            Error::new(ErrorKind::TimedOut, text)
        });
        outcome.await.expect("every waiter is answered")
    }

    /// Resolves once every rank has joined and then left or died.
    pub(crate) async fn all_gone(&self) {
        self.gone.wait_for(|&gone| gone == self.size).await;
    }

    fn count_gone(&self, state: &State) {
        let gone = state.seats.values().filter(|seat| matches!(seat, Seat::Vacated(_)));
        self.gone.set(gone.count() as u32);
    }
}

impl State {
    fn enter(
        &mut self,
        ranks: &BTreeSet<u32>,
        rank: u32,
        fault: Option<Error>,
    ) -> Result<(u64, oneshot::Receiver<Result<()>>)> {
        let group = self.groups.entry(ranks.clone()).or_default();
        if let Some((count, error)) = group.owed.remove(&rank) {
            group.owed.extend((count > 1).then(|| (rank, (count - 1, error.clone()))));
            return Err(error);
        }
        // A new call can overtake the news that the last one was dropped.
        if group.waiting.contains_key(&rank) {
            group.fail(ranks, &stopped_waiting().with_rank("rank", rank));
        }
        let (answer, outcome) = oneshot::channel();
        self.tickets += 1;
        group.waiting.insert(rank, (self.tickets, answer));

        let vacancy = ranks.iter().find_map(|rank| match self.seats.get(rank) {
            Some(Seat::Vacated(error)) => Some(error.clone()),
            _ => None,
        });
        let fault = fault.map(|fault| fault.context("the barrier failed").with_rank("rank", rank));
        match vacancy.or(fault) {
            Some(error) => group.fail(ranks, &error),
            None if group.waiting.len() == ranks.len() => group.answer(&Ok(())),
            None => {}
        }
        Ok((self.tickets, outcome))
    }

    fn vacate(&mut self, rank: u32, how: &str) {
        let error =
            Error::new(ErrorKind::PeerLost, format!("the barrier failed: rank {rank} {how}"));
        let error = error.about_rank(Some(rank));
        for (ranks, group) in &mut self.groups {
            if ranks.contains(&rank) && !group.waiting.is_empty() {
                group.fail(ranks, &error);
            }
        }
        self.seats.insert(rank, Seat::Vacated(error));
    }
}

impl Group {
    fn missing<'a>(&self, ranks: &'a BTreeSet<u32>) -> Vec<&'a u32> {
        ranks.iter().filter(|rank| !self.waiting.contains_key(rank)).collect()
    }

    /// Fails those who wait now, and the others when they come.
    fn fail(&mut self, ranks: &BTreeSet<u32>, error: &Error) {
        for &rank in self.missing(ranks) {
            let count = self.owed.get(&rank).map_or(0, |(count, _)| *count);
            self.owed.insert(rank, (count + 1, error.clone()));
        }
        self.answer(&Err(error.clone()));
    }

    fn answer(&mut self, outcome: &Result<()>) {
        for (_, answer) in std::mem::take(&mut self.waiting).into_values() {
            let _ = answer.send(outcome.clone());
        }
    }
}

impl Arrival<'_> {
    /// Does nothing if the barrier has been decided. `why` is given the ranks that are missing.
    fn fail(&self, why: impl FnOnce(String) -> Error) {
        let groups = &mut lock(&self.members.state).groups;
        let Some(group) = groups.get_mut(&self.ranks) else { return };
        if group.waiting.get(&self.rank).is_some_and(|(ticket, _)| *ticket == self.ticket) {
            let error = why(list(group.missing(&self.ranks))).with_rank("rank", self.rank);
            group.fail(&self.ranks, &error);
        }
        if group.waiting.is_empty() && group.owed.is_empty() {
            groups.remove(&self.ranks);
        }
    }
}

impl Drop for Arrival<'_> {
    fn drop(&mut self) {
        self.fail(|_| stopped_waiting());
    }
}

fn stopped_waiting() -> Error {
    Error::new(ErrorKind::Aborted, "the barrier failed, as this member stopped waiting")
}

impl Membership {
    pub(crate) fn leave(mut self) {
        self.how = "has left";
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let mut state = lock(&self.members.state);
        if matches!(state.seats.get(&self.rank), Some(Seat::Held(ticket)) if *ticket == self.ticket)
        {
            state.vacate(self.rank, self.how);
            self.members.count_gone(&state);
        }
    }
}
