//! The state of a simulated network, and the way of a packet through it.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::Hash,
    io,
    net::{IpAddr, SocketAddr},
    pin::Pin,
    task::Waker,
    time::Duration,
};

use bytes::BytesMut;
use quinn_proto::EcnCodepoint;
use rand::{SeedableRng, rngs::SmallRng};
use rustc_hash::FxHasher;
use tokio::time::Sleep;

use super::link::{Counts, Link, Queue};
use crate::{sync::Waiter, transport::datagram::Datagram};

/// The UDP payload of an Ethernet frame over IPv6.
pub(in crate::transport) const PAYLOAD: u16 = 1452;

pub(super) struct World {
    pub(super) seed: u64,
    rng: SmallRng,
    pub(super) link: Link,
    queues: BTreeMap<(IpAddr, IpAddr), Queue>,
    /// The hosts that have a link of their own, and the packets that have yet to queue for the
    /// downlinks of those: by their keys in their sockets' mailboxes.
    pub(super) sites: BTreeMap<IpAddr, Site>,
    to_downlinks: BTreeMap<(Duration, u64), SocketAddr>,
    /// The directions between two hosts in which all packets are dropped.
    pub(super) cuts: BTreeSet<(IpAddr, IpAddr)>,
    pub(super) sockets: BTreeMap<SocketAddr, Mailbox>,
    pub(super) names: BTreeMap<String, Vec<IpAddr>>,
    /// Every address that has a host, and how many times its processes have been killed.
    pub(super) hosts: BTreeMap<IpAddr, u64>,
    pub(super) dark_hosts: BTreeSet<IpAddr>,
    pub(super) dark_ports: BTreeSet<SocketAddr>,
    /// Hosts whose packets are dropped if they carry an ECN mark.
    pub(super) marks_dropped: BTreeSet<IpAddr>,
    pub(super) send_errors: BTreeMap<IpAddr, io::ErrorKind>,
    /// The address at which others see each socket that a NAT has moved.
    pub(super) moved: BTreeMap<SocketAddr, SocketAddr>,
    pub(super) counts: Counts,
    pub(super) digest: FxHasher,
    next_port: u16,
}

#[derive(Debug, Default)]
pub(super) struct Site {
    pub(super) mbit: f64,
    up: Queue,
    down: Queue,
}

/// What is on its way to one socket.
#[derive(Debug, Default)]
pub(super) struct Mailbox {
    /// By arrival time, and then by number.
    pub(super) packets: BTreeMap<(Duration, u64), Datagram>,
    /// When the first unread "port unreachable" about each peer arrives.
    pub(super) refusals: BTreeMap<SocketAddr, Duration>,
    pub(super) timer: Option<Pin<Box<Sleep>>>,
    pub(super) reader: Waiter,
}

impl World {
    pub(super) fn new(seed: u64, link: Link) -> Self {
        Self {
            seed,
            rng: SmallRng::seed_from_u64(seed),
            link,
            queues: BTreeMap::new(),
            sites: BTreeMap::new(),
            to_downlinks: BTreeMap::new(),
            cuts: BTreeSet::new(),
            sockets: BTreeMap::new(),
            names: BTreeMap::new(),
            hosts: BTreeMap::new(),
            dark_hosts: BTreeSet::new(),
            dark_ports: BTreeSet::new(),
            marks_dropped: BTreeSet::new(),
            send_errors: BTreeMap::new(),
            moved: BTreeMap::new(),
            counts: Counts::default(),
            digest: FxHasher::default(),
            next_port: 0,
        }
    }

    /// An address of `ip` that no socket has. Ports are picked in rising order.
    pub(super) fn free_address(&mut self, ip: IpAddr) -> SocketAddr {
        loop {
            self.next_port = self.next_port.wrapping_add(1);
            let addr = SocketAddr::new(ip, self.next_port | 0x8000);
            if !self.sockets.contains_key(&addr) {
                return addr;
            }
        }
    }

    /// Sends one packet from the socket `from`. Returns the reader to wake, if it is now the first
    /// that its socket waits for.
    pub(super) fn carry(
        &mut self,
        from: SocketAddr,
        to: SocketAddr,
        ecn: Option<EcnCodepoint>,
        packet: &[u8],
        now: Duration,
    ) -> Option<Waker> {
        self.counts.offered += 1;
        self.counts.marked += u64::from(ecn.is_some());
        (now, from, to, packet.len()).hash(&mut self.digest);
        let dropped_for_mark = ecn.is_some() && self.marks_dropped.contains(&from.ip());
        if self.is_dark(from)
            || self.is_dark(to)
            || self.cuts.contains(&(from.ip(), to.ip()))
            || dropped_for_mark
            || packet.len() > PAYLOAD.into()
        {
            return None;
        }
        let (link, queue) = match self.sites.get_mut(&from.ip()) {
            Some(site) => (Link { mbit: site.mbit, ..self.link }, &mut site.up),
            None => (self.link, self.queues.entry((from.ip(), to.ip())).or_default()),
        };
        let ports = (from.port(), to.port());
        let due = link.carry(queue, ports, packet.len(), now, &mut self.rng, &mut self.counts)?;

        let seen_from = self.moved.get(&from).copied().unwrap_or(from);
        let socket = self.socket_at(to);
        if let Some(socket) = socket.filter(|_| self.sites.contains_key(&to.ip())) {
            self.to_downlinks.insert((due, self.counts.offered), socket);
        }
        let Some(mailbox) = socket.and_then(|addr| self.sockets.get_mut(&addr)) else {
            if self.hosts.contains_key(&to.ip()) {
                self.refuse(from, to, due + self.link.round_trip / 2);
            }
            return None;
        };
        let is_first = mailbox.packets.first_key_value().is_none_or(|(&(next, _), _)| due < next);
        let datagram = Datagram { from: seen_from, to: None, ecn, bytes: BytesMut::from(packet) };
        mailbox.packets.insert((due, self.counts.offered), datagram);
        if is_first { mailbox.reader.take() } else { None }
    }

    /// Takes the packets that have reached a site by `now` through its downlink. They queue there in
    /// the order of their arrival, which is not known when they are sent.
    pub(super) fn pass_downlinks(&mut self, now: Duration) {
        while let Some(next) = self.to_downlinks.first_entry().filter(|next| next.key().0 <= now) {
            let ((arrival, number), socket) = next.remove_entry();
            let Some(Mailbox { packets, .. }) = self.sockets.get_mut(&socket) else { continue };
            let Some(packet) = packets.remove(&(arrival, number)) else { continue };
            let site = self.sites.get_mut(&socket.ip()).expect("a site stays one");
            let link = Link { queue: self.link.queue, ..Link::new(site.mbit, Duration::ZERO) };
            let len = packet.bytes.len();
            let due =
                link.carry(&mut site.down, (0, 0), len, arrival, &mut self.rng, &mut self.counts);
            packets.extend(due.map(|due| ((due, number), packet)));
        }
    }

    /// Has `socket` told, at the time `due`, that the port of `peer` is closed.
    pub(super) fn refuse(&mut self, socket: SocketAddr, peer: SocketAddr, due: Duration) {
        if let Some(mailbox) = self.sockets.get_mut(&socket) {
            mailbox.refusals.entry(peer).or_insert(due);
        }
    }

    /// The socket that packets to `addr` reach, if a NAT has not moved it away from there.
    fn socket_at(&self, addr: SocketAddr) -> Option<SocketAddr> {
        if self.moved.contains_key(&addr) {
            return None;
        }
        let moved_here = self.moved.iter().find(|&(_, &outside)| outside == addr);
        Some(moved_here.map_or(addr, |(&inside, _)| inside))
    }

    fn is_dark(&self, addr: SocketAddr) -> bool {
        self.dark_hosts.contains(&addr.ip()) || self.dark_ports.contains(&addr)
    }
}
