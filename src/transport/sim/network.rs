//! The handle by which a test shapes and watches a simulated network.

use std::{
    fmt,
    hash::Hasher,
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use super::{
    link::{Counts, Link},
    world::World,
};
use crate::sync::lock;

/// Hosts, each pair joined by its own copy of one [`Link`] unless they are [sites](Self::set_site).
#[derive(Clone)]
pub struct Network {
    world: Arc<Mutex<World>>,
    pub(super) epoch: Instant,
    slowness: u32,
}

impl Network {
    /// A network whose every random choice follows from `seed`.
    pub fn new(seed: u64, link: Link) -> Self {
        let epoch = tokio::time::Instant::now().into_std();
        Self { world: Arc::new(Mutex::new(World::new(seed, link))), epoch, slowness: 1 }
    }

    /// Makes the network's clock run `factor` times slower than tokio's, whose millisecond is too
    /// coarse for short links. Call it before making hosts, and scale timeouts to match.
    #[must_use]
    pub fn slowed(mut self, factor: u32) -> Self {
        self.slowness = factor.max(1);
        self
    }

    /// Changes every link from now on.
    pub fn set_link(&self, link: Link) {
        self.world().link = link;
    }

    /// Makes a host a *site*, all of whose traffic shares one link of `mbit` in each direction.
    pub fn set_site(&self, ip: impl Into<IpAddr>, mbit: f64) {
        self.world().sites.entry(ip.into()).or_default().mbit = mbit;
    }

    /// Drops, or stops dropping, the packets from one host to another.
    pub fn set_cut(&self, from: impl Into<IpAddr>, to: impl Into<IpAddr>, cut: bool) {
        let direction = (from.into(), to.into());
        let cuts = &mut self.world().cuts;
        let _ = if cut { cuts.insert(direction) } else { cuts.remove(&direction) };
    }

    /// Makes `name` resolve to `ips`, in that order.
    pub fn set_name(&self, name: &str, ips: &[IpAddr]) {
        self.world().names.insert(name.to_owned(), ips.to_vec());
    }

    /// Drops, or stops dropping, all packets to and from a host.
    pub fn set_dark(&self, ip: impl Into<IpAddr>, dark: bool) {
        let hosts = &mut self.world().dark_hosts;
        let _ = if dark { hosts.insert(ip.into()) } else { hosts.remove(&ip.into()) };
    }

    /// Drops all packets to and from one socket address, for good.
    pub fn darken_port(&self, addr: SocketAddr) {
        self.world().dark_ports.insert(addr);
    }

    /// Drops, or stops dropping, the packets from a host that carry an ECN mark.
    pub fn set_marks_dropped(&self, ip: impl Into<IpAddr>, dropped: bool) {
        let hosts = &mut self.world().marks_dropped;
        let _ = if dropped { hosts.insert(ip.into()) } else { hosts.remove(&ip.into()) };
    }

    /// Makes every send of a host fail with `error`, as a missing route or a firewall does.
    pub fn set_send_error(&self, ip: impl Into<IpAddr>, error: Option<io::ErrorKind>) {
        let errors = &mut self.world().send_errors;
        match error {
            Some(error) => errors.insert(ip.into(), error),
            None => errors.remove(&ip.into()),
        };
    }

    /// Closes all sockets of a host without a word, as `kill -9` does. The host stays up, and
    /// refuses packets to them. Endpoints that were on it can never use the network again.
    pub fn kill(&self, ip: impl Into<IpAddr>) {
        let ip = ip.into();
        let mut world = self.world();
        *world.hosts.entry(ip).or_default() += 1;
        world.moved.retain(|addr, _| addr.ip() != ip);
        world.sockets.retain(|addr, _| addr.ip() != ip);
    }

    /// Has a NAT move a socket to another port. Packets to the one before are refused.
    pub fn rebind(&self, socket: SocketAddr) {
        let mut world = self.world();
        let outside = world.free_address(socket.ip());
        world.moved.insert(socket, outside);
    }

    /// Tells `socket` once, truly or not, that the port of `peer` is closed.
    pub fn report_closed(&self, socket: SocketAddr, peer: SocketAddr) {
        self.world().refuse(socket, peer, self.elapsed());
    }

    /// The addresses of all open sockets. A host's ports are picked in rising order.
    pub fn sockets(&self) -> Vec<SocketAddr> {
        self.world().sockets.keys().copied().collect()
    }

    /// What has become of the packets so far.
    pub fn counts(&self) -> Counts {
        self.world().counts
    }

    /// A hash of every packet's time, addresses and size. Two runs that differ seldom share it.
    pub fn digest(&self) -> u64 {
        self.world().digest.finish()
    }

    /// How much of the network's own time has passed.
    pub fn elapsed(&self) -> Duration {
        (tokio::time::Instant::now().into_std() - self.epoch) / self.slowness
    }

    /// When tokio's clock shows that much of the network's time to have passed.
    pub(super) fn at(&self, elapsed: Duration) -> tokio::time::Instant {
        (self.epoch + elapsed * self.slowness).into()
    }

    pub(super) fn world(&self) -> MutexGuard<'_, World> {
        lock(&self.world)
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network").finish_non_exhaustive()
    }
}
