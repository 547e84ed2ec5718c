//! The other end of a pipe.

use std::{fmt, net::SocketAddr, sync::Arc};

use crate::{Address, Identity};

/// Who is at the other end of a pipe. It displays as errors name it.
#[derive(Debug, Clone)]
pub struct Peer(Arc<Details>);

#[derive(Debug)]
struct Details {
    identity: Identity,
    addr: SocketAddr,
    label: String,
    /// For a server, the address that the caller gave.
    dialled: Option<Address>,
}

impl Peer {
    /// What the peer's credentials proved.
    pub fn identity(&self) -> &Identity {
        &self.0.identity
    }

    /// The peer's address when it connected. A client's may change afterwards.
    pub fn addr(&self) -> SocketAddr {
        self.0.addr
    }

    /// A server is known by the address that the caller gave.
    pub(in crate::pipe) fn dialled(
        identity: Identity,
        addr: SocketAddr,
        address: &Address,
    ) -> Self {
        Self(Arc::new(Details {
            identity,
            addr,
            label: address.to_string(),
            dialled: Some(address.clone()),
        }))
    }

    pub(in crate::pipe) fn accepted(identity: Identity, addr: SocketAddr) -> Self {
        let label = match identity.name() {
            Some(name) => format!("{} at {addr}", crate::error::printable(name)),
            None => addr.to_string(),
        };
        Self(Arc::new(Details { identity, addr, label, dialled: None }))
    }

    /// The address that the caller gave, if the peer is a server.
    pub(in crate::pipe) fn dialled_as(&self) -> Option<&Address> {
        self.0.dialled.as_ref()
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.label)
    }
}
