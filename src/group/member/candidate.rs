//! A process that knows of a live group, and waits to be admitted.

use std::collections::BTreeSet;

use tokio::time::Instant;

use super::{Settings, peers::Peers};
use crate::{
    Error, ErrorKind,
    group::{
        agreement::{MemberId, View},
        protocol::Packet,
        request::{Collective, Ending, Request, not_admitted},
        signature::Kind,
    },
};

pub(super) struct Candidate {
    /// The latest that it has heard of.
    pub(super) view: View,
    /// Its first sync, and the deadline of that. It applies only once it has one, so that the members
    /// never wait for a newcomer that is still loading its model.
    pub(super) sync: Option<(Collective, Instant)>,
    /// The links that its last application listed.
    applied_with: Option<BTreeSet<MemberId>>,
    last_linked: Instant,
}

impl Candidate {
    pub(super) fn new(view: View, now: Instant) -> Self {
        Self { view, sync: None, applied_with: None, last_linked: now }
    }

    pub(super) fn take_request(&mut self, request: Request, now: Instant) {
        match request {
            Request::Collective(sync)
                if sync.signature.kind == Kind::Sync && self.sync.is_none() =>
            {
                let deadline = now + sync.caller.timeout;
                self.sync = Some((sync, deadline));
            }
            other => other.refuse(not_admitted()),
        }
    }

    /// A new link may replace one to the same peer, which has then forgotten the application.
    pub(super) fn apply_again(&mut self) {
        self.applied_with = None;
    }

    pub(super) fn reaches_all(&self, peers: &Peers) -> bool {
        self.view.members.iter().all(|member| peers.is_linked(member.id))
    }

    pub(super) fn reaches_any(&self, peers: &Peers) -> bool {
        self.view.members.iter().any(|member| peers.is_linked(member.id))
    }

    pub(super) fn describe_wait(&self, peers: &Peers) -> String {
        if self.reaches_all(peers) {
            return "the members have not called sync".to_owned();
        }
        format!("this process cannot reach {}", self.view.name_members(|id| !peers.is_linked(id)))
    }

    pub(super) fn advance(
        &mut self,
        settings: &Settings,
        peers: &mut Peers,
        now: Instant,
    ) -> Result<(), Ending> {
        if self.view.members.is_empty() {
            return Err(Ending::GroupEnded);
        }
        if self.reaches_any(peers) {
            self.last_linked = now;
        } else if now >= self.last_linked + settings.patience {
            return Err(Ending::evicted(&self.describe_wait(peers)));
        }
        let state = match &self.sync {
            Some((sync, deadline)) if now >= *deadline => {
                let (timeout, cause) = (sync.caller.timeout, self.describe_wait(peers));
                let text = format!("this process was not admitted within {timeout:?}: {cause}");
                return Err(Error::new(ErrorKind::TimedOut, text).into());
            }
            Some((sync, _)) => &sync.signature.tensors[..],
            None if settings.me.is_witness => &[],
            None => return Ok(()),
        };
        if self.applied_with.as_ref().is_none_or(|listed| !listed.iter().eq(peers.0.keys())) {
            let linked: BTreeSet<_> = peers.0.keys().copied().collect();
            peers.send_to_all(&Packet::Ready { linked: linked.clone(), state: state.to_vec() });
            self.applied_with = Some(linked);
        }
        Ok(())
    }
}
