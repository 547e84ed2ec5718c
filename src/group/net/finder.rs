//! Makes a link to every process that it hears of, by dialling it or by being dialled.
//!
//! Each end of a new pipe says hello. Both may have dialled, so the end with the lower id picks the
//! link: it welcomes a pipe if it has no link to that process, and ends it otherwise.

use std::{
    collections::BTreeMap,
    task::{Context, Poll},
    time::Duration,
};

use futures::{
    FutureExt, StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream, FuturesUnordered},
};
use tokio::time::{Instant, sleep, timeout};

use super::contacts::{Contacts, contact_of};
use crate::{
    Address, Endpoint, Error, ErrorKind, Listener, Pipe, Result,
    group::{
        agreement::MemberId,
        member::{Objection, Participant},
        protocol::{Contact, Hello, Packet},
    },
    retry::{Retry, is_lasting},
};

/// The pauses between dials that were answered, but gave no link.
const RETRY: Retry = Retry::new(Duration::from_millis(10), Duration::from_millis(500));

/// A process that has not answered a dial for this long may be one that can only dial out.
const ASK_TO_BE_DIALLED_AFTER: Duration = Duration::from_millis(500);

/// How long an address may stay silent before an elastic group is founded without it. A live group
/// there would have answered, in spite of some lost packets.
const SILENCE_BEFORE_FOUNDING: Duration = Duration::from_secs(3);

pub(super) struct Finder {
    endpoint: Endpoint,
    service: String,
    accepted: BoxStream<'static, Result<Pipe>>,
    /// The addresses to meet at, each with the process that last answered there.
    meet: Vec<(Address, Option<MemberId>)>,
    contacts: Contacts,
    dials: BTreeMap<Target, Dial>,
    steps: FuturesUnordered<BoxFuture<'static, Step>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Target {
    /// By its index.
    Meet(usize),
    Process(MemberId),
}

struct Dial {
    began: Instant,
    is_under_way: bool,
    retry: Retry,
    /// Why the last try gave no link.
    setback: Option<Error>,
}

/// What a pipe was dialled for, and at which address. An accepted one has `None`.
type Origin = Option<(Target, Address)>;

/// A step toward a link that has just ended.
enum Step {
    Connected(Origin, Result<Pipe>),
    Greeted(Origin, Result<(Pipe, Hello)>),
    Welcomed(Origin, Result<(Pipe, Hello)>),
    Paused(Target),
    Unanswered(MemberId),
}

/// A pipe that is to be the link to a process, in place of any other.
pub(super) struct Found {
    pub(super) pipe: Pipe,
    pub(super) hello: Hello,
    pub(super) contact: Contact,
    pub(super) dialled: Option<Address>,
}

impl Finder {
    pub(super) fn new(
        endpoint: Endpoint,
        service: String,
        listener: Listener,
        meet: Vec<Address>,
    ) -> Self {
        let accept = |mut listener: Listener| async { Some((listener.accept().await, listener)) };
        Self {
            endpoint,
            service,
            accepted: stream::unfold(listener, accept).boxed(),
            meet: meet.into_iter().map(|address| (address, None)).collect(),
            contacts: Contacts::default(),
            dials: BTreeMap::new(),
            steps: FuturesUnordered::new(),
        }
    }

    /// The next new link, if there is one now. An error means that this process cannot go on.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        participant: &mut Participant,
    ) -> Result<Option<Found>> {
        while let Poll::Ready(Some(pipe)) = self.accepted.poll_next_unpin(cx) {
            self.greet(None, pipe?, participant);
        }
        loop {
            self.dial_wanted(participant);
            let Poll::Ready(Some(step)) = self.steps.poll_next_unpin(cx) else { return Ok(None) };
            if let Some(found) = self.take_step(step, participant)? {
                return Ok(Some(found));
            }
        }
    }

    /// Until when it is worth waiting for the dials that have given no link, if there are any.
    pub(super) fn awaits_answers_until(&self, participant: &Participant) -> Option<Instant> {
        let unanswered = self.dials.iter().filter(|(target, _)| match **target {
            Target::Meet(index) => self.is_unmet(index, participant),
            Target::Process(id) => !participant.is_linked(id),
        });
        unanswered.map(|(_, dial)| dial.began + SILENCE_BEFORE_FOUNDING).max()
    }

    /// What is wrong at the first address to meet at that has given no link.
    pub(super) fn setback(&self, participant: &Participant) -> Option<Error> {
        let index = (0..self.meet.len()).find(|&index| self.is_unmet(index, participant))?;
        let address = &self.meet[index].0;
        let last = self.dials.get(&Target::Meet(index)).and_then(|dial| dial.setback.clone());
        let cause = self.endpoint.connect_setback(address).or(last);
        Some(Error::unreachable(address, cause).with_peer(address))
    }

    /// Notes a new link, and returns the contacts of the `others`.
    pub(super) fn note_link(
        &mut self,
        contact: Contact,
        others: impl Iterator<Item = MemberId>,
        participant: &Participant,
    ) -> Vec<Contact> {
        let is_member = |id| participant.view().is_some_and(|view| view.member(id).is_some());
        self.contacts.forget_if_many(|id| participant.is_linked(id) || is_member(id));
        self.contacts.note_met(contact);
        others.filter_map(|other| self.contacts.get(other).cloned()).collect()
    }

    /// The link to `id` has broken. Even one that is no member may come back.
    pub(super) fn note_broken(&mut self, id: MemberId) {
        self.contacts.set_fresh(id, true);
    }

    pub(super) fn take_contacts(
        &mut self,
        from: MemberId,
        contacts: Vec<Contact>,
        participant: &Participant,
    ) {
        let is_new = |id| id != participant.id() && !participant.is_linked(id);
        for contact in contacts.into_iter().filter(|contact| is_new(contact.id)) {
            self.contacts.note_heard_of(contact, from);
        }
    }

    pub(super) fn introduce(&self, from: MemberId, to: MemberId, participant: &mut Participant) {
        participant.send(to, Packet::Contacts(Vec::from_iter(self.contacts.get(from).cloned())));
    }

    fn is_unmet(&self, index: usize, participant: &Participant) -> bool {
        self.meet[index].1.is_none_or(|id| id != participant.id() && !participant.is_linked(id))
    }

    /// Members of an elastic group go on dialling the addresses to meet at, since a process that
    /// restarts at one of them may know of no other.
    fn wanted(&self, participant: &Participant) -> Vec<Target> {
        if !participant.is_open() {
            return Vec::new();
        }
        let meet = (0..self.meet.len()).filter(|&index| self.is_unmet(index, participant));
        let members = participant.view().into_iter().flat_map(|view| &view.members);
        let processes = members.map(|member| member.id).chain(self.contacts.fresh());
        let unlinked = processes.filter(|&id| id != participant.id() && !participant.is_linked(id));
        meet.map(Target::Meet).chain(unlinked.map(Target::Process)).collect()
    }

    fn dial_wanted(&mut self, participant: &Participant) {
        let wanted = self.wanted(participant);
        self.dials.retain(|target, dial| dial.is_under_way || wanted.contains(target));
        for target in wanted {
            let address = match target {
                _ if self.dials.get(&target).is_some_and(|dial| dial.is_under_way) => None,
                Target::Meet(index) => Some(self.meet[index].0.clone()),
                Target::Process(id) => self.contacts.address(id),
            };
            let Some(address) = address else { continue };
            let first =
                Dial { began: Instant::now(), is_under_way: true, retry: RETRY, setback: None };
            self.dials.entry(target).or_insert(first).is_under_way = true;
            if let Target::Process(id) = target {
                self.contacts.set_fresh(id, false);
                self.steps.push(
                    sleep(ASK_TO_BE_DIALLED_AFTER).map(move |()| Step::Unanswered(id)).boxed(),
                );
            }
            let endpoint = self.endpoint.clone();
            let service = self.service.clone();
            self.steps.push(Box::pin(async move {
                let pipe = endpoint.connect_service(&address, &service).await;
                Step::Connected(Some((target, address)), pipe)
            }));
        }
    }

    fn take_step(&mut self, step: Step, participant: &mut Participant) -> Result<Option<Found>> {
        match step {
            Step::Connected(origin, Ok(pipe)) => self.greet(origin, pipe, participant),
            Step::Greeted(origin, Ok((pipe, hello))) => {
                return self.settle(origin, pipe, hello, false, participant);
            }
            Step::Welcomed(origin, Ok((pipe, hello))) => {
                return self.settle(origin, pipe, hello, true, participant);
            }
            Step::Connected(origin, Err(error))
            | Step::Greeted(origin, Err(error))
            | Step::Welcomed(origin, Err(error)) => {
                let is_meeting = matches!(origin, Some((Target::Meet(_), _)));
                if is_meeting && is_lasting(&error) && !participant.has_joined() {
                    return Err(error);
                }
                self.end_dial(&origin, Some(error));
            }
            Step::Paused(target) => {
                self.dials.entry(target).and_modify(|dial| dial.is_under_way = false);
            }
            Step::Unanswered(id) => {
                if let Some(introducer) = self.contacts.introducer(id) {
                    participant.send(introducer, Packet::Introduce(id));
                }
            }
        }
        Ok(None)
    }

    fn greet(&mut self, origin: Origin, mut pipe: Pipe, participant: &Participant) {
        let ours = Packet::Hello(participant.hello(pipe.peer().addr())).encode(None);
        let limit = self.endpoint.config().liveness_timeout;
        let exchange = async move {
            pipe.send(ours).await?;
            match next_packet(&mut pipe, limit).await? {
                Packet::Hello(theirs) => Ok((pipe, theirs)),
                _ => Err(Error::protocol("it does not begin with a hello").with_peer(pipe.peer())),
            }
        };
        self.steps.push(exchange.map(|greeted| Step::Greeted(origin, greeted)).boxed());
    }

    /// Decides what becomes of a pipe whose hellos have crossed.
    fn settle(
        &mut self,
        origin: Origin,
        mut pipe: Pipe,
        hello: Hello,
        is_welcomed: bool,
        participant: &Participant,
    ) -> Result<Option<Found>> {
        let id = hello.applicant.id;
        if let Some((Target::Meet(index), _)) = origin {
            self.meet[index].1 = Some(id);
        }
        let picks = participant.id() < id;
        let mut setback = None;
        match participant.judge(&hello) {
            _ if id == participant.id() || (picks && participant.is_linked(id)) => {}
            Err(Objection::Fatal(error)) => return Err(error.with_peer(pipe.peer())),
            Err(Objection::ForNow(error)) => setback = Some(error),
            Ok(()) if picks || is_welcomed => {
                self.end_dial(&origin, None);
                let contact = contact_of(pipe.peer(), &hello, origin.is_some());
                let dialled = origin.map(|(_, address)| address);
                return Ok(Some(Found { pipe, hello, contact, dialled }));
            }
            Ok(()) => {
                let limit = self.endpoint.config().liveness_timeout;
                let welcome = async move {
                    match next_packet(&mut pipe, limit).await? {
                        Packet::Welcome => Ok((pipe, hello)),
                        _ => Err(Error::protocol("it sends before it has welcomed the pipe")),
                    }
                };
                self.steps.push(welcome.map(|welcomed| Step::Welcomed(origin, welcomed)).boxed());
                return Ok(None);
            }
        }
        pipe.finish();
        self.end_dial(&origin, setback);
        Ok(None)
    }

    fn end_dial(&mut self, origin: &Origin, setback: Option<Error>) {
        let Some((target, _)) = *origin else { return };
        let Some(dial) = self.dials.get_mut(&target) else { return };
        if let Some(cause) = &setback {
            tracing::debug!(%cause, "no link to a process of a group yet");
        }
        dial.setback = setback;
        self.steps.push(sleep(dial.retry.next_pause()).map(move |()| Step::Paused(target)).boxed());
    }
}

async fn next_packet(pipe: &mut Pipe, limit: Duration) -> Result<Packet> {
    let (kind, text) = match timeout(limit, pipe.recv()).await {
        Ok(Ok(Some(message))) => return Ok(Packet::decode(message)?.0),
        Ok(Err(error)) => return Err(error),
        Ok(Ok(None)) => (ErrorKind::Closed, "it has declined the link"),
        Err(_) => (ErrorKind::TimedOut, "its group does not answer"),
    };
    Err(Error::new(kind, text).with_peer(pipe.peer()))
}
