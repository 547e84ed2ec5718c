//! The members of a view that hold data, in rank order.

use crate::group::{
    agreement::{Member, MemberId, View},
    request::Roster,
};

/// A member's *place* is its index here.
pub(super) struct Lineup {
    pub(super) view: u64,
    pub(super) members: Vec<Member>,
    pub(super) ranks: Vec<u32>,
    /// This member's place.
    pub(super) me: usize,
}

impl Lineup {
    /// `None` unless `me` has a rank in `view`.
    pub(super) fn new(view: &View, me: MemberId) -> Option<Self> {
        let mut members: Vec<_> = view.ranked().copied().collect();
        members.sort_by_key(|member| member.rank);
        let me = members.iter().position(|member| member.id == me)?;
        let ranks = members.iter().filter_map(|member| member.rank).collect();
        Some(Self { view: view.number, members, ranks, me })
    }

    pub(super) fn len(&self) -> usize {
        self.members.len()
    }

    pub(super) fn place_of(&self, id: MemberId) -> Option<usize> {
        self.members.iter().position(|member| member.id == id)
    }

    pub(super) fn place_of_rank(&self, rank: u32) -> Option<usize> {
        self.ranks.binary_search(&rank).ok()
    }

    /// The places of those who lack the state when the operation `op` runs.
    pub(super) fn newcomers(&self, op: u64) -> Vec<usize> {
        (0..self.len()).filter(|&place| !self.members[place].holds_state_at(op)).collect()
    }

    pub(super) fn roster(&self) -> Roster {
        Roster { view: self.view, rank: self.ranks[self.me], ranks: self.ranks.clone() }
    }
}
