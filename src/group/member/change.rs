//! When a member that has stopped leads a ballot, and when it gives up. Agreement is safe whatever
//! these times are. They only make it quick, and keep it from leaving out members that are well.

use std::time::Duration;

use tokio::time::Instant;

use super::peers::Peers;
use crate::group::{
    agreement::{Agreement, Ballot, Member, MemberId},
    request::Ending,
};

/// When a link comes back, others may be about to: a dial is repeated each second.
const LINKS_SETTLE: Duration = Duration::from_millis(1500);

/// A ballot takes three round trips, and these make a *step* that is twice as long, plus a margin
/// for a busy host.
const ROUND_TRIPS_PER_STEP: u32 = 6;
const STEP_MARGIN: Duration = Duration::from_millis(500);

/// With a quorum, a change is given this many times the patience that it has without one.
const PATIENCE_WITH_QUORUM: u32 = 4;

pub(super) struct Change {
    began: Instant,
    last_new_link: Option<Instant>,
    /// Since when nothing has stood in the way of a ballot.
    ready_since: Option<Instant>,
    /// The highest ballot so far, and when it was first heard of.
    last_ballot: Option<(Ballot, Instant)>,
}

impl Change {
    pub(super) fn new(now: Instant) -> Self {
        Self { began: now, last_new_link: None, ready_since: None, last_ballot: None }
    }

    pub(super) fn note_new_link(&mut self, now: Instant) {
        self.last_new_link = Some(now);
    }

    /// Fails once the change has taken too long.
    pub(super) fn check_patience(
        &self,
        agreement: &Agreement,
        is_present: impl Fn(MemberId) -> bool,
        patience: Duration,
        now: Instant,
    ) -> Result<(), Ending> {
        let view = agreement.view();
        let has_quorum = view.is_quorum(&is_present);
        let limit = if has_quorum { patience * PATIENCE_WITH_QUORUM } else { patience };
        if now < self.began + limit {
            return Ok(());
        }
        Err(Ending::evicted(&match has_quorum {
            true => format!("the members could not agree on who is left within {limit:?}"),
            false => {
                let missing = view.name_members(|id| !is_present(id));
                format!("there has been no quorum for {limit:?}, for want of {missing}")
            }
        }))
    }

    /// The first member that this one can reach leads at once, and the others a step apart.
    pub(super) fn is_turn_to_lead(
        &mut self,
        me: MemberId,
        agreement: &Agreement,
        peers: &Peers,
        round_trip: Duration,
        now: Instant,
    ) -> bool {
        let ballot = agreement.ballot();
        if ballot > self.last_ballot.map(|(last, _)| last).unwrap_or_default() {
            self.last_ballot = Some((ballot, now));
        }
        let step = round_trip * ROUND_TRIPS_PER_STEP + STEP_MARGIN;
        if !self.is_ready(me, agreement, peers, step, now) {
            self.ready_since = None;
            return false;
        }
        let earlier = agreement.view().members.iter().take_while(|member| member.id != me);
        let turn = earlier.filter(|member| peers.is_linked(member.id)).count() as u32;
        let mut due = *self.ready_since.get_or_insert(now) + step * turn;
        if let Some((ballot, heard)) = self.last_ballot {
            // Each round waits longer, so two leaders cannot outbid each other for ever.
            due = due.max(heard + step * turn.saturating_add(ballot.round));
        }
        now >= due
    }

    fn is_ready(
        &self,
        me: MemberId,
        agreement: &Agreement,
        peers: &Peers,
        step: Duration,
        now: Instant,
    ) -> bool {
        let (view, reports) = (agreement.view(), agreement.reports());
        let is_present = |id| id == me || peers.is_linked(id);
        let all_are_present = view.members.iter().all(|member| is_present(member.id));
        let links_may_return = self.last_new_link.is_some_and(|time| now < time + LINKS_SETTLE);
        // One that others have lost and that has not reported by now is not worth a liveness timeout.
        let is_given_up = |id| {
            now >= self.began + 2 * step
                && reports.values().any(|report| report.unreachable.contains(&id))
        };
        let is_awaited = |id| is_present(id) && !reports.contains_key(&id) && !is_given_up(id);
        view.is_quorum(|id| is_present(id) && reports.contains_key(&id))
            && !leaves_it_to_a_holder(me, agreement, is_present)
            && (all_are_present || !links_may_return)
            && !view.members.iter().any(|member| is_awaited(member.id))
    }
}

/// A witness, or a newcomer that lacks the state, does not lead while anyone reaches a member that
/// holds it. Its own broken link could otherwise cost the group that member, and so its state.
fn leaves_it_to_a_holder(
    me: MemberId,
    agreement: &Agreement,
    is_present: impl Fn(MemberId) -> bool,
) -> bool {
    let (view, reports) = (agreement.view(), agreement.reports());
    let holds = |member: &&Member| {
        let have = reports.get(&member.id).map_or(agreement.counted(), |report| report.have);
        member.holds_state_at(have.saturating_add(1))
    };
    let is_reached = |holder: &Member| {
        let mut current = reports.iter().filter(|(id, _)| is_present(**id));
        current.any(|(_, report)| !report.unreachable.contains(&holder.id))
    };
    let mut holders = view.members.iter().filter(holds);
    !holders.clone().any(|holder| holder.id == me) && holders.any(is_reached)
}
