//! How processes that know of no group found one, with no coordinator.
//!
//! Each tells all the others whom it would found the group with: the first `size` of those that it
//! has links to, in an order that all share. When everyone in a list has said that list, they can
//! all reach each other, and its first member announces the first view. A process says nothing
//! while it is dialling one that it has heard of, so two lists cannot pass each other by.
//!
//! If some were evicted from an earlier group, the first view has only those that had got furthest in
//! it. The others join as newcomers, so that the state of the training is not lost or mixed.

use std::{cmp::Reverse, collections::BTreeSet, net::SocketAddr};

use super::{Settings, peers::Peers};
use crate::group::{
    agreement::{Applicant, MemberId, View, name_ranks},
    protocol::Packet,
};

#[derive(Default)]
pub(super) struct Founding {
    /// What this process last said.
    founders: Vec<MemberId>,
}

impl Founding {
    /// What a new link is told.
    pub(super) fn packet(&self) -> Packet {
        Packet::Founders(Some(self.founders.clone()))
    }

    /// Says whom this process would found the group with, and returns the first view if it is for
    /// this process to announce that now.
    pub(super) fn advance(&mut self, settings: &Settings, peers: &mut Peers) -> Option<View> {
        let chosen = choose(settings, peers).unwrap_or_default();
        let founders: Vec<_> = chosen.iter().map(|founder| founder.id).collect();
        if founders != self.founders {
            self.founders = founders;
            peers.send_to_all(&self.packet());
        }
        let (&first, others) = self.founders.split_first()?;
        let agrees = |id: &MemberId| peers.0[id].founders.as_ref() == Some(&self.founders);
        if first != settings.me.id || !others.iter().all(agrees) {
            return None;
        }
        // Ids are random, so ranks go by address, which is the same from run to run.
        let mut chosen = chosen;
        chosen.sort_by_key(|founder| address_of(founder.id, settings, peers));
        chosen
            .retain(|founder| evicted_after(founder.id, settings, peers) == settings.evicted_after);
        // The operations' numbers go on, so that they can be compared after a further eviction.
        Some(View { cut: settings.evicted_after, ..View::found(first, &chosen) })
    }
}

/// Why the group is not founded yet.
pub(super) fn describe_wait(settings: &Settings, peers: &Peers) -> String {
    let Some(size) = settings.size else { return "no running group has been found".to_owned() };
    let met: Vec<_> = possible_founders(settings, peers).collect();
    if met.len() >= size as usize {
        return format!("{} processes have met, but not all can reach each other", met.len());
    }
    let mut text = format!("only {} of its {} processes have met", met.len(), size);
    let ranks: Option<BTreeSet<_>> = met.iter().map(|process| process.wanted_rank).collect();
    if let Some(ranks) = ranks.filter(|_| !settings.is_elastic) {
        let missing = (0..size).filter(|rank| !ranks.contains(rank));
        text += &format!(", without {}", name_ranks(missing));
    }
    text
}

/// `None` if too few have met, or if any of them may know of a live group.
fn choose(settings: &Settings, peers: &Peers) -> Option<Vec<Applicant>> {
    let size = settings.size?;
    if peers.0.values().any(|peer| peer.founders.is_none()) {
        return None;
    }
    let mut ranked: Vec<_> = possible_founders(settings, peers).collect();
    ranked.sort_by_key(|process| {
        let furthest_first = Reverse(evicted_after(process.id, settings, peers));
        (furthest_first, process.wanted_rank.is_none(), process.wanted_rank, process.id)
    });
    // Of two that claim one rank, one has died and restarted, or they will tell each other.
    let is_claimed_twice = |pair: &[Applicant]| {
        pair[0].wanted_rank.is_some() && pair[0].wanted_rank == pair[1].wanted_rank
    };
    if !settings.is_elastic && ranked.windows(2).any(is_claimed_twice) {
        return None;
    }
    let chosen = ranked.get(..size as usize)?.to_vec();
    chosen.contains(&settings.me).then_some(chosen)
}

fn possible_founders<'a>(
    settings: &Settings,
    peers: &'a Peers,
) -> impl Iterator<Item = Applicant> + use<'a> {
    let others = peers.0.values().filter(|peer| peer.hello.size.is_some());
    others.map(|peer| peer.hello.applicant).chain([settings.me])
}

fn evicted_after(id: MemberId, settings: &Settings, peers: &Peers) -> u64 {
    peers.0.get(&id).map_or(settings.evicted_after, |peer| peer.hello.evicted_after)
}

fn address_of(id: MemberId, settings: &Settings, peers: &Peers) -> SocketAddr {
    if let Some(peer) = peers.0.get(&id) {
        return peer.addr;
    }
    let seen_as = peers.0.values().map(|peer| peer.hello.sees).min();
    let own = settings.listens_on;
    SocketAddr::new(seen_as.filter(|_| own.ip().is_unspecified()).unwrap_or(own.ip()), own.port())
}
