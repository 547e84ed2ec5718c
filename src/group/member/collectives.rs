//! A member's collective operations: their numbers, when each starts, and when each is answered.
//!
//! The members' calls are matched by their order. A call lasts through changes of view, and has one
//! [`Attempt`] in each.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::{
    attempt::{Attempt, Context, SMALL_BYTES, Stage},
    credit::{self, Credit},
    lineup::Lineup,
    peers::{Load, Peers},
    state::StateHash,
};
use crate::{
    Error, ErrorKind, Result, Role, Tensor,
    group::{
        agreement::{GivenUp, MemberId, View, name_ranks},
        data::{Finished, Part, Plan},
        protocol::{Packet, Parcel},
        request::{Collective, Done},
        signature::{Call, Kind, Signature},
    },
};

/// How many operations may run at once. It bounds what a peer sends for calls yet to be made here.
const MAX_RUNNING: u64 = 256;

/// How many chunks are combined or hashed before the links are served again.
const CHUNKS_PER_TURN: usize = 8;

/// An operation that runs again waits at least this long, for the others to enter the view and call
/// again. It is several round trips of the longest link.
const LEAST_WAIT_IN_A_NEW_VIEW: Duration = Duration::from_secs(2);

pub(super) struct Collectives {
    is_elastic: bool,
    /// The number of this member's last call, and the calls that have no answer yet.
    called: u64,
    pending: BTreeMap<u64, Pending>,
    given_up: BTreeMap<u64, String>,
    run: Run,
}

struct Pending {
    request: Collective,
    /// Set while it waits for the others' calls, or for the group to reach its minimum size.
    deadline: Option<Instant>,
    state_hash: Option<StateHash>,
}

/// What lasts for one view. Each count passes over the operations that were given up.
struct Run {
    lineup: Lineup,
    attempts: BTreeMap<u64, Attempt>,
    credit: Credit,
    /// Up to which operation this member has sent its call; has all calls; and has the result.
    started: u64,
    compared: u64,
    had: u64,
    /// The rates in the calls of operation `compared`, which set the shares of the next. So all
    /// members know the same shares, and need not wait for each other's calls to begin.
    rates: Option<Vec<u64>>,
}

impl Collectives {
    pub(super) fn new(view: &View, lineup: Lineup, is_elastic: bool) -> Self {
        let mut collectives = Self {
            is_elastic,
            called: view.cut,
            pending: BTreeMap::new(),
            given_up: BTreeMap::new(),
            run: Run::new(lineup, view.cut),
        };
        collectives.give_up(view);
        collectives
    }

    pub(super) fn lineup(&self) -> &Lineup {
        &self.run.lineup
    }

    pub(super) fn call(&mut self, request: Collective) {
        self.called += 1;
        self.pending.insert(self.called, Pending { request, deadline: None, state_hash: None });
        self.answer_given_up();
    }

    /// Answers the operations up to the cut of `view`, and has later ones run again.
    pub(super) fn enter(&mut self, view: &View, lineup: Lineup) -> Result<()> {
        if view.cut > self.run.had {
            return Err(Error::protocol("a view counts an operation that this member lacks"));
        }
        self.answer_up_to(view.cut);
        self.run = Run::new(lineup, view.cut);
        self.give_up(view);
        Ok(())
    }

    /// This member holds the whole result of every operation up to this one.
    pub(super) fn had(&self) -> u64 {
        self.run.had
    }

    /// Answers every operation up to `last` that is over. Returns whether there was any.
    pub(super) fn answer_up_to(&mut self, last: u64) -> bool {
        let Run { attempts, lineup, credit, .. } = &mut self.run;
        let over = attempts.range(..=last).filter(|(_, next)| matches!(next.stage, Stage::Over(_)));
        let over: Vec<_> = over.map(|(&op, _)| op).collect();
        for op in &over {
            let mut attempt = attempts.remove(op).expect("it was just found");
            attempt.discard_parts(credit);
            if let (Stage::Over(result), Some(pending)) = (attempt.stage, self.pending.remove(op)) {
                let done = result.map(|finished| count(*op, finished, lineup));
                pending.request.caller.answer(Some(lineup.roster()), done);
            }
        }
        !over.is_empty()
    }

    /// Starts what is due, and combines some chunks. Returns whether anything changed.
    pub(super) fn advance(&mut self, now: Instant, rate: u64, peers: &mut Peers) -> Result<bool> {
        let mut changed = self.start_due(now, rate, peers)?;
        let Run { attempts, lineup, credit, started, compared, had, rates } = &mut self.run;
        let mut budget = CHUNKS_PER_TURN;
        for (&op, attempt) in attempts.range_mut(..=*started) {
            let pending = self.pending.get_mut(&op).expect("a started attempt has its call");
            if matches!(attempt.stage, Stage::Calling) {
                let is_elastic = self.is_elastic;
                let context = Context { op, request: &pending.request, lineup, is_elastic };
                let is_next = next_after(*compared, &self.given_up) == op;
                attempt.plan(&context, rates.as_deref().filter(|_| is_next))?;
                if is_next && let Some(own_rates) = attempt.rates() {
                    // The first operation of a view has only its own calls to go by.
                    attempt.plan(&context, Some(&own_rates))?;
                    attempt.compare_calls(&context)?;
                    *rates = Some(own_rates);
                    *compared = op;
                    changed = true;
                }
            }
            changed |= attempt.advance(credit, &mut budget)?;
            if matches!(attempt.stage, Stage::Moving | Stage::Over(_)) {
                pending.deadline = None;
            }
            if matches!(attempt.stage, Stage::Over(_)) && op == *had + 1 {
                *had = next_after(op, &self.given_up) - 1;
            }
        }
        Ok(changed)
    }

    /// The signature of the sync at which all members wait, if they do, and how many of them have
    /// been admitted at it.
    pub(super) fn admitting(&self) -> Option<(&Signature, usize)> {
        let (&op, pending) = self.pending.first_key_value()?;
        let is_admitting = matches!(self.run.attempts.get(&op)?.stage, Stage::Admitting(_));
        is_admitting.then(|| (&pending.request.signature, self.run.lineup.newcomers(op).len()))
    }

    /// Lets that sync go on with the members that it has.
    pub(super) fn close_admission(&mut self) -> Result<()> {
        let Some((&op, Pending { request, .. })) = self.pending.first_key_value() else {
            return Ok(());
        };
        let context =
            Context { op, request, lineup: &self.run.lineup, is_elastic: self.is_elastic };
        self.run.attempts.get_mut(&op).map_or(Ok(()), |attempt| attempt.copy_state(&context))
    }

    /// Whether a member that wants to leave must wait: a caller does, or the others count on it.
    pub(super) fn is_busy(&self) -> bool {
        self.is_moving() || self.pending.values().any(|call| call.request.caller.is_waiting())
    }

    /// Whether some operation that all have called is not yet answered.
    pub(super) fn is_moving(&self) -> bool {
        let mut attempts = self.run.attempts.values();
        attempts.any(|attempt| matches!(attempt.stage, Stage::Moving | Stage::Over(_)))
    }

    /// An all-reduce that keeps the links busy in both directions, if one is under way.
    pub(super) fn measurable(&self) -> Option<u64> {
        let (&op, _) = self.running().find(|(op, attempt)| {
            let request = &self.pending[op].request;
            matches!((&attempt.stage, request.signature.kind), (Stage::Moving, Kind::AllReduce(_)))
                && Plan::has_shares(self.run.lineup.len(), &request.source.flattened)
        })?;
        Some(op)
    }

    /// Fails if an operation cannot do without a member that has left a fixed group.
    pub(super) fn check_not_needed(&self, place: usize) -> Result<()> {
        let Some((op, _)) = self.running().find(|(_, attempt)| attempt.needs(place)) else {
            return Ok(());
        };
        let kind = self.pending[op].request.signature.kind;
        let text = format!("it left the group without finishing operation {op}, {kind}");
        Err(Error::new(ErrorKind::Closed, text)
            .with_rank(Role::Member, self.run.lineup.ranks[place]))
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.running().filter_map(|(op, _)| self.pending[op].deadline).min()
    }

    /// The operations whose deadlines have passed, each with an error that says who is late.
    pub(super) fn overdue(&self, now: Instant, min_size: usize) -> Vec<(u64, Error)> {
        let lineup = &self.run.lineup;
        let overdue = self.running().filter_map(|(&op, attempt)| {
            let Pending { request, deadline, .. } = &self.pending[&op];
            deadline.filter(|&deadline| deadline <= now)?;
            let late: Vec<_> = attempt.missing().map(|place| lineup.ranks[place]).collect();
            let cause = match late.first() {
                Some(_) => format!("{} did not call it", name_ranks(late.iter().copied())),
                None => {
                    format!("the group has {} of its minimum of {min_size} members", lineup.len())
                }
            };
            let text = format!(
                "rank {} waited {:?} at operation {op}, {}: {cause}",
                lineup.ranks[lineup.me], request.caller.timeout, request.signature.kind
            );
            let error = Error::new(ErrorKind::TimedOut, text);
            Some((op, late.first().map_or(error.clone(), |&rank| error.about(Role::Member, rank))))
        });
        overdue.collect()
    }

    fn running(&self) -> impl Iterator<Item = (&u64, &Attempt)> {
        self.run.attempts.range(..=self.run.started)
    }

    /// Sends the calls of the operations that may start, in order.
    fn start_due(&mut self, now: Instant, rate: u64, peers: &mut Peers) -> Result<bool> {
        let mut changed = false;
        while let op = next_after(self.run.started, &self.given_up)
            && self.may_start(op)
        {
            changed = true;
            let Run { lineup, attempts, started, .. } = &mut self.run;
            let Pending { request, deadline, state_hash } =
                self.pending.get_mut(&op).expect("it may start");
            let mut hash = None;
            let is_wanted = request.checks_state || !lineup.newcomers(op).is_empty();
            if is_wanted && lineup.members[lineup.me].holds_state_at(op) {
                let hashing = state_hash.get_or_insert_with(|| StateHash::new(&request.source));
                hash = hashing.advance(&request.source, CHUNKS_PER_TURN)?;
                if hash.is_none() {
                    break;
                }
            }
            let context = Context { op, request, lineup, is_elastic: self.is_elastic };
            for (place, member) in lineup.members.iter().enumerate() {
                let call = context.call_for(place, rate, hash);
                if place == lineup.me {
                    let attempt = attempts.entry(op).or_insert_with(|| Attempt::new(lineup.len()));
                    attempt.take_call(place, call)?;
                } else {
                    peers.send(member.id, Packet::Call { view: lineup.view, op, call });
                }
            }
            let kept = deadline.map(|deadline| deadline.max(now + LEAST_WAIT_IN_A_NEW_VIEW));
            *deadline = Some(kept.unwrap_or(now + request.caller.timeout));
            *started = op;
        }
        Ok(changed)
    }

    /// A sync runs alone, so that a newcomer starts from a state that no operation is changing. An
    /// operation with error feedback needs what the last one with the same feedback has lost.
    fn may_start(&self, op: u64) -> bool {
        let Some(Pending { request, .. }) = self.pending.get(&op) else { return false };
        self.pending.range(..op).all(|(&earlier, Pending { request: before, .. })| {
            let feedbacks = request.feedback.as_ref().zip(before.feedback.as_ref());
            op - earlier < MAX_RUNNING
                && request.signature.kind != Kind::Sync
                && before.signature.kind != Kind::Sync
                && !feedbacks.is_some_and(|(ours, theirs)| ours.is_same(theirs))
        })
    }

    fn give_up(&mut self, view: &View) {
        self.given_up.retain(|&op, _| op > view.cut.min(self.called));
        self.given_up
            .extend(view.given_up.iter().map(|GivenUp { op, reason }| (*op, reason.clone())));
        self.run.had = next_after(view.cut, &self.given_up) - 1;
        self.answer_given_up();
    }

    fn answer_given_up(&mut self) {
        for (op, reason) in &self.given_up {
            if let Some(Pending { request, .. }) = self.pending.remove(op) {
                // With no ranks, since a late caller may be in a later view than the others were.
                request.caller.answer(None, Err(Error::new(ErrorKind::TimedOut, reason)));
            }
        }
    }
}

/// Packets.
impl Collectives {
    pub(super) fn take_call(&mut self, from: usize, op: u64, call: Call) -> Result<()> {
        self.attempt(op)?.map_or(Ok(()), |attempt| attempt.take_call(from, call))
    }

    pub(super) fn take_part(
        &mut self,
        from: usize,
        op: u64,
        charged: bool,
        payload: Tensor,
    ) -> Result<()> {
        let mut cost = 0;
        if charged {
            cost = credit::cost(&payload);
            self.run.credit.hold(from, cost)?;
        }
        match self.attempt(op)? {
            Some(attempt) => attempt.take_part(from, Part { payload, cost })?,
            None => self.run.credit.note_used(from, cost),
        }
        Ok(())
    }

    pub(super) fn take_result(&mut self, from: usize, op: u64, payload: Tensor) -> Result<()> {
        self.attempt(op)?.map_or(Ok(()), |attempt| attempt.take_result(from, payload))
    }

    pub(super) fn take_credit(&mut self, from: usize, bytes: u64) {
        self.run.credit.regain(from, bytes);
    }

    /// The next chunk or credit for the member `to`: those of small operations, and then the oldest
    /// operation's. Parts go before results, so that no link is idle while the last parts arrive.
    ///
    /// A link that is crowded gets nothing while it is ahead of the others.
    pub(super) fn next_parcel(&mut self, to: MemberId, load: Load) -> Result<Option<Parcel>> {
        let Run { lineup, attempts, credit, started, .. } = &mut self.run;
        let view = lineup.view;
        let is_crowded = load == Load::Crowded;
        let shares_memory = load == Load::SameHost;
        let Some(to) = lineup.place_of(to) else { return Ok(None) };
        if let Some(bytes) = credit.take_refund(to) {
            return Ok(Some((Packet::Credit { view, bytes }, None)));
        }
        for charged in [false, true] {
            let mut may_send_parts = !charged || credit.may_send(to);
            for (&op, attempt) in attempts.range_mut(..=*started) {
                let is_large = self.pending[&op].request.source.flattened.byte_len() > SMALL_BYTES;
                if is_large != charged {
                    continue;
                }
                let Some(exchange) = &mut attempt.exchange else {
                    // Were later parts to use up the credit, this one's might never get through.
                    may_send_parts &= !charged || matches!(attempt.stage, Stage::Over(_));
                    continue;
                };
                // A member that is not sent parts because of an earlier operation is waited for in
                // vain, but only until that one is planned.
                if charged && is_crowded && exchange.is_ahead(to, |other| credit.may_send(other)) {
                    return Ok(None);
                }
                if may_send_parts && let Some(payload) = exchange.next_part(to, shares_memory)? {
                    credit.spend(to, if charged { credit::cost(&payload) } else { 0 });
                    return Ok(Some((Packet::Part { view, op, charged }, Some(payload))));
                }
                if let Some(payload) = exchange.next_result(to) {
                    return Ok(Some((Packet::Result { view, op }, Some(payload))));
                }
            }
        }
        Ok(None)
    }

    /// The attempt that a peer's packet is for, unless this member is done with that operation.
    fn attempt(&mut self, op: u64) -> Result<Option<&mut Attempt>> {
        let Run { lineup, attempts, started, .. } = &mut self.run;
        if op <= *started || self.given_up.contains_key(&op) {
            return Ok(attempts.get_mut(&op));
        }
        if op - *started > MAX_RUNNING + self.given_up.len() as u64 {
            return Err(Error::protocol("it runs too many operations at once"));
        }
        Ok(Some(attempts.entry(op).or_insert_with(|| Attempt::new(lineup.len()))))
    }
}

impl Run {
    fn new(lineup: Lineup, cut: u64) -> Self {
        Self {
            attempts: BTreeMap::new(),
            credit: Credit::new(lineup.len()),
            lineup,
            started: cut,
            compared: cut,
            had: cut,
            rates: None,
        }
    }
}

/// The first operation after `op` that runs.
fn next_after(op: u64, given_up: &BTreeMap<u64, String>) -> u64 {
    (op + 1..).find(|next| !given_up.contains_key(next)).expect("few are given up")
}

/// Makes an operation's effects last.
fn count(op: u64, finished: Finished, lineup: &Lineup) -> Done {
    let Finished { staged, wrote_in_place, received, residuals } = finished;
    if let Some(residuals) = residuals {
        residuals.keep();
    }
    let newcomers = lineup.newcomers(op).into_iter().map(|place| lineup.ranks[place]).collect();
    Done {
        contributors: lineup.ranks.clone(),
        newcomers,
        received,
        staged,
        wrote_in_place,
        ..Done::default()
    }
}
