//! Tagged messages between two members. They need no agreement, and wait for no collective.
//!
//! A message is an offer and then pieces. While the receiver has room, the pieces follow at once.
//! Otherwise they wait until a `recv` wants them.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
};

use tokio::time::Instant;

use super::{lineup::Lineup, peers::Peers};
use crate::{
    Encoding, Error, ErrorKind, Result, Role, Tensor, TensorSpec,
    group::{
        agreement::MemberId,
        data::{Destination, pack, unpack},
        protocol::{Offer, Packet, Parcel},
        request::{Done, Receive, Received, Reply, Send, gone},
        signature::Described,
    },
};

/// How much of one member's messages may wait for their `recv`.
const WINDOW: u64 = 8 << 20;

/// The memory that a message, or a tensor of it, takes beyond its elements.
const OVERHEAD: u64 = 256;

#[derive(Default)]
pub(super) struct Mailbox {
    offers_made: u64,
    offers_taken: u64,
    outgoing: Vec<Outgoing>,
    /// In the order of their offers, which is the order in which they are matched.
    incoming: VecDeque<Incoming>,
    receives: Vec<(Receive, Instant)>,
    /// What each member has charged this one, and the other way round.
    spent: BTreeMap<MemberId, u64>,
    held: BTreeMap<MemberId, u64>,
    /// Whether anything has happened that may match a receive with a message.
    may_match: bool,
}

struct Outgoing {
    request: Send,
    to: MemberId,
    number: u64,
    unsent: Range<usize>,
    /// Set until the receiver has room for it, or wants it.
    deadline: Option<Instant>,
}

struct Incoming {
    /// Its place among all the messages that have come here.
    arrival: u64,
    from: u32,
    tag: u64,
    /// The sender and its number for the offer, unless their link has ended since.
    origin: Option<(MemberId, u64)>,
    cost: u64,
    encoding: Encoding,
    body: Body,
}

enum Body {
    Offered(Vec<TensorSpec>),
    /// With the elements that have yet to come.
    Arriving(Destination, Range<usize>),
    Whole(Vec<Tensor>),
}

/// This member's own calls.
impl Mailbox {
    pub(super) fn send(&mut self, request: Send, lineup: &Lineup, peers: &mut Peers, now: Instant) {
        let to = lineup.place_of_rank(request.to).map(|place| lineup.members[place].id);
        let Some(to) = to.filter(|&to| peers.is_linked(to)) else {
            return request.caller.answer(None, Err(gone(request.to)));
        };
        let flattened = &request.source.flattened;
        let spent = self.spent.entry(to).or_default();
        let cost = cost(flattened.specs());
        let charged = *spent + cost <= WINDOW;
        if charged {
            *spent += cost;
        }
        self.offers_made += 1;
        let number = self.offers_made;
        let tensors = flattened.specs().iter().map(Described::unnamed).collect();
        let offer =
            Offer { number, tag: request.tag, tensors, encoding: request.encoding, charged };
        peers.send(to, Packet::Offer(offer));
        let deadline = (!charged).then(|| now + request.caller.timeout);
        self.outgoing.push(Outgoing { unsent: flattened.all(), request, to, number, deadline });
    }

    pub(super) fn receive(&mut self, request: Receive, now: Instant) {
        let deadline = now + request.caller.timeout;
        self.receives.push((request, deadline));
        self.may_match = true;
    }

    pub(super) fn put_back(&mut self, Received { arrival, from, tag, tensors }: Received) {
        let body = Body::Whole(tensors);
        let encoding = Encoding::Exact;
        let place = self.incoming.partition_point(|other| other.arrival < arrival);
        self.incoming
            .insert(place, Incoming { arrival, from, tag, origin: None, cost: 0, encoding, body });
        self.may_match = true;
    }

    /// A receive was dropped, or the members have changed.
    pub(super) fn look_again(&mut self) {
        self.may_match = true;
    }

    /// Whether a member that wants to leave must wait for a message that is on its way.
    pub(super) fn is_busy(&self) -> bool {
        let is_arriving = |message: &Incoming| matches!(message.body, Body::Arriving(..));
        self.outgoing.iter().any(|send| send.deadline.is_none() || send.request.caller.is_waiting())
            || (!self.receives.is_empty() && self.incoming.iter().any(is_arriving))
    }

    /// The next deadline after `now`. One that has passed belongs to a receive that is being served.
    pub(super) fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let sends = self.outgoing.iter().filter_map(|send| send.deadline);
        let receives = self.receives.iter().map(|(_, deadline)| *deadline);
        sends.chain(receives).filter(|&deadline| deadline > now).min()
    }

    /// Answers what can be. `may_send` says whether any rank that a receive names could yet send.
    pub(super) fn advance(
        &mut self,
        may_send: impl Fn(Option<u32>) -> bool,
        peers: &mut Peers,
        now: Instant,
    ) -> Result<()> {
        let is_overdue =
            |send: &mut Outgoing| send.deadline.is_some_and(|deadline| deadline <= now);
        for Outgoing { request, to, number, .. } in self.outgoing.extract_if(.., is_overdue) {
            peers.send(to, Packet::Withdraw(number));
            let Send { to, tag, caller, .. } = request;
            let text = format!("it did not call recv for tag {tag} within {:?}", caller.timeout);
            caller.answer(
                None,
                Err(Error::new(ErrorKind::TimedOut, text).with_rank(Role::Member, to)),
            );
        }
        let any_overdue = self.receives.iter().any(|(_, deadline)| *deadline <= now);
        if !std::mem::take(&mut self.may_match) && !any_overdue {
            return Ok(());
        }

        // Each receive, oldest first, claims the first message that suits it and is not claimed.
        let mut claimed = vec![false; self.incoming.len()];
        let mut receives = std::mem::take(&mut self.receives).into_iter();
        while let Some((request, deadline)) = receives.next() {
            if !request.caller.is_waiting() {
                continue;
            }
            let suits = |(message, claimed): (&Incoming, &bool)| {
                !claimed
                    && message.tag == request.tag
                    && request.from.is_none_or(|from| from == message.from)
            };
            let Some(index) = self.incoming.iter().zip(&claimed).position(suits) else {
                match unmatched(&request, may_send(request.from), deadline <= now) {
                    Some(error) => request.caller.answer(None, Err(error)),
                    None => self.receives.push((request, deadline)),
                }
                continue;
            };
            if let Err(error) = self.incoming[index].want(peers) {
                // The callers that are left must learn of this as the group's ending.
                self.receives.push((request, deadline));
                self.receives.extend(receives);
                return Err(error);
            }
            if !matches!(self.incoming[index].body, Body::Whole(_)) {
                claimed[index] = true;
                self.receives.push((request, deadline));
            } else if self.deliver(index, request, peers) {
                claimed.remove(index);
            }
        }
        Ok(())
    }

    /// Gives a whole message to a receive. Returns false, and keeps it, if that was just dropped.
    fn deliver(&mut self, index: usize, request: Receive, peers: &mut Peers) -> bool {
        let Incoming { arrival, from, body: Body::Whole(tensors), origin, cost, .. } =
            &self.incoming[index]
        else {
            return false;
        };
        let done = Done {
            arrival: *arrival,
            contributors: vec![*from],
            received: tensors.clone(),
            ..Done::default()
        };
        if request.caller.reply.send(Reply { roster: None, result: Ok(done) }).is_err() {
            return false;
        }
        if let Some((sender, _)) = origin.filter(|_| *cost > 0) {
            self.held.entry(sender).and_modify(|held| *held -= cost);
            peers.send(sender, Packet::Taken(*cost));
        }
        self.incoming.remove(index);
        true
    }
}

/// Packets, and links.
impl Mailbox {
    pub(super) fn take_offer(
        &mut self,
        sender: MemberId,
        from: u32,
        offer: Offer,
        peers: &mut Peers,
    ) -> Result<()> {
        let Offer { number, tag, tensors, encoding, charged } = offer;
        let specs = Described::specs(&tensors, encoding)?;
        let cost = if charged { cost(&specs) } else { 0 };
        let held = self.held.entry(sender).or_default();
        if cost > WINDOW - *held {
            return Err(Error::protocol("it sends messages beyond its credit"));
        }
        *held += cost;
        let origin = Some((sender, number));
        self.offers_taken += 1;
        let arrival = self.offers_taken;
        let mut message =
            Incoming { arrival, from, tag, origin, cost, encoding, body: Body::Offered(specs) };
        if charged {
            message.make_room(peers)?;
        }
        self.incoming.push_back(message);
        self.may_match = true;
        Ok(())
    }

    pub(super) fn take_piece(
        &mut self,
        sender: MemberId,
        number: u64,
        payload: Tensor,
        peers: &mut Peers,
    ) -> Result<()> {
        let mut newest_first = self.incoming.iter_mut().rev();
        let Some(message) = newest_first.find(|message| message.origin == Some((sender, number)))
        else {
            return Ok(());
        };
        let undue = || Error::protocol("it sends a piece that is not due");
        let Body::Arriving(destination, rest) = &mut message.body else { return Err(undue()) };
        let chunk = destination.flattened.first_chunk(rest, message.encoding).ok_or_else(undue)?;
        destination.write(&chunk, &unpack(payload, &chunk, message.encoding)?)?;
        rest.start = chunk.elements.end;
        self.may_match |= message.finish_if_whole(peers);
        Ok(())
    }

    pub(super) fn take_want(&mut self, receiver: MemberId, number: u64) {
        if let Some(index) = self.find_outgoing(receiver, number) {
            self.outgoing[index].deadline = None;
        }
    }

    pub(super) fn take_withdrawal(&mut self, sender: MemberId, number: u64) {
        self.incoming.retain(|message| message.origin != Some((sender, number)));
        self.may_match = true;
    }

    pub(super) fn take_arrival(&mut self, receiver: MemberId, number: u64) {
        if let Some(index) = self.find_outgoing(receiver, number) {
            self.outgoing.remove(index).request.caller.answer(None, Ok(Done::default()));
        }
    }

    pub(super) fn take_credit(&mut self, receiver: MemberId, bytes: u64) {
        self.spent.entry(receiver).and_modify(|spent| *spent = spent.saturating_sub(bytes));
    }

    /// The next piece for the member `to`, from the message that is nearest to its end.
    pub(super) fn next_parcel(&mut self, to: MemberId) -> Result<Option<Parcel>> {
        let flowing =
            self.outgoing.iter_mut().filter(|send| send.to == to && send.deadline.is_none());
        let unfinished = flowing.filter(|send| !send.unsent.is_empty());
        let Some(send) = unfinished.min_by_key(|send| send.unsent.len()) else { return Ok(None) };
        let Send { source, encoding, .. } = &send.request;
        let chunk = source.flattened.first_chunk(&send.unsent, *encoding).expect("some is unsent");
        send.unsent.start = chunk.elements.end;
        Ok(Some((Packet::Piece(send.number), Some(pack(source, &chunk, *encoding, None)?))))
    }

    /// The link to `peer` has ended, or it is a member no more. Its whole messages are kept.
    pub(super) fn lose(&mut self, peer: MemberId) {
        for Outgoing { request, .. } in self.outgoing.extract_if(.., |send| send.to == peer) {
            let error = gone(request.to).note("the message may or may not have arrived");
            request.caller.answer(None, Err(error));
        }
        self.incoming.retain_mut(|message| {
            let was_from_peer = message.origin.take_if(|(sender, _)| *sender == peer).is_some();
            !was_from_peer || matches!(message.body, Body::Whole(_))
        });
        self.spent.remove(&peer);
        self.held.remove(&peer);
        self.may_match = true;
    }

    /// A newcomer has taken `rank`, so what its last holder sent must not pass for the newcomer's.
    pub(super) fn forget_rank(&mut self, rank: u32) {
        let before = self.incoming.len();
        self.incoming.retain(|message| message.from != rank);
        if let count @ 1.. = before - self.incoming.len() {
            tracing::warn!(rank, count, "dropped a lost member's messages, as its rank is taken");
        }
    }

    fn find_outgoing(&self, to: MemberId, number: u64) -> Option<usize> {
        self.outgoing.iter().position(|send| send.to == to && send.number == number)
    }
}

impl Incoming {
    /// Asks for the pieces, if they wait for that.
    fn want(&mut self, peers: &mut Peers) -> Result<()> {
        if let (Body::Offered(_), Some((sender, number))) = (&self.body, self.origin) {
            peers.send(sender, Packet::Want(number));
            self.make_room(peers)?;
        }
        Ok(())
    }

    fn make_room(&mut self, peers: &mut Peers) -> Result<()> {
        if let Body::Offered(specs) = &self.body {
            let destination = Destination::allocate(specs.clone())?;
            let all = destination.flattened.all();
            self.body = Body::Arriving(destination, all);
            self.finish_if_whole(peers);
        }
        Ok(())
    }

    fn finish_if_whole(&mut self, peers: &mut Peers) -> bool {
        let Body::Arriving(destination, rest) = &self.body else { return false };
        if !rest.is_empty() {
            return false;
        }
        self.body = Body::Whole(destination.take_tensors().into_iter().map(Tensor::from).collect());
        if let Some((sender, number)) = self.origin {
            peers.send(sender, Packet::Arrived(number));
        }
        true
    }
}

fn cost(specs: &[TensorSpec]) -> u64 {
    specs.iter().fold(OVERHEAD, |sum, spec| sum.saturating_add(spec.byte_len() as u64 + OVERHEAD))
}

/// Why a receive that no message suits fails, if it does.
fn unmatched(request: &Receive, may_come: bool, is_overdue: bool) -> Option<Error> {
    let Receive { from, tag, caller } = request;
    if !may_come {
        let alone = || Error::new(ErrorKind::PeerLost, "the group has no other member");
        return Some(from.map_or_else(alone, gone));
    }
    if !is_overdue {
        return None;
    }
    let text = format!("no message with tag {tag} came within {:?}", caller.timeout);
    let error = Error::new(ErrorKind::TimedOut, text);
    Some(from.map_or(error.clone(), |from| error.with_rank(Role::Member, from)))
}
