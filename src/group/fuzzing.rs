//! The properties that the fuzz targets assert of groups.

use std::{collections::BTreeSet, time::Duration};

use arbitrary::{Result, Unstructured};
use tokio::{sync::oneshot, time::Instant};

use super::{
    agreement::{self, Applicant, GivenUp, Report, View},
    data::{ReduceOp, Source},
    member::{Load, Measurements, Participant, Settings},
    protocol::{Hello, Offer, Packet, Parcel},
    request::{Caller, Collective, Receive, Request},
    signature::{Call, Described, Kind, Signature},
};
use crate::{DType, Encoding, Message, Tensor, TensorMut};

/// Any metadata is read without a panic or a stack overflow, and what is read survives being
/// written again.
pub(crate) fn packet(data: &[u8]) {
    let plain = Message::new().with_metadata(data.to_vec());
    let nested = Message::new().with_metadata(data[..data.len().min(4)].repeat(20_000));
    for message in [plain.clone().with_tensor("", vec![1_u8].into()), plain, nested] {
        if let Ok((packet, payload)) = Packet::decode(message) {
            let again = Packet::decode(packet.encode(payload.clone()));
            assert_eq!(again.expect("it was just written"), (packet, payload));
        }
    }
}

/// Whatever its two peers say while it makes calls of its own, a member neither panics nor spins,
/// and says only what can be decoded.
pub(crate) fn member(data: &[u8]) {
    let _ = play(&mut Unstructured::new(data));
}

fn play(dice: &mut Unstructured<'_>) -> Result<()> {
    let mut now = Instant::now();
    let addr = ([127, 0, 0, 1], 1).into();
    let is_elastic = dice.arbitrary()?;
    let patience = Duration::from_secs(5);
    let me = applicant(0);
    let settings = Settings {
        me,
        listens_on: addr,
        size: Some(3),
        is_elastic,
        evicted_after: 0,
        min_size: 1,
        patience,
    };
    let mut member = Participant::new(settings);
    let hello = member.hello(addr);
    let hello_of = |id| Hello { applicant: applicant(id), ..hello.clone() };
    member.link_up(hello_of(1), addr, Vec::new(), now);
    member.link_up(hello_of(2), addr, Vec::new(), now);
    let mut view = View::found(0, &[0, 1, 2].map(applicant));
    member.receive(1, (Packet::View(view.clone()), None), now).expect("the view is sound");

    let mut replies = Vec::new();
    let mut calls = Vec::new();
    while member.ending().is_none() && !dice.is_empty() {
        let peer = dice.int_in_range(1..=3)?;
        match dice.int_in_range(0..=9)? {
            0 | 1 => {
                let (reply, receiver) = oneshot::channel();
                let request = request(dice, Caller { timeout: patience, reply })?;
                if let Request::Collective(call) = &request {
                    calls.push(call.signature.clone());
                }
                member.take_request(request, now);
                replies.push(receiver);
            }
            2 if member.is_linked(peer) => member.link_down(peer, crate::Error::protocol("")),
            2 => member.link_up(hello_of(peer), addr, Vec::new(), now),
            3 => now += Duration::from_millis(dice.int_in_range(0..=3000)?),
            _ => {
                if let Err(error) = member.receive(peer, parcel(dice, &view, &calls)?, now) {
                    member.link_down(peer, error);
                }
            }
        }
        let mut turns = 0..1000;
        while member.advance(Measurements::default(), now) {
            turns.next().expect("it spins");
        }
        for peer in 1..=3 {
            while let Some((packet, payload)) = member.next_parcel(peer, Load::Crowded) {
                Packet::decode(packet.encode(payload)).expect("its own packets are sound");
            }
        }
        view = member.view().expect("it has entered one").clone();
    }
    Ok(())
}

fn applicant(id: u64) -> Applicant {
    Applicant { id, is_witness: false, wanted_rank: None }
}

/// Small numbers are far more often valid, and the largest finds overflows.
fn number(dice: &mut Unstructured<'_>) -> Result<u64> {
    dice.choose(&[1, 1, 2, 0, 3, 300, u64::MAX]).copied()
}

fn tensor(dice: &mut Unstructured<'_>) -> Result<TensorMut> {
    let dtype = *dice.choose(&[DType::F32, DType::F32, DType::U8])?;
    Ok(TensorMut::zeros(dtype, &[*dice.choose(&[2, 2, 0, 6, 12_000, 36_000])?])
        .expect("it is small"))
}

fn described(dice: &mut Unstructured<'_>) -> Result<Vec<Described>> {
    (0..dice.int_in_range(0..=2)?).map(|_| Ok(Described::unnamed(tensor(dice)?.spec()))).collect()
}

fn request(dice: &mut Unstructured<'_>, caller: Caller) -> Result<Request> {
    let kind = match dice.int_in_range(0..=8)? {
        0 => return Ok(Request::Receive(Receive { from: None, tag: 1, caller })),
        1 => Kind::Sync,
        2 => Kind::AllGather,
        3 => Kind::Broadcast(dice.int_in_range(0..=2)?),
        4 => Kind::Reduce(ReduceOp::Max, dice.int_in_range(0..=2)?),
        5 => Kind::AllToAll,
        _ => Kind::AllReduce(ReduceOp::Sum),
    };
    let tensor = tensor(dice)?;
    let tensors = vec![Described::unnamed(tensor.spec())];
    let signature = Signature { kind, encoding: Encoding::Exact, tensors, ranks: vec![0] };
    let source = Source::lent(std::sync::Mutex::new(vec![tensor]).into());
    let checks_state = kind == Kind::Sync && dice.arbitrary()?;
    let call =
        Collective { signature, problem: None, checks_state, source, feedback: None, caller };
    Ok(Request::Collective(call))
}

/// `calls` are the signatures of the member's own, by their numbers.
fn parcel(dice: &mut Unstructured<'_>, current: &View, calls: &[Signature]) -> Result<Parcel> {
    let (view, op) = (current.number, number(dice)?);
    let packet = match dice.int_in_range(0..=15)? {
        0..=3 if !calls.is_empty() => {
            let call = Call {
                signature: calls[(op.saturating_sub(1) % calls.len() as u64) as usize].clone(),
                problem: None,
                announced: described(dice)?,
                rate: number(dice)?,
                checks_state: dice.ratio(1, 8)?,
                state_hash: dice.arbitrary()?,
            };
            Packet::Call { view, op, call }
        }
        4 | 5 => Packet::Part { view, op, charged: dice.arbitrary()? },
        6 => Packet::Result { view, op },
        7 => Packet::Credit { view, bytes: op },
        8 => {
            let tensors = described(dice)?;
            let encoding = *dice.choose(&[Encoding::Exact, Encoding::Int8])?;
            Packet::Offer(Offer {
                number: op,
                tag: 1,
                tensors,
                encoding,
                charged: dice.arbitrary()?,
            })
        }
        9 => Packet::Piece(op),
        10 => dice.choose(&[Packet::Withdraw, Packet::Taken, Packet::Want, Packet::Arrived])?(op),
        11 => Packet::Ready { linked: BTreeSet::from([0, 1, 2]), state: described(dice)? },
        12 => Packet::View(next_view(dice, current)?),
        _ => Packet::Agreement { view, message: agreement_message(dice, current)? },
    };
    let payload = if packet.is_chunk() { Some(Tensor::from(tensor(dice)?)) } else { None };
    Ok((packet, payload))
}

fn next_view(dice: &mut Unstructured<'_>, current: &View) -> Result<View> {
    let mut view = current.clone();
    view.number = view.number.saturating_add(number(dice)?);
    view.cut = number(dice)?;
    view.members.truncate(dice.int_in_range(0..=4)?);
    if dice.arbitrary()? {
        view.given_up.push(GivenUp { op: number(dice)?, reason: String::new() });
    }
    Ok(view)
}

fn agreement_message(dice: &mut Unstructured<'_>, current: &View) -> Result<agreement::Message> {
    use agreement::{Ballot, Message};
    let round = *dice.choose(&[1, 2, u32::MAX])?;
    let ballot = Ballot { round, leader: dice.int_in_range(0..=1)? };
    Ok(match dice.int_in_range(0..=6)? {
        0 => Message::Have(number(dice)?),
        1 => Message::Report(Report { have: number(dice)?, ..Report::default() }),
        2 => Message::Prepare(ballot),
        3 => Message::Promise(ballot, None),
        4 => Message::Promise(ballot, Some((ballot, next_view(dice, current)?))),
        5 => Message::Propose(ballot, next_view(dice, current)?),
        _ => Message::Accepted(ballot),
    })
}
