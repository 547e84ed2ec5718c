//! A simulated host: its clock, its resolver and its UDP sockets.

use std::{
    hash::BuildHasher,
    io,
    net::{IpAddr, SocketAddr},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use quinn_proto::Transmit;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use rustc_hash::FxBuildHasher;
use tokio::time::sleep_until;

use super::{
    network::Network,
    world::{Mailbox, World},
};
use crate::transport::datagram::{Datagram, Sent};

/// The most datagrams in one receive, about as on a real socket.
const BATCH: usize = 160;

/// One address of a [`Network`], for `Config::simulate`.
#[derive(Debug, Clone)]
pub struct Host {
    network: Network,
    ip: IpAddr,
    /// How many times the host's processes had been killed when this was made.
    kills: u64,
}

#[derive(Debug)]
pub(in crate::transport) struct Socket {
    host: Host,
    addr: SocketAddr,
}

impl Network {
    /// The host that has the address `ip`. From now on it refuses packets to its closed ports.
    pub fn host(&self, ip: impl Into<IpAddr>) -> Host {
        let ip = ip.into();
        Host { network: self.clone(), ip, kills: *self.world().hosts.entry(ip).or_default() }
    }
}

impl Host {
    pub(in crate::transport) fn resolve(&self, name: &str, port: u16) -> Vec<SocketAddr> {
        let world = self.network.world();
        world.names.get(name).into_iter().flatten().map(|&ip| (ip, port).into()).collect()
    }

    /// A seed for QUIC's random choices. It does not depend on how many were asked for before, which
    /// does not replay: a packet for a connection that has gone passes for a new client's, for a
    /// moment, with a chance that its real, random connection id decides.
    pub(in crate::transport) fn seed(&self) -> [u8; 32] {
        let seed = self.network.world().seed;
        SmallRng::seed_from_u64(FxBuildHasher.hash_one((seed, self.ip, self.network.elapsed())))
            .random()
    }

    pub(in crate::transport) fn now(&self) -> Instant {
        self.network.world().counts.clock_reads += 1;
        self.network.epoch + self.network.elapsed()
    }

    /// Rounds up to the millisecond, as a real timer does.
    pub(in crate::transport) fn timer(&self, time: Instant) -> tokio::time::Instant {
        let nanos = time.saturating_duration_since(self.network.epoch).as_nanos();
        self.network.at(Duration::from_millis(nanos.div_ceil(1_000_000) as u64))
    }

    pub(in crate::transport) fn bind(&self, asked: SocketAddr) -> io::Result<Socket> {
        let ours = asked.ip() == self.ip
            || (asked.ip().is_unspecified() && asked.is_ipv6() == self.ip.is_ipv6());
        let mut world = self.network.world();
        if !ours || self.is_killed(&world) {
            return Err(io::ErrorKind::AddrNotAvailable.into());
        }
        let addr = match asked.port() {
            0 => world.free_address(self.ip),
            port => SocketAddr::new(self.ip, port),
        };
        if world.sockets.contains_key(&addr) {
            return Err(io::ErrorKind::AddrInUse.into());
        }
        world.sockets.insert(addr, Mailbox::default());
        Ok(Socket { host: self.clone(), addr })
    }

    fn is_killed(&self, world: &World) -> bool {
        world.hosts[&self.ip] != self.kills
    }
}

impl Socket {
    pub(in crate::transport) fn local_addr(&self) -> SocketAddr {
        self.addr
    }

    pub(in crate::transport) fn send(&self, transmit: &Transmit, bytes: &[u8]) -> Sent {
        let now = self.host.network.elapsed();
        let mut world = self.host.network.world();
        if self.host.is_killed(&world) {
            world.counts.unsent += 1;
            return Sent::Done;
        }
        if let Some(&error) = world.send_errors.get(&self.addr.ip()) {
            world.counts.unsent += 1;
            return Sent::Failed(error.into());
        }
        let mut reader = None;
        for packet in bytes.chunks(transmit.segment_size.unwrap_or(bytes.len()).max(1)) {
            reader =
                world.carry(self.addr, transmit.destination, transmit.ecn, packet, now).or(reader);
        }
        drop(world);
        if let Some(reader) = reader {
            reader.wake();
        }
        Sent::Done
    }

    pub(in crate::transport) fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        out: &mut Vec<Datagram>,
    ) -> Poll<bool> {
        let network = &self.host.network;
        let mut world = network.world();
        let now = network.elapsed();
        world.pass_downlinks(now);
        let Some(mailbox) = self.mailbox(&mut world) else { return Poll::Pending };
        while out.len() < BATCH
            && let Some(packet) = mailbox.packets.first_entry().filter(|first| first.key().0 <= now)
        {
            out.push(packet.remove());
        }
        if !out.is_empty() {
            return Poll::Ready(out.len() == BATCH);
        }
        mailbox.reader.register(cx);
        if let Some((&(due, _), _)) = mailbox.packets.first_key_value() {
            let at = network.at(due);
            let timer = mailbox.timer.get_or_insert_with(|| Box::pin(sleep_until(at)));
            timer.as_mut().reset(at);
            if timer.as_mut().poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
        }
        Poll::Pending
    }

    pub(in crate::transport) fn take_report(&self, peer: SocketAddr) -> Option<io::Error> {
        let mut world = self.host.network.world();
        let refusals = &mut self.mailbox(&mut world)?.refusals;
        if *refusals.get(&peer)? > self.host.network.elapsed() {
            return None;
        }
        refusals.remove(&peer);
        Some(io::ErrorKind::ConnectionRefused.into())
    }

    /// `None` once its process is killed, since another may have bound the address.
    fn mailbox<'a>(&self, world: &'a mut World) -> Option<&'a mut Mailbox> {
        if self.host.is_killed(world) { None } else { world.sockets.get_mut(&self.addr) }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let mut world = self.host.network.world();
        if !self.host.is_killed(&world) {
            world.sockets.remove(&self.addr);
            world.moved.remove(&self.addr);
        }
    }
}
