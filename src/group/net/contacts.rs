//! Where the processes that have been heard of listen.

use std::{collections::BTreeMap, net::SocketAddr};

use crate::{
    Address, Peer,
    group::{
        agreement::{MAX_MEMBERS, MemberId},
        protocol::{Contact, Hello},
    },
};

/// With this many, those that are of no more use are forgotten.
const MAX_CONTACTS: usize = 4 * MAX_MEMBERS;

#[derive(Default)]
pub(super) struct Contacts(BTreeMap<MemberId, Known>);

struct Known {
    contact: Contact,
    /// Who last spoke of it, and so has a link to it.
    introducer: Option<MemberId>,
    /// True if it is worth one dial, whether or not it is a member.
    is_fresh: bool,
}

/// The contact of the `peer` of a pipe, which this end `dialled` or accepted.
pub(super) fn contact_of(peer: &Peer, hello: &Hello, dialled: bool) -> Contact {
    let seen = peer.addr();
    let addr = match hello.listens_on {
        _ if dialled => seen,
        bound if bound.ip().is_unspecified() => {
            SocketAddr::new(seen.ip().to_canonical(), bound.port())
        }
        bound => bound,
    };
    // Its certificate is checked against this name, since it seldom has the address.
    let name = peer.identity().names().first().map(|name| name.replace('*', "any"));
    Contact { id: hello.applicant.id, addr, name }
}

impl Contacts {
    pub(super) fn get(&self, id: MemberId) -> Option<&Contact> {
        self.0.get(&id).map(|known| &known.contact)
    }

    pub(super) fn introducer(&self, id: MemberId) -> Option<MemberId> {
        self.0.get(&id)?.introducer
    }

    pub(super) fn address(&self, id: MemberId) -> Option<Address> {
        let Contact { addr, name, .. } = self.get(id)?;
        let address = Address::from(*addr);
        Some(name.iter().find_map(|name| address.clone().expect_name(name).ok()).unwrap_or(address))
    }

    pub(super) fn fresh(&self) -> impl Iterator<Item = MemberId> {
        self.0.iter().filter(|(_, known)| known.is_fresh).map(|(&id, _)| id)
    }

    pub(super) fn set_fresh(&mut self, id: MemberId, is_fresh: bool) {
        self.0.entry(id).and_modify(|known| known.is_fresh = is_fresh);
    }

    /// Notes a process that this one has a link to.
    pub(super) fn note_met(&mut self, contact: Contact) {
        self.0.insert(contact.id, Known { contact, introducer: None, is_fresh: false });
    }

    /// Notes a process that `introducer` has a link to.
    pub(super) fn note_heard_of(&mut self, mut contact: Contact, introducer: MemberId) {
        // The introducer's loopback is its own host.
        if let Some(host) = self.get(introducer).filter(|_| contact.addr.ip().is_loopback())
            && !host.addr.ip().is_loopback()
        {
            contact.addr.set_ip(host.addr.ip());
        }
        if self.0.len() <= MAX_CONTACTS {
            self.0.insert(
                contact.id,
                Known { contact, introducer: Some(introducer), is_fresh: true },
            );
        }
    }

    pub(super) fn forget_if_many(&mut self, is_of_use: impl Fn(MemberId) -> bool) {
        if self.0.len() >= MAX_CONTACTS {
            self.0.retain(|&id, _| is_of_use(id));
        }
    }
}
