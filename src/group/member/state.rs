//! Comparing the members' states at a sync.

use std::{cmp::Reverse, ops::Range};

use twox_hash::XxHash3_128;

use super::lineup::Lineup;
use crate::{
    Encoding, Error, Result,
    group::{agreement::name_ranks, data::Source, signature::Call},
};

/// Hashes a state a chunk at a time, so that the network is served meanwhile. Members trust each
/// other, so the hash need only find accidents.
pub(super) struct StateHash {
    hasher: Box<XxHash3_128>,
    rest: Range<usize>,
}

impl StateHash {
    pub(super) fn new(state: &Source) -> Self {
        Self { hasher: Box::default(), rest: state.flattened.all() }
    }

    /// Hashes up to `chunks` more, and returns the hash once it has them all.
    pub(super) fn advance(&mut self, state: &Source, chunks: usize) -> Result<Option<[u64; 2]>> {
        for _ in 0..chunks {
            let Some(chunk) = state.flattened.first_chunk(&self.rest, Encoding::Exact) else {
                let hash = self.hasher.finish_128();
                return Ok(Some([(hash >> 64) as u64, hash as u64]));
            };
            self.hasher.write(state.read(&chunk)?.as_bytes()?);
            self.rest.start = chunk.elements.end;
        }
        Ok(None)
    }
}

/// The places of the members that newcomers copy from: the most that have one and the same state,
/// so that nobody gets a mixture. Fails if the states were to be checked, and differ.
pub(super) fn choose_holders(op: u64, lineup: &Lineup, calls: &[Call]) -> Result<Vec<usize>> {
    let holders = (0..lineup.len()).filter(|&place| lineup.members[place].holds_state_at(op));
    let holders: Vec<_> = holders.collect();
    let name = |places: &[usize]| name_ranks(places.iter().map(|&place| lineup.ranks[place]));

    let (checking, trusting): (Vec<_>, Vec<_>) =
        holders.iter().partition(|&&place| calls[place].checks_state);
    if !checking.is_empty() && !trusting.is_empty() {
        return Err(Error::invalid(format!(
            "the members' calls for operation {op} differ: {} called sync_checked, but {} called sync",
            name(&checking),
            name(&trusting),
        )));
    }

    let hash = |place: &usize| calls[*place].state_hash;
    let likes = |place| holders.iter().filter(|other| hash(other) == hash(place)).count();
    let commonest = holders.iter().min_by_key(|place| Reverse(likes(place))).and_then(hash);
    let (agreeing, others): (Vec<_>, Vec<_>) =
        holders.iter().partition(|place| hash(place) == commonest);
    if others.is_empty() {
        return Ok(agreeing);
    }
    let text = format!("the state of {} differs from that of {}", name(&others), name(&agreeing));
    if !checking.is_empty() {
        return Err(Error::invalid(text));
    }
    tracing::warn!("{text}, which newcomers are given");
    Ok(agreeing)
}
