//! Which of the processes that have applied a member asks to admit.

use super::peers::Peers;
use crate::group::{
    agreement::{Applicant, MAX_MEMBERS, View},
    protocol::Packet,
    signature::Signature,
};

/// Tells those whose state is not like that of `sync` that they cannot be admitted.
pub(super) fn refuse_unlike(sync: &Signature, peers: &mut Peers) {
    for peer in peers.0.values_mut().filter(|peer| !peer.hello.applicant.is_witness) {
        let unlike = peer.application.take_if(|application| application.state != sync.tensors);
        if let Some(application) = unlike {
            let theirs = Signature { tensors: application.state, ..sync.clone() };
            peer.outbox.push_back(Packet::Refused(format!(
                "this process called {}, but the members called {}",
                theirs.beside(sync),
                sync.beside(&theirs)
            )));
        }
    }
}

/// Up to `most` of the applicants that `may_enter`. Each has a link to every member of `view`, and
/// to the others that are chosen, so that a broken link never gets a process in and out again.
pub(super) fn choose(
    view: &View,
    peers: &Peers,
    most: usize,
    may_enter: impl Fn(&Applicant) -> bool,
) -> Vec<Applicant> {
    let most = most.min(MAX_MEMBERS - view.members.len());
    let mut chosen: Vec<Applicant> = Vec::new();
    for peer in peers.0.values() {
        let applicant = peer.hello.applicant;
        let Some(application) = &peer.application else { continue };
        let members = view.members.iter().map(|member| member.id);
        let mut needed = members.chain(chosen.iter().map(|other| other.id));
        if chosen.len() < most
            && may_enter(&applicant)
            && view.member(applicant.id).is_none()
            && needed.all(|id| application.linked.contains(&id))
        {
            chosen.push(applicant);
        }
    }
    chosen
}
