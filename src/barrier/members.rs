//! The members of a store, and their arrivals at barriers.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::sync::{Notify, oneshot};

use super::{
    group::Group,
    numbers::{Among, CallNumber, Counted},
};
use crate::{Error, ErrorKind, Result, Role, ranks::check_rank, sync::lock, text::list};

/// The ranks `0..size`.
#[derive(Debug)]
pub(crate) struct Members {
    size: u32,
    state: Mutex<State>,
    departure: Notify,
}

/// One holding of a rank. Dropping it without `leave` counts as dying.
#[derive(Debug)]
pub(crate) struct Membership {
    members: Arc<Members>,
    rank: u32,
    ticket: u64,
    departure: Presence,
}

/// One member's call.
pub(crate) struct Arrival {
    pub(crate) rank: u32,
    pub(crate) among: Among,
    /// `None` from a member of the first release.
    pub(crate) number: Option<CallNumber>,
    pub(crate) timeout: Duration,
    /// Fails the barrier for everyone.
    pub(crate) fault: Option<Error>,
}

#[derive(Debug, Default)]
struct State {
    /// Each rank that has ever joined.
    members: BTreeMap<u32, Member>,
    groups: BTreeMap<BTreeSet<u32>, Group>,
    /// Tells one joining, or one arrival, from the next.
    tickets: u64,
}

#[derive(Debug)]
struct Member {
    presence: Presence,
    /// Whether it has taken another's place and has not yet been to a barrier.
    is_new: bool,
    counted: Counted,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Presence {
    Joined {
        ticket: u64,
    },
    /// It may come back, and go on counting where it was.
    Lost,
    Left,
}

/// Fails the barrier if it is dropped while its arrival waits.
struct Waiter<'a> {
    members: &'a Members,
    ranks: BTreeSet<u32>,
    rank: u32,
    ticket: u64,
}

impl Members {
    pub(crate) fn new(size: u32) -> Arc<Self> {
        Arc::new(Self { size, state: Mutex::default(), departure: Notify::new() })
    }

    /// Makes `rank`, which was granted by [`Ranks`](crate::ranks::Ranks), a member. A `newcomer`
    /// knows of no earlier barrier, unlike a member that only lost its connection.
    pub(crate) fn join(self: &Arc<Self>, rank: u32, newcomer: bool) -> Membership {
        let mut state = lock(&self.state);
        // After a whole job has left, the next one's ranks are waited for as the first one's were.
        let left = state.members.values().filter(|member| member.presence == Presence::Left);
        if newcomer && left.count() == self.size as usize {
            state.members.clear();
            state.groups.clear();
        }
        state.tickets += 1;
        let ticket = state.tickets;
        let presence = Presence::Joined { ticket };
        // This matters only if the last holder has not been seen to go.
        state.fail_waiters(rank, "was replaced");
        match state.members.get_mut(&rank) {
            Some(member) if !newcomer => member.presence = presence,
            earlier => {
                let is_new = earlier.is_some();
                state
                    .members
                    .insert(rank, Member { presence, is_new, counted: Counted::default() });
                if is_new {
                    state.forget(rank);
                }
            }
        }
        Membership { members: self.clone(), rank, ticket, departure: Presence::Lost }
    }

    /// Waits for the other members of the arrival's barrier.
    pub(crate) async fn arrive(&self, arrival: Arrival) -> Result<()> {
        let timeout = arrival.timeout;
        let (waiter, mut outcome) = self.count(arrival)?;
        if let Ok(outcome) = tokio::time::timeout(timeout, &mut outcome).await {
            return outcome.expect("every waiter is answered");
        }
        waiter.fail(|missing| {
            let text = format!("the barrier timed out after {timeout:?}; missing: {missing}");
            Error::new(ErrorKind::TimedOut, text)
        });
        outcome.await.expect("every waiter is answered")
    }

    /// Resolves once every rank has joined and then left or died.
    pub(crate) async fn all_gone(&self) {
        loop {
            // Made before the members are counted, so that no departure falls in between.
            let departure = self.departure.notified();
            if lock(&self.state).count_gone() == self.size as usize {
                return;
            }
            departure.await;
        }
    }

    /// Counts the calls that the member's numbers show to be lost, and then `arrival`.
    fn count(&self, arrival: Arrival) -> Result<(Waiter<'_>, oneshot::Receiver<Result<()>>)> {
        let Arrival { rank, among, number, fault, .. } = arrival;
        let mut state = lock(&self.state);
        let member = state.members.get_mut(&rank);
        let member = member.ok_or_else(|| Error::invalid(format!("rank {rank} has not joined")))?;
        member.is_new = false;
        let lost = number.map_or(Some(Vec::new()), |number| member.counted.count(number));
        let lost = lost.ok_or_else(|| stopped_waiting().with_rank(Role::Member, rank))?;
        for ranks in lost.into_iter().filter_map(|among| self.resolve(among, rank).ok()) {
            let fault =
                Error::new(ErrorKind::Aborted, "this member's call did not reach the server");
            let _ = state.enter(&ranks, rank, Some(fault));
        }
        let ranks = self.resolve(among, rank)?;
        let (ticket, outcome) = state.enter(&ranks, rank, fault)?;
        Ok((Waiter { members: self, ranks, rank, ticket }, outcome))
    }

    /// The ranks of a barrier that `rank` has called.
    fn resolve(&self, among: Among, rank: u32) -> Result<BTreeSet<u32>> {
        let ranks = among.unwrap_or_else(|| (0..self.size).collect());
        ranks.iter().try_for_each(|&rank| check_rank(rank, self.size))?;
        if !ranks.contains(&rank) {
            let text = format!("rank {rank} is not among the barrier's: {}", list(&ranks));
            return Err(Error::invalid(text));
        }
        Ok(ranks)
    }
}

impl State {
    /// Counts an arrival. Returns its ticket and its outcome, unless its barrier has failed already.
    fn enter(
        &mut self,
        ranks: &BTreeSet<u32>,
        rank: u32,
        fault: Option<Error>,
    ) -> Result<(u64, oneshot::Receiver<Result<()>>)> {
        let absence = ranks
            .iter()
            .find_map(|&rank| Some(departed(rank, self.members.get(&rank)?.presence.departure()?)));
        self.tickets += 1;
        let ticket = self.tickets;
        self.change_group(ranks, |group| {
            if let Some(error) = group.catch_up(rank) {
                return Err(error);
            }
            // A new call can overtake the news that the last one was dropped.
            if group.ticket_of(rank).is_some() {
                group.fail(ranks, &stopped_waiting().with_rank(Role::Member, rank));
            }
            let outcome = group.add_waiter(rank, ticket);
            let fault = fault
                .map(|fault| fault.context("the barrier failed").with_rank(Role::Member, rank));
            match absence.or(fault) {
                Some(error) => group.fail(ranks, &error),
                None if group.waiters() == ranks.len() => group.pass(),
                None => {}
            }
            Ok((ticket, outcome))
        })
    }

    /// Changes the group of `ranks`, and keeps it only if it has something to remember.
    fn change_group<T>(
        &mut self,
        ranks: &BTreeSet<u32>,
        change: impl FnOnce(&mut Group) -> T,
    ) -> T {
        let mut entry =
            self.groups.remove_entry(ranks).unwrap_or_else(|| (ranks.clone(), Group::default()));
        let result = change(&mut entry.1);
        if entry.1.waiters() == 0 {
            for &rank in ranks.iter().filter(|rank| self.presence(**rank) == Some(Presence::Left)) {
                entry.1.forget(rank);
            }
        }
        if !entry.1.is_empty() {
            self.groups.insert(entry.0, entry.1);
        }
        result
    }

    /// Fails each barrier that includes `rank` and that somebody waits at.
    fn fail_waiters(&mut self, rank: u32, how: &str) {
        if matches!(self.presence(rank), Some(Presence::Joined { .. })) {
            for (ranks, group) in &mut self.groups {
                if ranks.contains(&rank) && group.waiters() > 0 {
                    group.fail(ranks, &departed(rank, how));
                }
            }
        }
    }

    /// Forgets the barriers of the last holder of `rank`, which has left or been replaced.
    fn forget(&mut self, rank: u32) {
        let members = &self.members;
        // One that has yet to join will start at the first barrier, so it counts too.
        let keeps_count = |rank: &u32| {
            members
                .get(rank)
                .is_none_or(|member| !member.is_new && member.presence != Presence::Left)
        };
        self.groups.retain(|ranks, group| {
            if ranks.contains(&rank) {
                group.forget(rank);
                group.forget_unwitnessed(ranks.iter().copied().filter(keeps_count));
            }
            !group.is_empty()
        });
    }

    fn presence(&self, rank: u32) -> Option<Presence> {
        self.members.get(&rank).map(|member| member.presence)
    }

    fn count_gone(&self) -> usize {
        self.members.values().filter(|member| member.presence.departure().is_some()).count()
    }
}

impl Presence {
    /// How the member went, if it has.
    fn departure(self) -> Option<&'static str> {
        match self {
            Self::Joined { .. } => None,
            Self::Lost => Some("died or lost its connection"),
            Self::Left => Some("has left"),
        }
    }
}

impl Waiter<'_> {
    /// Does nothing if the barrier has been decided. `why` is given the ranks that are missing.
    fn fail(&self, why: impl FnOnce(String) -> Error) {
        lock(&self.members.state).change_group(&self.ranks, |group| {
            if group.ticket_of(self.rank) == Some(self.ticket) {
                let error =
                    why(list(group.missing(&self.ranks))).with_rank(Role::Member, self.rank);
                group.fail(&self.ranks, &error);
            }
        });
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.fail(|_| stopped_waiting());
    }
}

impl Membership {
    pub(crate) fn leave(mut self) {
        self.departure = Presence::Left;
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let mut state = lock(&self.members.state);
        if state.presence(self.rank) != Some(Presence::Joined { ticket: self.ticket }) {
            return;
        }
        state.fail_waiters(self.rank, self.departure.departure().expect("it is Lost or Left"));
        state.members.get_mut(&self.rank).expect("it has joined").presence = self.departure;
        if self.departure == Presence::Left {
            state.forget(self.rank);
        }
        drop(state);
        self.members.departure.notify_waiters();
    }
}

fn stopped_waiting() -> Error {
    Error::new(ErrorKind::Aborted, "the barrier failed, as this member stopped waiting")
}

fn departed(rank: u32, how: &str) -> Error {
    Error::new(ErrorKind::PeerLost, format!("the barrier failed: rank {rank} {how}"))
        .about(Role::Member, rank)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A call that gives up after a second.
    async fn arrive(members: &Members, rank: u32, among: &[u32]) -> Result<()> {
        let among = Some(among.iter().copied().collect());
        let timeout = Duration::from_secs(1);
        members.arrive(Arrival { rank, among, number: None, timeout, fault: None }).await
    }

    #[tokio::test(start_paused = true)]
    async fn barriers_that_failed_for_a_member_that_has_left_are_not_remembered() {
        let members = Members::new(50);
        let _lasting = members.join(0, true);
        for rank in 1..50 {
            let passing = members.join(rank, true);
            arrive(&members, 0, &[0, rank]).await.unwrap_err();
            passing.leave();
            arrive(&members, 0, &[0, rank]).await.unwrap_err();
        }
        assert!(lock(&members.state).groups.is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn the_first_rank_of_the_next_job_waits_for_its_others() {
        let members = Members::new(2);
        for member in [members.join(0, true), members.join(1, true)] {
            member.leave();
        }
        let _first = members.join(0, true);
        let late = async {
            tokio::task::yield_now().await;
            let _second = members.join(1, true);
            arrive(&members, 1, &[0, 1]).await
        };
        tokio::try_join!(arrive(&members, 0, &[0, 1]), late).unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn a_late_member_misses_the_barriers_of_one_that_comes_back_and_not_of_one_replaced() {
        for replaced in [false, true] {
            let members = Members::new(2);
            let early = members.join(0, true);
            arrive(&members, 0, &[0, 1]).await.unwrap_err();
            drop(early);
            let _both = (members.join(1, true), members.join(0, replaced));
            if !replaced {
                arrive(&members, 1, &[0, 1]).await.unwrap_err();
            }
            tokio::try_join!(arrive(&members, 0, &[0, 1]), arrive(&members, 1, &[0, 1])).unwrap();
        }
    }
}
