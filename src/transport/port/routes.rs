//! Which connection of a listening port each datagram is for.
//!
//! Every QUIC packet names a connection id in the clear (RFC 8999, section 5). That is one that we
//! issued or, in a client's first packets, one that the client made up.

use std::{
    collections::{BTreeSet, HashMap, VecDeque, hash_map::Entry},
    sync::{Arc, Mutex},
    time::Duration,
};

use quinn_proto::{ConnectionId, ConnectionIdGenerator, HashedConnectionIdGenerator, InvalidCid};
use rustc_hash::FxHashMap;

use super::inbox::Inbox;
use crate::sync::lock;

/// With this many handshakes under way, a new one ends the oldest, so that handshakes left
/// unfinished cannot keep anyone out.
const MAX_HANDSHAKES: usize = 512;

/// How many of a connection's newest ids lead to it. quinn keeps at most 8 in use, and a peer that
/// retires them without end must not grow the table.
const IDS_KEPT: usize = 32;

/// An id that we issued.
pub(super) type IssuedId = [u8; 8];

/// What a connection is admitted for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Primary,
    Lane,
    /// A lane that nobody asked for. These are counted apart, so that they keep no client out.
    AutomaticLane,
}

#[derive(Default)]
pub(super) struct Routes {
    /// By a number that rises in the order of arrival.
    connections: FxHashMap<u64, Route>,
    next_number: u64,
    by_issued_id: FxHashMap<IssuedId, Arc<Inbox>>,
    /// Strangers choose these keys, so the hash is one that resists collisions.
    by_first_id: HashMap<Vec<u8>, Arc<Inbox>>,
    /// The connections that are neither admitted nor evicted.
    handshakes: BTreeSet<u64>,
    admitted: usize,
    automatic_lanes: usize,
}

struct Route {
    inbox: Arc<Inbox>,
    first_id: Option<Vec<u8>>,
    issued_ids: VecDeque<IssuedId>,
    admitted: Option<Purpose>,
}

/// Makes one connection's ids, and adds each to the port's routes before the peer can know it.
pub(super) struct RoutedIds {
    pub(super) ids: HashedConnectionIdGenerator,
    pub(super) routes: Arc<Mutex<Routes>>,
    pub(super) number: u64,
}

impl Routes {
    /// The inbox of the connection that `packet` is for.
    pub(super) fn find(&self, packet: &[u8]) -> Option<Arc<Inbox>> {
        if let Some(id) = short_header_id(packet) {
            return self.by_issued_id.get(&id).cloned();
        }
        let id = long_header_id(packet)?;
        let issued = IssuedId::try_from(id).ok().and_then(|id| self.by_issued_id.get(&id));
        issued.or_else(|| self.by_first_id.get(id)).cloned()
    }

    /// Adds a connection whose first packet named `first_id`, or one over TCP. Returns its number,
    /// and the inbox of the handshake that must make way for it, if one must.
    pub(super) fn add(
        &mut self,
        first_id: Option<&[u8]>,
        inbox: Arc<Inbox>,
    ) -> (u64, Option<Arc<Inbox>>) {
        let is_crowded = self.handshakes.len() >= MAX_HANDSHAKES;
        let evicted = if is_crowded { self.evict_oldest(false) } else { None };
        let number = self.next_number;
        self.next_number += 1;
        self.handshakes.insert(number);
        if let Some(id) = first_id {
            self.by_first_id.insert(id.to_vec(), inbox.clone());
        }
        let route = Route {
            inbox,
            first_id: first_id.map(<[u8]>::to_vec),
            issued_ids: VecDeque::new(),
            admitted: None,
        };
        self.connections.insert(number, route);
        (number, evicted)
    }

    /// Stops counting the oldest handshake, or the oldest over TCP, and returns its inbox.
    pub(super) fn evict_oldest(&mut self, over_tcp: bool) -> Option<Arc<Inbox>> {
        let suits = |number: &&u64| !over_tcp || self.connections[number].first_id.is_none();
        let oldest = *self.handshakes.iter().find(suits)?;
        self.handshakes.remove(&oldest);
        Some(self.connections[&oldest].inbox.clone())
    }

    /// Stops counting a connection as a handshake. Returns false if it has been evicted, or if
    /// `limit` connections are admitted already.
    pub(super) fn admit(&mut self, number: u64, purpose: Purpose, limit: usize) -> bool {
        if *self.count_of(purpose) >= limit || !self.handshakes.remove(&number) {
            return false;
        }
        *self.count_of(purpose) += 1;
        self.connections.entry(number).and_modify(|route| route.admitted = Some(purpose));
        true
    }

    pub(super) fn remove(&mut self, number: u64) {
        let Some(route) = self.connections.remove(&number) else { return };
        self.handshakes.remove(&number);
        if let Some(purpose) = route.admitted {
            *self.count_of(purpose) -= 1;
        }
        if let Some(id) = &route.first_id {
            self.by_first_id.remove(id);
        }
        for id in &route.issued_ids {
            self.by_issued_id.remove(id);
        }
    }

    pub(super) fn handshakes(&self) -> usize {
        self.handshakes.len()
    }

    pub(super) fn handshakes_over_tcp(&self) -> usize {
        self.handshakes.iter().filter(|number| self.connections[number].first_id.is_none()).count()
    }

    pub(super) fn admitted(&self) -> usize {
        self.admitted
    }

    fn count_of(&mut self, purpose: Purpose) -> &mut usize {
        match purpose {
            Purpose::Primary | Purpose::Lane => &mut self.admitted,
            Purpose::AutomaticLane => &mut self.automatic_lanes,
        }
    }

    /// Makes `id` lead to connection `number`. Returns false if it leads to one already.
    fn issue(&mut self, number: u64, id: IssuedId) -> bool {
        let Some(route) = self.connections.get_mut(&number) else { return true };
        let Entry::Vacant(vacant) = self.by_issued_id.entry(id) else { return false };
        vacant.insert(route.inbox.clone());
        route.issued_ids.push_back(id);
        if route.issued_ids.len() > IDS_KEPT
            && let Some(oldest) = route.issued_ids.pop_front()
        {
            self.by_issued_id.remove(&oldest);
        }
        true
    }
}

/// The id that a packet of an established connection names: the bytes after its first.
pub(super) fn short_header_id(packet: &[u8]) -> Option<IssuedId> {
    let (first, rest) = packet.split_first()?;
    rest.first_chunk().filter(|_| first & 0x80 == 0).copied()
}

/// The id that a handshake's packet names: after the first byte, the version and a length.
pub(super) fn long_header_id(packet: &[u8]) -> Option<&[u8]> {
    let (&[first, .., len], rest) = packet.split_first_chunk::<6>()?;
    rest.get(..len.into()).filter(|_| first & 0x80 != 0)
}

impl ConnectionIdGenerator for RoutedIds {
    fn generate_cid(&mut self) -> ConnectionId {
        loop {
            let id = self.ids.generate_cid();
            let bytes = IssuedId::try_from(&id[..]).expect("quinn's hashed ids have 8 bytes");
            if lock(&self.routes).issue(self.number, bytes) {
                return id;
            }
        }
    }

    fn validate(&self, id: &ConnectionId) -> Result<(), InvalidCid> {
        self.ids.validate(id)
    }

    fn cid_len(&self) -> usize {
        self.ids.cid_len()
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn short(id: u64) -> Vec<u8> {
        [&[0x40][..], &id.to_le_bytes(), b"payload"].concat()
    }

    #[test]
    fn a_connection_is_found_by_its_first_id_and_its_newest_issued_ones_until_it_is_removed() {
        let (mut routes, first) = (Routes::default(), b"\xc0\0\0\0\x01\x03abc payload");
        let (number, _) = routes.add(Some(b"abc"), Arc::default());
        assert!((0..=IDS_KEPT as u64).all(|id| routes.issue(number, id.to_le_bytes())));
        assert!(!routes.issue(number, 1u64.to_le_bytes()));
        assert!(routes.find(first).is_some() && routes.find(&short(1)).is_some());
        assert!(routes.find(&short(0)).is_none());
        assert!((0..9).all(|cut| routes.find(&first[..cut]).is_none()));

        routes.remove(number);
        assert!(routes.by_first_id.is_empty() && routes.by_issued_id.is_empty());
    }

    #[test]
    fn the_oldest_handshake_makes_way_and_is_then_not_admitted() {
        let mut routes = Routes::default();
        for index in 0..=MAX_HANDSHAKES {
            let (_, evicted) = routes.add(Some(&index.to_le_bytes()), Arc::default());
            assert_eq!(evicted.is_some(), index == MAX_HANDSHAKES);
        }
        let admitted = [0, 1, 2].map(|number| routes.admit(number, Purpose::Primary, 1));
        assert_eq!(admitted, [false, true, false]);
        let admitted = [2, 3].map(|number| routes.admit(number, Purpose::AutomaticLane, 1));
        assert_eq!((admitted, routes.admitted()), ([true, false], 1));
    }
}
