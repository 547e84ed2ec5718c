//! Who is in a group.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A random number that stands for one process from its join to its end.
pub(in crate::group) type MemberId = u64;

/// The most members and witnesses of a group, each of which has a connection to every other.
pub(in crate::group) const MAX_MEMBERS: usize = 1024;

/// A numbered list of members. Operations are numbered too, from 1, through all views.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(in crate::group) struct View {
    /// The id of the member that founded the group.
    pub(in crate::group) group: u64,
    pub(in crate::group) number: u64,
    /// Those with a rank, from the oldest to the newest, and then the witnesses. It is empty once
    /// the group has ended.
    pub(in crate::group) members: Vec<Member>,
    /// Operations up to this one counted in earlier views. Later ones run in this one.
    pub(in crate::group) cut: u64,
    /// Operations after the cut that fail on every member, and do not run.
    pub(in crate::group) given_up: Vec<GivenUp>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(in crate::group) struct Member {
    pub(in crate::group) id: MemberId,
    /// `None` for a witness.
    pub(in crate::group) rank: Option<u32>,
    /// The operation that gives it the group's state, or 0 if it needs none.
    pub(in crate::group) admitted_at: u64,
}

/// An operation whose deadline passed on some member.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(in crate::group) struct GivenUp {
    pub(in crate::group) op: u64,
    pub(in crate::group) reason: String,
}

/// A process that asks for a place.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(in crate::group) struct Applicant {
    pub(in crate::group) id: MemberId,
    pub(in crate::group) is_witness: bool,
    pub(in crate::group) wanted_rank: Option<u32>,
}

impl View {
    /// The first view. Those who want no rank get the free ones in the order of `founders`.
    pub(in crate::group) fn found(founder: MemberId, founders: &[Applicant]) -> Self {
        let mut view =
            Self { group: founder, number: 1, members: Vec::new(), cut: 0, given_up: Vec::new() };
        view.admit(founders, 0);
        view.members.sort_by_key(|member| (member.rank.is_none(), member.rank));
        view
    }

    pub(in crate::group) fn member(&self, id: MemberId) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    /// The members that have a rank, and so hold data.
    pub(in crate::group) fn ranked(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.rank.is_some())
    }

    /// Whether those that are `present` are more than half, or half with the first member. Any two
    /// such sets share a member.
    pub(in crate::group) fn is_quorum(&self, present: impl Fn(MemberId) -> bool) -> bool {
        let count = self.members.iter().filter(|member| present(member.id)).count();
        let has_first = self.members.first().is_some_and(|first| present(first.id));
        2 * count > self.members.len() || (2 * count == self.members.len() && has_first)
    }

    /// Names those of the members that are `meant`, as in "ranks 0 and 2, and a witness".
    pub(in crate::group) fn name_members(&self, meant: impl Fn(MemberId) -> bool) -> String {
        let meant: Vec<_> = self.members.iter().filter(|member| meant(member.id)).collect();
        let ranks: BTreeSet<_> = meant.iter().filter_map(|member| member.rank).collect();
        match (ranks.len(), meant.len() - ranks.len()) {
            (0, 1) => "a witness".to_owned(),
            (0, witnesses) => format!("{witnesses} witnesses"),
            (_, 0) => name_ranks(ranks),
            (_, 1) => format!("{}, and a witness", name_ranks(ranks)),
            (_, witnesses) => format!("{}, and {witnesses} witnesses", name_ranks(ranks)),
        }
    }

    /// Fails for a view that no correct peer sends.
    pub(in crate::group) fn check(&self) -> Result<()> {
        let ids: BTreeSet<_> = self.members.iter().map(|member| member.id).collect();
        let ranks: BTreeSet<_> = self.ranked().map(|member| member.rank).collect();
        let is_sound = ids.len() == self.members.len()
            && ids.len() <= MAX_MEMBERS
            && ranks.len() == self.ranked().count()
            && self.number.max(self.cut) < u64::MAX / 2
            && (ids.is_empty() || self.ranked().any(|member| member.admitted_at <= self.cut));
        if is_sound { Ok(()) } else { Err(Error::protocol("a view is malformed")) }
    }

    /// Adds `applicants` while there is room. Each gets the rank that it wants if that is free, and
    /// otherwise the lowest that is.
    pub(super) fn admit(&mut self, applicants: &[Applicant], op: u64) {
        let mut applicants = applicants.to_vec();
        applicants.sort_by_key(|applicant| applicant.wanted_rank.is_none());
        for Applicant { id, is_witness, wanted_rank } in applicants {
            if self.member(id).is_some() || self.members.len() >= MAX_MEMBERS {
                continue;
            }
            let is_free = |rank: &u32| self.members.iter().all(|other| other.rank != Some(*rank));
            self.members.push(match is_witness {
                true => Member { id, rank: None, admitted_at: 0 },
                false => {
                    let rank = wanted_rank.into_iter().chain(0..).find(is_free);
                    Member { id, rank, admitted_at: op }
                }
            });
        }
        self.members.sort_by_key(|member| member.rank.is_none());
    }
}

impl Member {
    /// Whether it has the group's state when the operation `op` runs.
    pub(in crate::group) fn holds_state_at(&self, op: u64) -> bool {
        self.rank.is_some() && self.admitted_at < op
    }
}

/// "rank 1", or "ranks 0, 2 and 3". A long list is cut short.
pub(in crate::group) fn name_ranks(ranks: impl IntoIterator<Item = u32>) -> String {
    const NAMED: usize = 16;
    let mut names: Vec<_> = ranks.into_iter().map(|rank| rank.to_string()).collect();
    if names.len() > NAMED {
        let more = format!("{} more", names.len() - NAMED);
        names.splice(NAMED.., [more]);
    }
    match names.split_last() {
        None => "no rank".to_owned(),
        Some((only, [])) => format!("rank {only}"),
        Some((last, others)) => format!("ranks {} and {last}", others.join(", ")),
    }
}
