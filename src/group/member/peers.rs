//! The processes to which there is a link, and the packets that wait to go to each.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::SocketAddr,
};

use crate::group::{
    agreement::MemberId,
    protocol::{Hello, Packet},
    signature::Described,
};

#[derive(Default)]
pub(super) struct Peers(pub(super) BTreeMap<MemberId, Peer>);

pub(super) struct Peer {
    pub(super) hello: Hello,
    /// Where it listens, as this process would dial it.
    pub(super) addr: SocketAddr,
    /// Whom it would found the group with. `None` unless it has said that it knows of no group.
    pub(super) founders: Option<Vec<MemberId>>,
    /// Present while it asks to be admitted.
    pub(super) application: Option<Application>,
    /// Chunks do not wait here: each is made when the link can take it.
    pub(super) outbox: VecDeque<Packet>,
    /// Collectives and tagged messages take turns on the link.
    pub(super) is_mailbox_turn: bool,
}

pub(super) struct Application {
    pub(super) linked: BTreeSet<MemberId>,
    pub(super) state: Vec<Described>,
}

/// How busy a link is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::group) enum Load {
    /// Enough chunks wait on it. It takes only other packets.
    Backlogged,
    /// Its path has a queue, so what it sends may slow the other links.
    Crowded,
    Free,
    /// It shares memory with the peer, so it takes large chunks.
    SameHost,
}

impl Peers {
    pub(super) fn add(&mut self, hello: Hello, addr: SocketAddr) {
        let id = hello.applicant.id;
        let peer = Peer {
            hello,
            addr,
            founders: None,
            application: None,
            outbox: VecDeque::new(),
            is_mailbox_turn: false,
        };
        self.0.insert(id, peer);
    }

    pub(super) fn is_linked(&self, id: MemberId) -> bool {
        self.0.contains_key(&id)
    }

    /// With no link, the packet is lost, as are those that were on the link when it broke.
    pub(super) fn send(&mut self, to: MemberId, packet: Packet) {
        if let Some(peer) = self.0.get_mut(&to) {
            peer.outbox.push_back(packet);
        }
    }

    pub(super) fn send_to_all(&mut self, packet: &Packet) {
        for peer in self.0.values_mut() {
            peer.outbox.push_back(packet.clone());
        }
    }
}
