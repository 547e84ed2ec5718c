//! A process that is in the group: joins its operations to the agreement and to its links.

use std::collections::BTreeSet;

use tokio::time::Instant;

use super::{
    Measurements, Settings, TICK, admission,
    change::Change,
    collectives::Collectives,
    lineup::Lineup,
    mailbox::Mailbox,
    peers::{Load, Peers},
};
use crate::{
    Error, ErrorKind, Result, Role, Tensor,
    group::{
        agreement::{Agreement, GivenUp, MemberId, News, Outgoing, Report, View},
        protocol::{Packet, Parcel},
        request::{Ending, Request, Roster},
    },
};

pub(super) struct Inside {
    settings: Settings,
    /// In a fixed group it only holds the one view.
    agreement: Agreement,
    /// Present while the agreement is stopped.
    change: Option<Change>,
    /// A witness has none.
    collectives: Option<Collectives>,
    mailbox: Mailbox,
    /// Why a newcomer is leaving before it has the state.
    gave_up: Option<Error>,
}

impl Inside {
    pub(super) fn new(settings: &Settings, view: View, peers: &mut Peers) -> Self {
        let lineup = Lineup::new(&view, settings.me.id);
        let mut inside = Self {
            settings: settings.clone(),
            collectives: lineup.map(|lineup| Collectives::new(&view, lineup, settings.is_elastic)),
            agreement: Agreement::new(settings.me.id, view),
            change: None,
            mailbox: Mailbox::default(),
            gave_up: None,
        };
        inside.announce_view(peers);
        inside
    }

    pub(super) fn view(&self) -> &View {
        self.agreement.view()
    }

    pub(super) fn roster(&self) -> Option<Roster> {
        Some(self.collectives.as_ref()?.lineup().roster())
    }

    pub(super) fn last_counted(&self) -> Option<u64> {
        let counted = self.agreement.counted();
        self.view()
            .member(self.settings.me.id)?
            .holds_state_at(counted.saturating_add(1))
            .then_some(counted)
    }

    pub(super) fn measurable(&self) -> Option<u64> {
        self.collectives.as_ref().filter(|_| self.change.is_none())?.measurable()
    }

    pub(super) fn take_request(&mut self, request: Request, peers: &mut Peers, now: Instant) {
        let Some(collectives) = &mut self.collectives else { return };
        match request {
            Request::Collective(call) => collectives.call(call),
            Request::Send(send) => self.mailbox.send(send, collectives.lineup(), peers, now),
            Request::Receive(receive) => self.mailbox.receive(receive, now),
            Request::PutBack(message) => self.mailbox.put_back(message),
            Request::Dropped | Request::Leave => self.mailbox.look_again(),
        }
    }

    /// Does some work. Returns whether anything changed, so that there may be more.
    pub(super) fn advance(
        &mut self,
        peers: &mut Peers,
        is_leaving: bool,
        measured: Measurements,
        now: Instant,
    ) -> Result<bool, Ending> {
        let mut changed = false;
        if let Some(collectives) = &mut self.collectives {
            // First, so that what this member has said has left before its caller can exit.
            let counted =
                if self.settings.is_elastic { self.agreement.counted() } else { u64::MAX };
            changed |= collectives.answer_up_to(counted);

            let lineup = collectives.lineup();
            let is_there = |place: usize| {
                place != lineup.me
                    && (self.settings.is_elastic || peers.is_linked(lineup.members[place].id))
            };
            let present: Vec<_> = (0..lineup.len()).filter(|&place| is_there(place)).collect();
            let may_send = |from: Option<u32>| {
                present.iter().any(|&place| from.is_none_or(|from| from == lineup.ranks[place]))
            };
            self.mailbox.advance(may_send, peers, now)?;
        }
        if !self.agreement.is_stopped() {
            changed |= self.run(peers, measured.rate, now)?;
        }
        let is_busy = self.collectives.as_ref().is_some_and(Collectives::is_busy);
        if is_leaving && !is_busy && !self.mailbox.is_busy() {
            if !self.settings.is_elastic || !self.view().is_quorum(|id| self.reaches(id, peers)) {
                return Err(Ending::Left);
            }
            self.stop(peers, |report| report.is_leaving = true);
        }
        if self.agreement.is_stopped() {
            changed |= self.advance_change(peers, measured, now)?;
        }
        Ok(changed)
    }

    pub(super) fn next_deadline(&self, now: Instant) -> Option<Instant> {
        if self.agreement.is_stopped() {
            return Some(now + TICK);
        }
        let calls = self.collectives.as_ref().and_then(Collectives::next_deadline);
        calls.into_iter().chain(self.mailbox.next_deadline(now)).min()
    }

    fn run(&mut self, peers: &mut Peers, rate: u64, now: Instant) -> Result<bool> {
        let Some(collectives) = &mut self.collectives else { return Ok(false) };
        let mut changed = collectives.advance(now, rate, peers)?;
        if self.settings.is_elastic {
            let had = collectives.had();
            self.agree(peers, |agreement, out| agreement.have(had, out));
        } else {
            let lineup = collectives.lineup();
            for (place, member) in lineup.members.iter().enumerate() {
                if place != lineup.me && !peers.is_linked(member.id) {
                    collectives.check_not_needed(place)?;
                }
            }
        }
        changed |= self.admit(peers)?;
        self.give_up_overdue(peers, now)?;
        Ok(changed)
    }

    /// Asks for applicants to be admitted, or lets a sync go on. Returns whether it did that.
    fn admit(&mut self, peers: &mut Peers) -> Result<bool> {
        let Some(collectives) = &mut self.collectives else { return Ok(false) };
        let view = self.agreement.view();
        // No more are admitted at once than could all die and leave the others a quorum.
        let safe = view.members.len();
        let lacking = self.settings.min_size.saturating_sub(collectives.lineup().len());
        let applicants = match collectives.admitting() {
            Some((sync, admitted)) => {
                admission::refuse_unlike(sync, peers);
                let most = if admitted == 0 { safe.max(lacking) } else { lacking };
                admission::choose(view, peers, most, |_| true)
            }
            // A witness needs no state, so it may enter whenever no data would be sent again.
            None if collectives.is_moving() => Vec::new(),
            None => admission::choose(view, peers, safe, |applicant| applicant.is_witness),
        };
        if self.settings.is_elastic && !applicants.is_empty() {
            self.stop(peers, |report| report.applicants = applicants);
        } else if lacking == 0 && collectives.admitting().is_some() {
            collectives.close_admission()?;
            return Ok(true);
        }
        Ok(false)
    }

    /// A deadline fails a fixed group. In an elastic one, the members agree to skip the operation.
    fn give_up_overdue(&mut self, peers: &mut Peers, now: Instant) -> Result<()> {
        let Some(collectives) = &self.collectives else { return Ok(()) };
        let overdue = collectives.overdue(now, self.settings.min_size);
        match overdue.first() {
            None => {}
            Some((_, error)) if !self.settings.is_elastic => return Err(error.clone()),
            // A newcomer's own deadline is no reason to fail the members' sync.
            Some((op, error))
                if collectives.lineup().newcomers(*op).contains(&collectives.lineup().me) =>
            {
                self.gave_up = Some(error.clone());
                self.stop(peers, |report| report.is_leaving = true);
            }
            Some(_) => {
                let given_up =
                    |(op, error): (u64, Error)| GivenUp { op, reason: error.to_string() };
                let given_up = overdue.into_iter().map(given_up).collect();
                self.stop(peers, |report| report.given_up = given_up);
            }
        }
        Ok(())
    }
}

/// Changes of view.
impl Inside {
    pub(super) fn take_view(&mut self, view: View, peers: &mut Peers) -> Result<(), Ending> {
        match self.agreement.judge(&view) {
            News::Old => return Ok(()),
            News::Next => {}
            News::Out => {
                // Others may have heard of it from nobody else.
                peers.send_to_all(&Packet::View(view.clone()));
                let own = self.agreement.reports().get(&self.settings.me.id);
                return Err(match own.is_some_and(|report| report.is_leaving) {
                    true => self.gave_up.take().map_or(Ending::Left, Ending::Failed),
                    false if view.members.is_empty() => Ending::GroupEnded,
                    false => Ending::evicted("the others could not reach it, and have gone on"),
                });
            }
        }
        let old = self.agreement.view();
        for gone in old.members.iter().filter(|member| view.member(member.id).is_none()) {
            self.mailbox.lose(gone.id);
        }
        for new in view.members.iter().filter(|member| old.member(member.id).is_none()) {
            new.rank.into_iter().for_each(|rank| self.mailbox.forget_rank(rank));
        }
        match (&mut self.collectives, Lineup::new(&view, self.settings.me.id)) {
            (Some(collectives), Some(lineup)) => collectives.enter(&view, lineup)?,
            (None, None) => {}
            _ => return Err(Error::protocol("a view has changed this member's role").into()),
        }
        self.agreement = Agreement::new(self.settings.me.id, view);
        self.change = None;
        self.announce_view(peers);
        Ok(())
    }

    pub(super) fn link_up(&mut self, id: MemberId, peers: &mut Peers, now: Instant) {
        peers.send(id, Packet::View(self.view().clone()));
        if self.view().member(id).is_some() {
            self.report_links(peers);
            self.agree(peers, |agreement, out| agreement.repeat_to(id, out));
            self.change.get_or_insert_with(|| Change::new(now)).note_new_link(now);
        }
    }

    /// `Closed` as the `cause` means that the peer ended the link on purpose.
    pub(super) fn link_down(
        &mut self,
        id: MemberId,
        cause: Error,
        peers: &mut Peers,
    ) -> Result<()> {
        let Some(&member) = self.view().member(id) else { return Ok(()) };
        let cause = member.rank.map_or(cause.clone(), |rank| cause.with_rank(Role::Member, rank));
        if cause.kind() != ErrorKind::Closed {
            tracing::warn!(%cause, "lost the link to a member of a group");
            if !self.settings.is_elastic {
                return Err(cause);
            }
        }
        self.mailbox.lose(id);
        self.report_links(peers);
        Ok(())
    }

    fn announce_view(&mut self, peers: &mut Peers) {
        let view = self.view();
        let members = view.name_members(|_| true);
        tracing::info!(view = view.number, members, "entered a view of a group");
        peers.send_to_all(&Packet::View(view.clone()));
        for member in &view.members {
            peers.0.entry(member.id).and_modify(|peer| peer.application = None);
        }
        self.report_links(peers);
    }

    /// Stops if a link is missing, since packets may have been lost with it.
    fn report_links(&mut self, peers: &mut Peers) {
        let members = self.view().members.iter().map(|member| member.id);
        let unreachable: BTreeSet<_> = members.filter(|&id| !self.reaches(id, peers)).collect();
        if self.settings.is_elastic && (self.agreement.is_stopped() || !unreachable.is_empty()) {
            self.stop(peers, |report| report.unreachable = unreachable);
        }
    }

    fn advance_change(
        &mut self,
        peers: &mut Peers,
        measured: Measurements,
        now: Instant,
    ) -> Result<bool, Ending> {
        if let Some(view) = self.agreement.decided() {
            // A peer may have promised with any view at all.
            view.check()?;
            if view.number != self.view().number + 1 {
                return Err(Error::protocol("a view is out of turn").into());
            }
            self.take_view(view.clone(), peers)?;
            return Ok(true);
        }
        let me = self.settings.me.id;
        let change = self.change.get_or_insert_with(|| Change::new(now));
        let is_present = |id| id == me || peers.is_linked(id);
        change.check_patience(&self.agreement, is_present, self.settings.patience, now)?;
        let leads = change.is_turn_to_lead(me, &self.agreement, peers, measured.round_trip, now);
        if leads {
            self.agree(peers, Agreement::lead);
        }
        Ok(leads)
    }

    fn reaches(&self, id: MemberId, peers: &Peers) -> bool {
        id == self.settings.me.id || peers.is_linked(id)
    }

    fn stop(&mut self, peers: &mut Peers, amend: impl FnOnce(&mut Report)) {
        self.agree(peers, |agreement, out| agreement.stop(amend, out));
    }

    /// Takes a `step` of the agreement, and sends what that says.
    fn agree(&mut self, peers: &mut Peers, step: impl FnOnce(&mut Agreement, &mut Outgoing)) {
        let mut out = Vec::new();
        step(&mut self.agreement, &mut out);
        let view = self.view();
        for (to, message) in out {
            let packet = Packet::Agreement { view: view.number, message };
            for member in view.members.iter().filter(|member| to.is_none_or(|to| to == member.id)) {
                peers.send(member.id, packet.clone());
            }
        }
    }
}

/// Packets.
impl Inside {
    /// Takes a packet of the agreement, of a collective or of a message.
    pub(super) fn receive(
        &mut self,
        from: MemberId,
        (packet, payload): Parcel,
        peers: &mut Peers,
    ) -> Result<()> {
        if let Packet::Agreement { view, message } = packet {
            if self.settings.is_elastic {
                self.agree(peers, |agreement, out| agreement.receive(from, view, message, out));
            }
            return Ok(());
        }
        // One that has been left out may go on sending until it learns of that.
        let Some(collectives) = &mut self.collectives else { return Ok(()) };
        let Some(place) = collectives.lineup().place_of(from) else { return Ok(()) };
        let is_current =
            |view| view == self.agreement.view().number && !self.agreement.is_stopped();
        let payload = || -> Tensor { payload.expect("a chunk is decoded with its payload") };
        match packet {
            Packet::Call { view, op, call } if is_current(view) => {
                collectives.take_call(place, op, call)?;
            }
            Packet::Part { view, op, charged } if is_current(view) => {
                collectives.take_part(place, op, charged, payload())?;
            }
            Packet::Result { view, op } if is_current(view) => {
                collectives.take_result(place, op, payload())?;
            }
            Packet::Credit { view, bytes } if is_current(view) => {
                collectives.take_credit(place, bytes);
            }
            Packet::Offer(offer) => {
                self.mailbox.take_offer(from, collectives.lineup().ranks[place], offer, peers)?;
            }
            Packet::Piece(number) => self.mailbox.take_piece(from, number, payload(), peers)?,
            Packet::Want(number) => self.mailbox.take_want(from, number),
            Packet::Withdraw(number) => self.mailbox.take_withdrawal(from, number),
            Packet::Arrived(number) => self.mailbox.take_arrival(from, number),
            Packet::Taken(bytes) => self.mailbox.take_credit(from, bytes),
            _ => {}
        }
        Ok(())
    }

    pub(super) fn next_parcel(
        &mut self,
        to: MemberId,
        mailbox_goes_first: bool,
        load: Load,
    ) -> Result<Option<Parcel>> {
        let is_running = !self.agreement.is_stopped();
        for from_mailbox in [mailbox_goes_first, !mailbox_goes_first] {
            let parcel = match &mut self.collectives {
                _ if from_mailbox => self.mailbox.next_parcel(to)?,
                Some(collectives) if is_running => collectives.next_parcel(to, load)?,
                _ => None,
            };
            if parcel.is_some() {
                return Ok(parcel);
            }
        }
        Ok(None)
    }
}
