//! The task's loop: takes requests and packets to the participant, and its packets to the links.

use std::{
    collections::BTreeMap,
    future::{pending, poll_fn},
    pin::{Pin, pin},
    sync::{Arc, OnceLock},
    task::{Context, Poll},
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, Sleep, sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::{
    finder::{Finder, Found},
    link::Link,
    meter::{Meter, Traffic},
    subgroups::{Subgroup, Subgroups},
};
use crate::{
    Address, Endpoint, Error, ErrorKind, Listener, Result, Tensor,
    cuda::Copies,
    group::{
        agreement::MemberId,
        member::{Measurements, Participant, Settings},
        protocol::{Packet, Parcel},
        request::{Ending, Request, Roster},
    },
};

/// A member that leaves the parent once it has joined a subgroup may do so before this one has.
const GRACE_AFTER_PARENT_LOSS: Duration = Duration::from_secs(2);

/// What is read from or written to one link in a turn: so many packets, or payloads of so many
/// bytes. Other tasks wait no longer than it takes to copy those.
const TURN_PACKETS: usize = 64;
const TURN_BYTES: usize = 384 << 10;

pub(in crate::group) enum Command {
    Request(Request),
    /// It is taken once the copies have ended. Later commands wait too, so that calls keep their order.
    AfterCopies(Copies, Request),
    Subgroup(Vec<u32>, oneshot::Sender<Result<Subgroup>>),
}

pub(in crate::group) struct Start {
    pub(in crate::group) settings: Settings,
    pub(in crate::group) listener: Listener,
    pub(in crate::group) service: String,
    pub(in crate::group) meet: Vec<Address>,
    pub(in crate::group) join_timeout: Duration,
    /// For a subgroup: see [`Subgroup::lost`].
    pub(in crate::group) parent_lost: Option<oneshot::Receiver<Error>>,
    /// Told once this process has joined. If that fails, it is dropped.
    pub(in crate::group) joined: oneshot::Sender<Option<Roster>>,
}

/// What the task tells every handle.
#[derive(Debug, Default)]
pub(in crate::group) struct Status {
    /// Set once the port is free for another join, and before any waiting caller is dropped.
    ending: OnceLock<Ending>,
    /// Cancelled when the task is over, and the peers have all that it sent.
    pub(in crate::group) finished: CancellationToken,
}

struct Task {
    participant: Participant,
    commands: mpsc::UnboundedReceiver<Command>,
    held: Option<Held>,
    finder: Finder,
    links: BTreeMap<MemberId, Link>,
    joining: Option<Joining>,
    subgroups: Subgroups,
    meter: Meter,
    round_trip: Duration,
    timer: Pin<Box<Sleep>>,
}

/// A request whose tensors are still coming from a GPU.
struct Held {
    copies: Copies,
    request: Request,
    deadline: Instant,
}

struct Joining {
    joined: oneshot::Sender<Option<Roster>>,
    timeout: Duration,
    deadline: Instant,
    founds_from: Option<Instant>,
    parent_lost: BoxFuture<'static, Error>,
}

impl Status {
    pub(in crate::group) fn has_ended(&self) -> bool {
        self.ending.get().is_some()
    }

    /// For a caller whose request the task has dropped.
    pub(in crate::group) fn ending(&self) -> Ending {
        let cut_short = || Error::new(ErrorKind::Closed, "the runtime of this group has ended");
        self.ending.get().cloned().unwrap_or_else(|| cut_short().into())
    }
}

/// Starts the task. It leaves the group once every sender is dropped.
pub(in crate::group) fn spawn(
    endpoint: &Endpoint,
    start: Start,
) -> (mpsc::UnboundedSender<Command>, Arc<Status>) {
    let (sender, commands) = mpsc::unbounded_channel();
    let status = Arc::<Status>::default();
    let finished = status.finished.clone().drop_guard();
    let work = run(endpoint.clone(), start, commands, status.clone());
    endpoint.service_tasks().spawn(work.map(move |()| drop(finished)));
    (sender, status)
}

async fn run(
    endpoint: Endpoint,
    start: Start,
    commands: mpsc::UnboundedReceiver<Command>,
    status: Arc<Status>,
) {
    let service = start.service.clone();
    let mut task = Task::new(&endpoint, start, commands);
    let tasks = endpoint.service_tasks();
    let mut stopping = pin!(tasks.stopping());
    let ending = loop {
        let turn = poll_fn(|cx| match stopping.poll_unpin(cx) {
            Poll::Ready(error) => Poll::Ready(Some(error.into())),
            Poll::Pending => task.turn(cx),
        });
        match turn.await {
            Some(ending) => break ending,
            None => tokio::task::yield_now().await,
        }
    };

    let Task { mut participant, commands, held, finder, links, joining, mut subgroups, .. } = task;
    drop(finder);
    if let Ending::Failed(error) = &ending {
        tracing::debug!(%error, "out of a group");
        subgroups.note_failure(error);
    }
    match (&ending, participant.last_counted()) {
        (Ending::Failed(error), Some(op)) if error.kind() == ErrorKind::Evicted => {
            endpoint.evictions().insert(service, op);
        }
        (_, Some(_)) => {
            endpoint.evictions().remove(&service);
        }
        (_, None) => {}
    }
    let _ = status.ending.set(ending);
    let closes = links.into_iter().map(|(id, link)| link.close(participant.last_packets(id)));
    let mut closes = pin!(join_all(closes));
    // The last packets are queued before any caller can learn of the ending, and shut down.
    let is_closed = poll_fn(|cx| Poll::Ready(closes.poll_unpin(cx).is_ready())).await;
    drop((participant, commands, held, joining));
    if !is_closed {
        tokio::select! {
            biased;
            _ = closes => {}
            _ = tasks.stopping() => {}
        }
    }
}

impl Task {
    fn new(endpoint: &Endpoint, start: Start, commands: mpsc::UnboundedReceiver<Command>) -> Self {
        let Start { settings, listener, service, meet, join_timeout, parent_lost, joined } = start;
        let parent_lost = async move {
            let Some(lost) = parent_lost else { return pending().await };
            let Ok(error) = lost.await else { return pending().await };
            sleep(GRACE_AFTER_PARENT_LOSS).await;
            error
        };
        let now = Instant::now();
        let joining = Joining {
            joined,
            timeout: join_timeout,
            deadline: now + join_timeout,
            founds_from: None,
            parent_lost: parent_lost.boxed(),
        };
        Self {
            participant: Participant::new(settings),
            commands,
            held: None,
            finder: Finder::new(endpoint.clone(), service, listener, meet),
            links: BTreeMap::new(),
            joining: Some(joining),
            subgroups: Subgroups::default(),
            meter: Meter::default(),
            round_trip: Duration::ZERO,
            timer: Box::pin(sleep_until(now)),
        }
    }

    /// Gives the ending, or `None` if another turn is due at once.
    fn turn(&mut self, cx: &mut Context<'_>) -> Poll<Option<Ending>> {
        let now = Instant::now();
        self.take_commands(cx, now);
        let mut changed = self.read(cx, now);
        changed |= self.find_links(cx, now);
        self.advance_joining(cx, now);
        let measured = self.measure(now);
        changed |= self.participant.advance(measured, now);
        if let Some(Joining { joined, .. }) =
            self.joining.take_if(|_| self.participant.has_joined())
        {
            let _ = joined.send(self.participant.roster());
        }
        changed |= self.write(cx);
        if let Some(ending) = self.participant.ending() {
            return Poll::Ready(Some(ending.clone()));
        }
        if changed || self.set_timer(cx, now) { Poll::Ready(None) } else { Poll::Pending }
    }

    fn take_commands(&mut self, cx: &mut Context<'_>, now: Instant) {
        while self.take_held(cx, now)
            && let Poll::Ready(command) = self.commands.poll_recv(cx)
        {
            match command {
                Some(Command::AfterCopies(copies, request)) => {
                    let deadline = now + request.timeout().unwrap_or_default();
                    self.held = Some(Held { copies, request, deadline });
                }
                Some(Command::Request(request)) => self.participant.take_request(request, now),
                Some(Command::Subgroup(ranks, reply)) => {
                    let view = self.participant.view().expect("a handle with a rank has a view");
                    let me = self.participant.id();
                    let _ = reply.send(self.subgroups.prepare(&ranks, me, view, &self.links));
                }
                None => return self.participant.take_request(Request::Leave, now),
            }
        }
    }

    /// Takes the request that waits for its tensors, if they have come. Returns whether none waits now.
    fn take_held(&mut self, cx: &Context<'_>, now: Instant) -> bool {
        let Some(Held { copies, deadline, .. }) = &self.held else { return true };
        if now >= *deadline {
            copies.stop_waiting();
        }
        let Poll::Ready(copied) = copies.poll(cx) else { return false };
        match (copied, self.held.take().expect("it was just seen").request) {
            (Ok(()), request) => self.participant.take_request(request, now),
            (Err(error), Request::Collective(mut call)) => {
                call.spoil(&error);
                self.participant.take_request(Request::Collective(call), now);
            }
            (Err(error), request) => request.refuse(error),
        }
        true
    }

    fn find_links(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let found = self.finder.poll(cx, &mut self.participant).unwrap_or_else(|error| {
            self.participant.end(error.into());
            None
        });
        let Some(Found { pipe, hello, contact, dialled }) = found else { return false };
        let id = contact.id;
        self.drop_link(
            id,
            Error::new(ErrorKind::PeerLost, "it has lost the link, and made another"),
        );
        let addr = contact.addr;
        let others = self.finder.note_link(contact, self.links.keys().copied(), &self.participant);
        self.participant.link_up(hello, addr, others, now);
        self.round_trip = self.round_trip.max(pipe.stats().min_round_trip());
        self.links.insert(id, Link::new(pipe, dialled));
        self.meter.pause();
        true
    }

    fn drop_link(&mut self, id: MemberId, cause: Error) {
        let Some(link) = self.links.remove(&id) else { return };
        let cause = cause.with_peer(link.peer());
        if cause.kind() != ErrorKind::Closed {
            self.finder.note_broken(id);
        }
        self.subgroups.note_loss(id, &cause);
        self.participant.link_down(id, cause);
        self.meter.pause();
    }

    /// Returns whether any link had anything.
    fn read(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let mut changed = false;
        let mut broken = Vec::new();
        for (&id, link) in &mut self.links {
            let mut budget = Budget::default();
            while budget.is_left()
                && self.participant.ending().is_none()
                && let Poll::Ready(parcel) = link.poll_recv(cx)
            {
                changed = true;
                let taken = parcel.and_then(|parcel| {
                    budget.spend(&parcel);
                    match parcel.0 {
                        Packet::Contacts(all) => {
                            self.finder.take_contacts(id, all, &self.participant)
                        }
                        Packet::Introduce(to) => {
                            self.finder.introduce(id, to, &mut self.participant)
                        }
                        _ => return self.participant.receive(id, parcel, now),
                    }
                    Ok(())
                });
                if let Err(cause) = taken {
                    broken.push((id, cause));
                    break;
                }
            }
        }
        broken.into_iter().for_each(|(id, cause)| self.drop_link(id, cause));
        changed
    }

    /// Returns whether any link took anything.
    fn write(&mut self, cx: &mut Context<'_>) -> bool {
        let mut changed = false;
        for (&id, link) in &mut self.links {
            let mut budget = Budget::default();
            while budget.is_left()
                && self.participant.ending().is_none()
                && link.has_room(cx)
                && let Some(parcel) = self.participant.next_parcel(id, link.load(cx))
            {
                changed = true;
                budget.spend(&parcel);
                if let Err(error) = link.send(parcel) {
                    self.participant.end(error.into());
                }
            }
        }
        changed
    }

    fn advance_joining(&mut self, cx: &mut Context<'_>, now: Instant) {
        let Some(joining) = &mut self.joining else { return };
        joining.founds_from = self.finder.awaits_answers_until(&self.participant);
        self.participant.allow_founding(joining.founds_from.is_none_or(|time| now >= time));
        if let Poll::Ready(error) = joining.parent_lost.poll_unpin(cx) {
            self.participant.end(error.into());
        } else if now >= joining.deadline {
            let (timeout, cause) = (joining.timeout, self.participant.describe_wait());
            let text = format!("cannot join the group within {timeout:?}: {cause}");
            let mut error = Error::new(ErrorKind::TimedOut, text);
            if let Some(setback) = self.finder.setback(&self.participant) {
                error = error.note(&setback.to_string());
            }
            self.participant.end(error.into());
        }
    }

    fn measure(&mut self, now: Instant) -> Measurements {
        let totals = || {
            let mut totals = Traffic::default();
            for stats in self.links.values().map(Link::stats) {
                totals.sent += stats.bytes_sent();
                totals.received += stats.bytes_received();
            }
            totals
        };
        match self.participant.measurable() {
            Some(op) => self.meter.observe(op, now, totals),
            None => self.meter.pause(),
        }
        Measurements { rate: self.meter.rate(), round_trip: self.round_trip }
    }

    /// Returns whether a deadline has passed already.
    fn set_timer(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let joining = self
            .joining
            .iter()
            .flat_map(|wait| wait.founds_from.into_iter().chain([wait.deadline]));
        let own =
            joining.chain(self.held.as_ref().map(|held| held.deadline)).filter(|&time| time > now);
        let Some(deadline) = own.chain(self.participant.next_deadline(now)).min() else {
            return false;
        };
        // Each operation has a later deadline than the last. To wake early once costs less than to
        // move the timer for each.
        if deadline < self.timer.deadline() || self.timer.deadline() <= now {
            self.timer.as_mut().reset(deadline);
        }
        self.timer.poll_unpin(cx).is_ready()
    }
}

/// What one link has had of a turn.
#[derive(Default)]
struct Budget {
    packets: usize,
    bytes: usize,
}

impl Budget {
    fn is_left(&self) -> bool {
        self.packets < TURN_PACKETS && self.bytes < TURN_BYTES
    }

    fn spend(&mut self, (_, payload): &Parcel) {
        self.packets += 1;
        self.bytes += payload.as_ref().map_or(0, Tensor::byte_len);
    }
}
