//! All that one process knows and decides about its group. It has no I/O: packets, links, requests
//! and the time are passed in, and packets are taken out as the links have room.

mod admission;
mod attempt;
mod candidate;
mod change;
mod collectives;
mod credit;
mod founding;
mod inside;
mod lineup;
mod mailbox;
mod peers;
mod state;

use std::{collections::VecDeque, net::SocketAddr, time::Duration};

use candidate::Candidate;
use founding::Founding;
use inside::Inside;
pub(super) use peers::Load;
use peers::{Application, Peers};
use tokio::time::Instant;

use super::{
    agreement::{Applicant, MemberId, View},
    protocol::{Contact, Failure, Hello, Packet, Parcel},
    request::{Ending, Request, Roster},
};
use crate::{Error, ErrorKind, Result, Role};

/// How often a process looks at the time while it waits for a change of view, or to be admitted.
const TICK: Duration = Duration::from_millis(100);

#[derive(Debug, Clone)]
pub(super) struct Settings {
    pub(super) me: Applicant,
    pub(super) listens_on: SocketAddr,
    /// How many processes it founds a group with, unless it only joins one.
    pub(super) size: Option<u32>,
    pub(super) is_elastic: bool,
    /// The last operation that counted for it in a group that has evicted it, or 0.
    pub(super) evicted_after: u64,
    pub(super) min_size: usize,
    /// How long it waits without a quorum.
    pub(super) patience: Duration,
}

/// What has been seen of the links.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Measurements {
    /// What they carry together in the slower direction, in bytes a second, or 0 if not known.
    pub(super) rate: u64,
    /// The longest.
    pub(super) round_trip: Duration,
}

pub(super) struct Participant {
    settings: Settings,
    peers: Peers,
    stage: Stage,
    /// False while a live group may yet be found at an address that is being dialled.
    may_found: bool,
    /// True once it is in the group, or can reach all who are.
    has_joined: bool,
    is_leaving: bool,
    ending: Option<Ending>,
}

/// ```text
///  Seeking ─ the first view has it ──────────────────────────────▶ Inside
///    │  ▲                                                            ▲
///    │  └─ that group is gone before it has joined ─┐                │
///    └─ it hears of a view without it ─▶ Candidate ─┴─ a view has it ┘
/// ```
enum Stage {
    Seeking(Founding),
    Candidate(Box<Candidate>),
    Inside(Box<Inside>),
}

/// Why a process that has said hello gets no link.
pub(super) enum Objection {
    /// It may get one later.
    ForNow(Error),
    /// This process cannot join.
    Fatal(Error),
}

/// Links.
impl Participant {
    pub(super) fn new(settings: Settings) -> Self {
        Self {
            settings,
            peers: Peers::default(),
            stage: Stage::Seeking(Founding::default()),
            may_found: false,
            has_joined: false,
            is_leaving: false,
            ending: None,
        }
    }

    pub(super) fn id(&self) -> MemberId {
        self.settings.me.id
    }

    /// `peer` is the address of the process that it is for.
    pub(super) fn hello(&self, peer: SocketAddr) -> Hello {
        let Settings { me, listens_on, size, is_elastic, evicted_after, .. } = self.settings;
        let group = self.view().map(|view| view.group);
        Hello {
            applicant: me,
            group,
            size,
            is_elastic,
            evicted_after,
            listens_on,
            sees: peer.ip().to_canonical(),
        }
    }

    pub(super) fn judge(&self, theirs: &Hello) -> Result<(), Objection> {
        let Settings { me, size, is_elastic, .. } = self.settings;
        let for_now = |text| Err(Objection::ForNow(Error::new(ErrorKind::Refused, text)));
        let own_group = self.view().map(|view| view.group);
        if (own_group.is_some() && !is_elastic) || (theirs.group.is_some() && !theirs.is_elastic) {
            return for_now("a fixed group of this name is running there, and takes nobody new");
        }
        if own_group.zip(theirs.group).is_some_and(|(ours, theirs)| ours != theirs) {
            return for_now("another group of this name is running there");
        }
        let both_seek = matches!(self.stage, Stage::Seeking(_)) && theirs.group.is_none();
        let conflict = if theirs.is_elastic != is_elastic {
            "one process joins an elastic group, and another a fixed one".to_owned()
        } else if let Some((theirs, ours)) = theirs.size.zip(size)
            && both_seek
            && theirs != ours
        {
            format!("one process joins a group of size {theirs}, and another one of {ours}")
        } else if let Some(rank) = me.wanted_rank
            && !is_elastic
            && theirs.applicant.wanted_rank == Some(rank)
        {
            format!("two processes have rank {rank}; give each its own")
        } else {
            return Ok(());
        };
        let error = Error::invalid(conflict);
        Err(match self.stage {
            Stage::Seeking(_) => Objection::Fatal(error),
            _ => Objection::ForNow(error),
        })
    }

    pub(super) fn is_linked(&self, id: MemberId) -> bool {
        self.peers.is_linked(id)
    }

    /// `addr` is where the peer listens. It hears of the `others` before it can found a group.
    pub(super) fn link_up(
        &mut self,
        hello: Hello,
        addr: SocketAddr,
        others: Vec<Contact>,
        now: Instant,
    ) {
        let id = hello.applicant.id;
        self.peers.add(hello, addr);
        if self.id() < id {
            self.peers.send(id, Packet::Welcome);
        }
        self.peers.send(id, Packet::Contacts(others));
        match &mut self.stage {
            Stage::Seeking(founding) => self.peers.send(id, founding.packet()),
            Stage::Candidate(candidate) => candidate.apply_again(),
            Stage::Inside(inside) => inside.link_up(id, &mut self.peers, now),
        }
    }

    pub(super) fn link_down(&mut self, id: MemberId, cause: Error) {
        self.peers.0.remove(&id);
        if let Stage::Inside(inside) = &mut self.stage
            && let Err(error) = inside.link_down(id, cause, &mut self.peers)
        {
            self.end(error.into());
        }
    }

    /// An error is the peer's fault, and its link must end.
    pub(super) fn receive(&mut self, from: MemberId, parcel: Parcel, now: Instant) -> Result<()> {
        let Some(peer) = self.peers.0.get_mut(&from) else { return Ok(()) };
        match parcel.0 {
            Packet::Founders(founders) => peer.founders = founders,
            Packet::Ready { linked, state } => {
                peer.application = Some(Application { linked, state })
            }
            Packet::View(view) => return self.take_view(view, now),
            Packet::Refused(why) if matches!(self.stage, Stage::Candidate(_)) => {
                self.end(Error::invalid(why).into());
            }
            Packet::Failed(Failure(error)) if !self.settings.is_elastic => {
                let rank = error.rank();
                self.end(rank.map_or(error.clone(), |rank| error.about(Role::Member, rank)).into());
            }
            _ => {
                let Stage::Inside(inside) = &mut self.stage else { return Ok(()) };
                match inside.receive(from, parcel, &mut self.peers) {
                    Err(error) if error.kind() != ErrorKind::Protocol => self.end(error.into()),
                    result => return result,
                }
            }
        }
        Ok(())
    }

    /// Queues one of the packets by which processes find each other.
    pub(super) fn send(&mut self, to: MemberId, packet: Packet) {
        self.peers.send(to, packet);
    }

    pub(super) fn next_parcel(&mut self, to: MemberId, load: Load) -> Option<Parcel> {
        let peer = self.peers.0.get_mut(&to)?;
        if let Some(packet) = peer.outbox.pop_front() {
            return Some((packet, None));
        }
        let Stage::Inside(inside) = &mut self.stage else { return None };
        if load == Load::Backlogged {
            return None;
        }
        peer.is_mailbox_turn = !peer.is_mailbox_turn;
        inside.next_parcel(to, peer.is_mailbox_turn, load).unwrap_or_else(|error| {
            self.end(error.into());
            None
        })
    }

    /// What is left to say to `to`, once this has ended.
    pub(super) fn last_packets(&mut self, to: MemberId) -> VecDeque<Packet> {
        self.peers.0.remove(&to).map(|peer| peer.outbox).unwrap_or_default()
    }

    /// Whether it has any use for new links.
    pub(super) fn is_open(&self) -> bool {
        self.settings.is_elastic || matches!(self.stage, Stage::Seeking(_))
    }

    /// The latest view that it knows of, whose members it needs links to.
    pub(super) fn view(&self) -> Option<&View> {
        match &self.stage {
            Stage::Seeking(_) => None,
            Stage::Candidate(candidate) => Some(&candidate.view),
            Stage::Inside(inside) => Some(inside.view()),
        }
    }

    fn take_view(&mut self, view: View, now: Instant) -> Result<()> {
        view.check()?;
        if self.view().is_some_and(|known| known.group != view.group) {
            return Err(Error::protocol("it is in another group of this name"));
        }
        let is_in_it = view.member(self.id()).is_some();
        match &mut self.stage {
            Stage::Inside(_) if !self.settings.is_elastic => {}
            Stage::Inside(inside) => {
                if let Err(ending) = inside.take_view(view, &mut self.peers) {
                    self.end(ending);
                }
            }
            Stage::Candidate(candidate) if view.number <= candidate.view.number => {}
            _ if is_in_it => self.enter(view, now),
            Stage::Candidate(candidate) => candidate.view = view,
            Stage::Seeking(_) if !self.settings.is_elastic => {
                let text = format!("{} other processes have founded the group", view.members.len());
                // It is no member, so its failure is not the group's.
                self.ending = Some(Error::new(ErrorKind::Refused, text).into());
            }
            Stage::Seeking(_) if view.members.is_empty() => {}
            Stage::Seeking(_) => {
                self.peers.send_to_all(&Packet::Founders(None));
                self.stage = Stage::Candidate(Box::new(Candidate::new(view, now)));
            }
        }
        Ok(())
    }

    fn enter(&mut self, view: View, now: Instant) {
        let mut inside = Box::new(Inside::new(&self.settings, view, &mut self.peers));
        if let Stage::Candidate(candidate) = &mut self.stage
            && let Some((sync, _)) = candidate.sync.take()
        {
            inside.take_request(Request::Collective(sync), &mut self.peers, now);
        }
        self.stage = Stage::Inside(inside);
        self.has_joined = true;
    }
}

/// The process's own part.
impl Participant {
    pub(super) fn allow_founding(&mut self, may_found: bool) {
        self.may_found = may_found || !self.settings.is_elastic;
    }

    pub(super) fn has_joined(&self) -> bool {
        self.has_joined
    }

    /// The ranks, if this process has one.
    pub(super) fn roster(&self) -> Option<Roster> {
        if let Stage::Inside(inside) = &self.stage { inside.roster() } else { None }
    }

    /// The last operation that has counted here, if this process holds the group's state.
    pub(super) fn last_counted(&self) -> Option<u64> {
        if let Stage::Inside(inside) = &self.stage { inside.last_counted() } else { None }
    }

    /// Why it has not joined yet.
    pub(super) fn describe_wait(&self) -> String {
        match &self.stage {
            Stage::Candidate(candidate) => candidate.describe_wait(&self.peers),
            _ => founding::describe_wait(&self.settings, &self.peers),
        }
    }

    /// The number of the operation that shows what the links can carry, if one is under way.
    pub(super) fn measurable(&self) -> Option<u64> {
        if let Stage::Inside(inside) = &self.stage { inside.measurable() } else { None }
    }

    pub(super) fn take_request(&mut self, request: Request, now: Instant) {
        self.is_leaving |= matches!(request, Request::Leave);
        let is_operation = !matches!(request, Request::Leave | Request::Dropped);
        match &mut self.stage {
            _ if self.is_leaving && is_operation => request.refuse(Ending::Left.error()),
            Stage::Seeking(_) => {}
            Stage::Candidate(candidate) => candidate.take_request(request, now),
            Stage::Inside(inside) => inside.take_request(request, &mut self.peers, now),
        }
    }

    /// Does some work. Returns whether anything changed, so that there may be more.
    pub(super) fn advance(&mut self, measured: Measurements, now: Instant) -> bool {
        if self.ending.is_some() {
            return false;
        }
        self.try_advance(measured, now).unwrap_or_else(|ending| {
            self.end(ending);
            false
        })
    }

    /// When it must advance even if nothing else happens.
    pub(super) fn next_deadline(&self, now: Instant) -> Option<Instant> {
        match &self.stage {
            Stage::Seeking(_) => None,
            Stage::Candidate(_) => Some(now + TICK),
            Stage::Inside(inside) => inside.next_deadline(now),
        }
    }

    pub(super) fn ending(&self) -> Option<&Ending> {
        self.ending.as_ref()
    }

    /// The first ending stands. In a fixed group, the others are told of a failure, so that all name
    /// the same cause.
    pub(super) fn end(&mut self, ending: Ending) {
        if self.ending.is_some() {
            return;
        }
        if let Ending::Failed(error) = &ending
            && !self.settings.is_elastic
        {
            let own_rank = self.roster().map(|roster| roster.rank).or(self.settings.me.wanted_rank);
            let told = match own_rank.filter(|_| error.rank().is_none()) {
                Some(rank) => Error::new(error.kind(), error).with_rank(Role::Member, rank),
                None => error.clone(),
            };
            self.peers.send_to_all(&Packet::Failed(Failure(told)));
        }
        self.ending = Some(ending);
    }

    fn try_advance(&mut self, measured: Measurements, now: Instant) -> Result<bool, Ending> {
        match &mut self.stage {
            Stage::Inside(inside) => {
                inside.advance(&mut self.peers, self.is_leaving, measured, now)
            }
            _ if self.is_leaving => Err(Ending::Left),
            Stage::Seeking(_) if !self.may_found => Ok(false),
            Stage::Seeking(founding) => {
                let Some(view) = founding.advance(&self.settings, &mut self.peers) else {
                    return Ok(false);
                };
                self.enter(view, now);
                Ok(true)
            }
            Stage::Candidate(candidate)
                if !self.has_joined && !candidate.reaches_any(&self.peers) =>
            {
                let founding = Founding::default();
                self.peers.send_to_all(&founding.packet());
                self.stage = Stage::Seeking(founding);
                Ok(true)
            }
            Stage::Candidate(candidate) => {
                self.has_joined |= candidate.reaches_all(&self.peers);
                candidate.advance(&self.settings, &mut self.peers, now).map(|()| false)
            }
        }
    }
}
