//! How the members of an elastic group agree on which operations count, and on who is a member.
//! It has no I/O and no clock.
//!
//! 1. A member that holds the whole result of an operation says `Have` to all. The operation counts
//!    once all have said so.
//! 2. At a failure, a join or a leave, a member *stops*: it says `Have` no more, and reports its
//!    count to all, which stops them too.
//! 3. The members decide the next view by single-decree Paxos, which any of them may lead.
//! 4. Operations up to that view's cut count, and later ones run again in it.
//!
//! ```text
//!  Running ─ stop, or any step of a change ─▶ Stopped ─ enter the next view ─▶ Running
//!                                               └─ a later view lacks this member ─▶ out
//! ```
//!
//! Messages may be lost, repeated and reordered. `check` tries every order at small sizes.

#[cfg(test)]
mod check;
mod proposal;
mod view;

use std::collections::{BTreeMap, BTreeSet};

pub(super) use proposal::Report;
use serde::{Deserialize, Serialize};
pub(super) use view::{Applicant, GivenUp, MAX_MEMBERS, Member, MemberId, View, name_ranks};

/// One member's state in one view.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Agreement {
    me: MemberId,
    view: View,
    /// What each member with a rank is known to have.
    have: BTreeMap<MemberId, u64>,
    /// It has this member's own once it has stopped.
    reports: BTreeMap<MemberId, Report>,
    /// No lower ballot is answered.
    promised: Ballot,
    accepted: Option<(Ballot, View)>,
    leading: Leading,
    #[cfg(test)]
    flaw: Option<check::Flaw>,
}

/// One try at deciding the next view.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub(super) struct Ballot {
    pub(super) round: u32,
    pub(super) leader: MemberId,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Leading {
    No,
    /// With what each member that has promised had accepted.
    Preparing(Ballot, BTreeMap<MemberId, Option<(Ballot, View)>>),
    /// With those that have accepted.
    Proposing(Ballot, View, BTreeSet<MemberId>),
    Decided(View),
}

/// Every message travels with the number of its sender's view.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Message {
    Have(u64),
    Report(Report),
    Prepare(Ballot),
    Promise(Ballot, Option<(Ballot, View)>),
    Propose(Ballot, View),
    Accepted(Ballot),
    /// The answer to a ballot that is lower than this one.
    Outbid(Ballot),
}

/// Messages to send: to one member, or with `None` to all others.
pub(super) type Outgoing = Vec<(Option<MemberId>, Message)>;

/// What a view that has been decided means to a member.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum News {
    Old,
    /// It is the next one, and has this member.
    Next,
    Out,
}

/// Whether a test has broken the protocol in this way, to see that the check then fails.
macro_rules! flawed {
    ($agreement:expr, $flaw:ident) => {{
        #[cfg(test)]
        let is_flawed = $agreement.flaw == Some(check::Flaw::$flaw);
        #[cfg(not(test))]
        let is_flawed = false;
        is_flawed
    }};
}

impl Agreement {
    /// `me` is a member of `view`.
    pub(super) fn new(me: MemberId, view: View) -> Self {
        Self {
            me,
            have: view.ranked().map(|member| (member.id, view.cut)).collect(),
            view,
            reports: BTreeMap::new(),
            promised: Ballot::default(),
            accepted: None,
            leading: Leading::No,
            #[cfg(test)]
            flaw: None,
        }
    }

    pub(super) fn view(&self) -> &View {
        &self.view
    }

    /// Operations up to this one count. It can rise after a stop, since all who said `Have` report
    /// at least that much.
    pub(super) fn counted(&self) -> u64 {
        self.have.values().copied().min().unwrap_or(self.view.cut)
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.reports.contains_key(&self.me)
    }

    pub(super) fn reports(&self) -> &BTreeMap<MemberId, Report> {
        &self.reports
    }

    /// The highest ballot that this member has heard of.
    pub(super) fn ballot(&self) -> Ballot {
        self.promised
    }

    /// The next view, if this member has led the ballot that decided it.
    pub(super) fn decided(&self) -> Option<&View> {
        if let Leading::Decided(view) = &self.leading { Some(view) } else { None }
    }

    /// A member that is in a later view than the next has reported in the next, so it knew that.
    pub(super) fn judge(&self, decided: &View) -> News {
        if decided.number <= self.view.number {
            News::Old
        } else if decided.number == self.view.number + 1 && decided.member(self.me).is_some() {
            News::Next
        } else {
            News::Out
        }
    }

    /// This member holds the whole result of every operation up to `count`.
    pub(super) fn have(&mut self, count: u64, out: &mut Outgoing) {
        let may_speak = !self.is_stopped() || flawed!(self, HaveAfterStopping);
        if may_speak && self.have.get(&self.me).is_some_and(|&said| said < count) {
            self.broadcast(Message::Have(count), out);
        }
    }

    /// Stops, if it has not, and lets `amend` add to this member's report.
    pub(super) fn stop(&mut self, amend: impl FnOnce(&mut Report), out: &mut Outgoing) {
        let have = self.have.get(&self.me).copied().unwrap_or_default();
        let said = self.reports.get(&self.me);
        let mut report = said.cloned().unwrap_or(Report { have, ..Report::default() });
        amend(&mut report);
        if said != Some(&report) {
            self.reports.insert(self.me, report.clone());
            out.push((None, Message::Report(report)));
        }
    }

    /// Starts a ballot. It proposes those whose reports are in when a quorum has promised.
    pub(super) fn lead(&mut self, out: &mut Outgoing) {
        let ballot = Ballot { round: self.promised.round.saturating_add(1), leader: self.me };
        self.leading = Leading::Preparing(ballot, BTreeMap::new());
        self.broadcast(Message::Prepare(ballot), out);
    }

    /// Says again what `to` may have missed while it had no link.
    pub(super) fn repeat_to(&self, to: MemberId, out: &mut Outgoing) {
        if let Some(&count) = self.have.get(&self.me) {
            out.push((Some(to), Message::Have(count)));
        }
        if let Some(report) = self.reports.get(&self.me) {
            out.push((Some(to), Message::Report(report.clone())));
        }
    }

    pub(super) fn receive(
        &mut self,
        from: MemberId,
        view_number: u64,
        message: Message,
        out: &mut Outgoing,
    ) {
        let is_of_this_view = view_number == self.view.number || flawed!(self, NoViewNumber);
        if !is_of_this_view || self.view.member(from).is_none() {
            return;
        }
        if !matches!(message, Message::Have(_)) {
            self.stop(|_| {}, out);
        }
        match message {
            Message::Have(count) => {
                self.have.entry(from).and_modify(|known| *known = count.max(*known));
            }
            Message::Report(report) => drop(self.reports.insert(from, report)),
            Message::Prepare(ballot) | Message::Propose(ballot, _) if ballot < self.promised => {
                self.send(from, Message::Outbid(self.promised), out);
            }
            Message::Prepare(ballot) => {
                self.promised = ballot;
                self.send(from, Message::Promise(ballot, self.accepted.clone()), out);
            }
            Message::Propose(ballot, view) => {
                self.promised = ballot;
                self.accepted = Some((ballot, view));
                self.send(from, Message::Accepted(ballot), out);
            }
            Message::Promise(ballot, accepted) => self.take_promise(from, ballot, accepted, out),
            Message::Accepted(ballot) => self.take_acceptance(from, ballot),
            Message::Outbid(ballot) => self.promised = self.promised.max(ballot),
        }
    }

    fn take_promise(
        &mut self,
        from: MemberId,
        ballot: Ballot,
        accepted: Option<(Ballot, View)>,
        out: &mut Outgoing,
    ) {
        let Leading::Preparing(ours, promises) = &mut self.leading else { return };
        if *ours != ballot {
            return;
        }
        promises.insert(from, accepted);
        if !self.view.is_quorum(|id| promises.contains_key(&id)) && !flawed!(self, NoQuorum) {
            return;
        }
        // A view that some member has accepted may have been decided, so the latest such stands.
        let latest = promises.values().flatten().max_by_key(|(ballot, _)| ballot);
        let view = match latest {
            Some((_, view)) if !flawed!(self, IgnoringAcceptedValue) => view.clone(),
            _ => proposal::next_view(&self.view, &self.reports),
        };
        #[cfg(test)]
        let view = check::with_flawed_cut(self, view);
        self.leading = Leading::Proposing(ballot, view.clone(), BTreeSet::new());
        self.broadcast(Message::Propose(ballot, view), out);
    }

    fn take_acceptance(&mut self, from: MemberId, ballot: Ballot) {
        let Leading::Proposing(ours, view, accepted) = &mut self.leading else { return };
        if *ours != ballot {
            return;
        }
        accepted.insert(from);
        if self.view.is_quorum(|id| accepted.contains(&id)) || flawed!(self, NoQuorum) {
            self.leading = Leading::Decided(view.clone());
        }
    }

    fn broadcast(&mut self, message: Message, out: &mut Outgoing) {
        // A report leaves before the step that caused it, so whoever leads has it in time.
        if !matches!(message, Message::Have(_)) {
            self.stop(|_| {}, out);
        }
        out.push((None, message.clone()));
        self.receive(self.me, self.view.number, message, out);
    }

    fn send(&mut self, to: MemberId, message: Message, out: &mut Outgoing) {
        if to == self.me {
            self.receive(to, self.view.number, message, out);
        } else {
            out.push((Some(to), message));
        }
    }
}
