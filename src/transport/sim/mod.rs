//! A seeded network under the real pipes, for tests. Outside the compatibility promise.
//!
//! Use it on a current-thread runtime whose clock is paused. Time then passes only while every
//! task waits, so minutes take milliseconds and a seed always gives the same run.

mod link;
mod socket;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

pub use link::{Counts, Link};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
pub(super) use socket::Socket;

use crate::sync::lock;

/// The UDP payload of an Ethernet frame over IPv6.
pub(super) const PAYLOAD: u16 = 1452;

/// Hosts, each pair joined by its own copy of one [`Link`].
#[derive(Debug, Clone)]
pub struct Network {
    world: Arc<Mutex<World>>,
    epoch: Instant,
    slowness: u32,
}

/// One address of a [`Network`], for `Config::simulate`.
#[derive(Debug, Clone)]
pub struct Host {
    network: Network,
    ip: IpAddr,
}

#[derive(Debug)]
struct World {
    rng: SmallRng,
    link: Link,
    queues: BTreeMap<(IpAddr, IpAddr), link::Queue>,
    sockets: BTreeMap<SocketAddr, socket::Mailbox>,
    names: BTreeMap<String, Vec<IpAddr>>,
    dark_hosts: BTreeSet<IpAddr>,
    dark_ports: BTreeSet<SocketAddr>,
    counts: Counts,
    next_port: u16,
}

impl Network {
    /// A network whose every random choice follows from `seed`.
    pub fn new(seed: u64, link: Link) -> Self {
        let world = World {
            rng: SmallRng::seed_from_u64(seed),
            link,
            queues: BTreeMap::new(),
            sockets: BTreeMap::new(),
            names: BTreeMap::new(),
            dark_hosts: BTreeSet::new(),
            dark_ports: BTreeSet::new(),
            counts: Counts::default(),
            next_port: 0,
        };
        let epoch = tokio::time::Instant::now().into_std();
        Self { world: Arc::new(Mutex::new(world)), epoch, slowness: 1 }
    }

    /// Makes the network's clock run `factor` times slower than tokio's, whose millisecond is too
    /// coarse for short links. Call it before making hosts, and scale timeouts to match.
    #[must_use]
    pub fn slowed(mut self, factor: u32) -> Self {
        self.slowness = factor.max(1);
        self
    }

    /// The host that has the address `ip`.
    pub fn host(&self, ip: impl Into<IpAddr>) -> Host {
        Host { network: self.clone(), ip: ip.into() }
    }

    /// Changes every link from now on.
    pub fn set_link(&self, link: Link) {
        lock(&self.world).link = link;
    }

    /// Makes `name` resolve to `ips`, in that order.
    pub fn set_name(&self, name: &str, ips: &[IpAddr]) {
        lock(&self.world).names.insert(name.to_owned(), ips.to_vec());
    }

    /// Drops, or stops dropping, all packets to and from a host.
    pub fn set_dark(&self, ip: impl Into<IpAddr>, dark: bool) {
        let hosts = &mut lock(&self.world).dark_hosts;
        let _ = if dark { hosts.insert(ip.into()) } else { hosts.remove(&ip.into()) };
    }

    /// Drops all packets to and from one socket address, for good.
    pub fn darken_port(&self, addr: SocketAddr) {
        lock(&self.world).dark_ports.insert(addr);
    }

    /// The addresses of all open sockets. A host's ports are picked in rising order.
    pub fn sockets(&self) -> Vec<SocketAddr> {
        lock(&self.world).sockets.keys().copied().collect()
    }

    /// What has become of the packets so far.
    pub fn counts(&self) -> Counts {
        lock(&self.world).counts
    }

    /// How much of the network's own time has passed.
    pub fn elapsed(&self) -> Duration {
        (tokio::time::Instant::now().into_std() - self.epoch) / self.slowness
    }

    fn at(&self, elapsed: Duration) -> tokio::time::Instant {
        (self.epoch + elapsed * self.slowness).into()
    }
}

impl Host {
    pub(super) fn resolve(&self, name: &str, port: u16) -> Vec<SocketAddr> {
        let world = lock(&self.network.world);
        world.names.get(name).into_iter().flatten().map(|&ip| (ip, port).into()).collect()
    }

    pub(super) fn seed(&self) -> [u8; 32] {
        lock(&self.network.world).rng.random()
    }

    pub(super) fn now(&self) -> Instant {
        self.network.epoch + self.network.elapsed()
    }

    /// Rounds up to the millisecond, as a real timer does.
    pub(super) fn timer(&self, time: Instant) -> tokio::time::Instant {
        let nanos = time.saturating_duration_since(self.network.epoch).as_nanos();
        self.network.at(Duration::from_millis(nanos.div_ceil(1_000_000) as u64))
    }
}
