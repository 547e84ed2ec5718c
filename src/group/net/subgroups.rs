//! A subgroup is a fixed group of its own, on the same ports and connections as its parent.

use std::collections::BTreeMap;

use tokio::sync::oneshot;
use twox_hash::XxHash3_128;

use super::link::Link;
use crate::{
    Address, Error, Result, Role,
    group::{
        agreement::{MemberId, View},
        request::gone,
    },
};

/// What a member needs to join a subgroup.
pub(in crate::group) struct Subgroup {
    pub(in crate::group) name: String,
    pub(in crate::group) meet: Vec<Address>,
    /// Gets an error if the parent loses one of its members.
    pub(in crate::group) lost: oneshot::Receiver<Error>,
}

#[derive(Default)]
pub(super) struct Subgroups {
    /// How many have been made of each list of members.
    made: BTreeMap<Vec<MemberId>, u64>,
    /// Those that are being founded, with their members' ids and ranks in the parent.
    founding: Vec<(BTreeMap<MemberId, u32>, oneshot::Sender<Error>)>,
}

impl Subgroups {
    pub(super) fn prepare(
        &mut self,
        ranks: &[u32],
        me: MemberId,
        view: &View,
        links: &BTreeMap<MemberId, Link>,
    ) -> Result<Subgroup> {
        let id_of = |&rank: &u32| {
            let member = view.ranked().find(|member| member.rank == Some(rank));
            member.map(|member| member.id).ok_or_else(|| gone(rank))
        };
        let ids = ranks.iter().map(id_of).collect::<Result<Vec<_>>>()?;
        // A call counts even if a link is down, as the other members may not know that yet.
        let count = self.made.entry(ids.clone()).or_default();
        *count += 1;
        if let Some(place) = ids.iter().position(|id| *id != me && !links.contains_key(id)) {
            return Err(gone(ranks[place]));
        }
        let identity = [&[view.group, *count], &ids[..]].concat();
        let name =
            format!("subgroup-{:032x}", XxHash3_128::oneshot(bytemuck::cast_slice(&identity)));

        // Each pair has one end that dialled the other, so that way is known to work.
        let meet = ids.iter().filter_map(|id| links.get(id)?.dialled.clone()).collect();
        let (tell, lost) = oneshot::channel();
        self.founding.retain(|(_, tell)| !tell.is_closed());
        self.founding.push((ids.into_iter().zip(ranks.iter().copied()).collect(), tell));
        Ok(Subgroup { name, meet, lost })
    }

    pub(super) fn note_loss(&mut self, id: MemberId, cause: &Error) {
        for (ranks, tell) in self.founding.extract_if(.., |(ranks, _)| ranks.contains_key(&id)) {
            let _ = tell.send(cause.clone().with_rank(Role::Member, ranks[&id]));
        }
    }

    /// The parent has failed.
    pub(super) fn note_failure(&mut self, cause: &Error) {
        for (_, tell) in self.founding.drain(..) {
            let _ = tell.send(cause.clone());
        }
    }
}
