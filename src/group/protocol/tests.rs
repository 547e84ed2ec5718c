use super::*;
use crate::{
    DType, ErrorKind, Role,
    group::{
        agreement::{Ballot, GivenUp, Message as Vote, Report},
        data::ReduceOp,
        signature::{Kind, Signature},
    },
};

/// One of each kind, in the order of `golden.txt`.
fn packets() -> Vec<Packet> {
    let applicant = Applicant { id: 7, is_witness: false, wanted_rank: Some(1) };
    let addr: SocketAddr = "10.0.0.1:30050".parse().unwrap();
    let given_up = vec![GivenUp { op: 3, reason: "late".to_owned() }];
    let view = View { given_up: given_up.clone(), ..View::found(7, &[applicant]) };
    let tensors = vec![Described("w".to_owned(), DType::BF16, vec![2, 3])];
    let call = |kind| {
        let call = Call {
            signature: Signature {
                kind,
                encoding: Encoding::Int8,
                tensors: tensors.clone(),
                ranks: vec![1],
            },
            problem: None,
            announced: Vec::new(),
            rate: 1000,
            checks_state: true,
            state_hash: Some([5, 6]),
        };
        Packet::Call { view: 1, op: 2, call }
    };
    let mut packets = vec![
        Packet::Hello(Hello {
            applicant,
            group: None,
            size: Some(4),
            is_elastic: true,
            evicted_after: 0,
            listens_on: addr,
            sees: addr.ip(),
        }),
        Packet::Welcome,
        Packet::Contacts(vec![Contact { id: 7, addr, name: Some("a".to_owned()) }]),
        Packet::Introduce(7),
        Packet::Founders(Some(vec![7, 8])),
        Packet::View(view.clone()),
        Packet::Ready { linked: [7].into(), state: tensors.clone() },
        Packet::Refused("no".to_owned()),
        Packet::Failed(Failure(Error::new(ErrorKind::PeerLost, "gone").about(Role::Member, 2))),
        Packet::Part { view: 1, op: 2, charged: true },
        Packet::Result { view: 1, op: 2 },
        Packet::Credit { view: 1, bytes: 300 },
        Packet::Offer(Offer {
            number: 1,
            tag: 9,
            tensors: tensors.clone(),
            encoding: Encoding::Exact,
            charged: false,
        }),
        Packet::Want(1),
        Packet::Withdraw(1),
        Packet::Piece(1),
        Packet::Arrived(1),
        Packet::Taken(300),
    ];
    let ballot = Ballot { round: 2, leader: 7 };
    let report = Report {
        have: 2,
        is_leaving: false,
        unreachable: [8].into(),
        applicants: vec![applicant],
        given_up,
    };
    let votes = [
        Vote::Have(2),
        Vote::Report(report),
        Vote::Prepare(ballot),
        Vote::Promise(ballot, Some((ballot, view.clone()))),
        Vote::Propose(ballot, view),
        Vote::Accepted(ballot),
        Vote::Outbid(ballot),
    ];
    packets.extend(votes.map(|message| Packet::Agreement { view: 1, message }));
    let kinds = [
        Kind::AllReduce(ReduceOp::Sum),
        Kind::Reduce(ReduceOp::BitXor, 1),
        Kind::Broadcast(1),
        Kind::AllGather,
        Kind::Gather(1),
        Kind::Scatter(1),
        Kind::ReduceScatter(ReduceOp::Mean),
        Kind::AllToAll,
        Kind::Barrier,
        Kind::Sync,
    ];
    packets.extend(kinds.map(call));
    packets
}

fn decode(packet: &Packet, metadata: &[u8]) -> Result<Packet> {
    let mut message = Message::new().with_metadata(metadata.to_vec());
    if packet.is_chunk() {
        message = message.with_tensor("", vec![0_u8].into());
    }
    Ok(Packet::decode(message)?.0)
}

/// `golden.txt` is the wire format. Lines may be added, but none may change.
#[test]
fn each_packet_has_its_literal_bytes() {
    let lines =
        packets().into_iter().map(|packet| hex::encode(packet.encode(None).metadata()) + "\n");
    assert_eq!(String::from_iter(lines), include_str!("../golden.txt"));
}

#[test]
fn a_packet_is_read_whole_and_refused_if_it_is_cut_or_padded() {
    for packet in packets() {
        let message = packet.encode(None);
        let bytes = &message.metadata()[..];
        let again = decode(&packet, bytes).unwrap();
        assert_eq!(again.encode(None).metadata(), message.metadata());
        let padded = [bytes, &[0]].concat();
        for wrong in (0..bytes.len()).map(|cut| &bytes[..cut]).chain([&padded[..]]) {
            assert_eq!(decode(&packet, wrong).unwrap_err().kind(), ErrorKind::Protocol);
        }
    }
}
