//! An endpoint's settings.

use std::{fmt, ops::RangeInclusive, sync::Arc, time::Duration};

use tokio::runtime::Handle;

use crate::{
    Carrier, Congestion, Error, Identity, Limits, Result,
    transport::{Network, Settings},
    wire::{MAX_LANES, RESERVE},
};

/// Settings for an [`Endpoint`](crate::Endpoint).
///
/// The defaults fill any link from 10 Mbit/s to 10 Gbit/s.
///
/// ```
/// use std::time::Duration;
/// use tensorduct::Config;
///
/// let config = Config::default()
///     .liveness_timeout(Duration::from_secs(5))
///     .authorize(|peer| peer.has_name("trainer.example"));
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Config {
    pub(crate) connect_timeout: Duration,
    pub(crate) liveness_timeout: Duration,
    pub(crate) shutdown_grace: Duration,
    pub(in crate::pipe) idle_timeout: Duration,
    pub(crate) limits: Limits,
    pub(in crate::pipe) memory_budget: u64,
    pub(in crate::pipe) long_path_budget: u64,
    endpoint_memory_budget: Option<u64>,
    pub(crate) queue_bytes: u64,
    max_pipes: usize,
    pub(super) io_threads: usize,
    pub(super) runtime: Option<Handle>,
    /// `None` if they find their own number.
    pub(in crate::pipe) lanes: Option<usize>,
    pub(in crate::pipe) shared_memory: bool,
    accept_tcp: bool,
    /// `None` if UDP is tried first, and then TCP.
    pub(in crate::pipe) connect_over: Option<Carrier>,
    congestion: Congestion,
    max_connections: usize,
    socket_buffer: u64,
    ports: Option<RangeInclusive<u16>>,
    authorize: Option<Authorize>,
    pub(super) disconnect_untrusted: bool,
    pub(crate) network: Network,
}

/// More than any host has. Budgets are capped at it, so that sums of them cannot overflow.
const MOST_MEMORY: u64 = 1 << 60;

#[derive(Clone)]
struct Authorize(Arc<dyn Fn(&Identity) -> bool + Send + Sync>);

impl Default for Config {
    fn default() -> Self {
        Self {
            connect_timeout: Duration::from_secs(30),
            liveness_timeout: Duration::from_secs(20),
            shutdown_grace: Duration::from_secs(5),
            idle_timeout: Duration::from_secs(60),
            limits: Limits::default(),
            memory_budget: 256 << 20,
            long_path_budget: 640 << 20,
            endpoint_memory_budget: None,
            queue_bytes: 256 << 20,
            max_pipes: 1024,
            io_threads: 0,
            runtime: None,
            lanes: None,
            shared_memory: true,
            accept_tcp: false,
            connect_over: None,
            congestion: Congestion::default(),
            max_connections: 16_384,
            socket_buffer: 4 << 20,
            ports: None,
            authorize: None,
            disconnect_untrusted: false,
            network: Network::default(),
        }
    }
}

impl Config {
    /// Sets how long connecting keeps trying. The default, 30 s, lets the nodes of a job start in
    /// any order.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = crate::sync::bounded(timeout);
        self
    }

    /// Sets how long a peer may be silent before every wait on it fails. The default, 20 s,
    /// outlasts a routing change. Endpoints keep idle connections alive by themselves, and the
    /// shorter of the two ends' timeouts applies.
    pub fn liveness_timeout(mut self, timeout: Duration) -> Self {
        self.liveness_timeout = crate::sync::bounded(timeout);
        self
    }

    /// Sets how long shutting down waits for queued messages to leave. The default is 5 s.
    pub fn shutdown_grace(mut self, grace: Duration) -> Self {
        self.shutdown_grace = crate::sync::bounded(grace);
        self
    }

    /// Sets how long a connection stays open with no pipe. The default is 60 s. The next use makes
    /// a new connection, which costs a handshake and has to learn the path's rate again.
    ///
    /// The client closes it. A server whose port is full closes one after twice its own timeout.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.idle_timeout = crate::sync::bounded(timeout);
        self
    }

    /// Sets the largest message that this endpoint accepts.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Sets the most bytes that one connection may send ahead of what the application has asked
    /// for. A pipe uses at most half of what other pipes leave free, and no more than its path
    /// needs; each also has 32 KiB of its own, and may hold the descriptor of one message that
    /// waits to be asked for.
    ///
    /// The default is 256 MiB, or 640 MiB while a long, fast path needs that and the
    /// [endpoint's budget](Self::endpoint_memory_budget) has it to spare.
    pub fn memory_budget(mut self, bytes: u64) -> Self {
        self.memory_budget = bytes.min(MOST_MEMORY);
        self.long_path_budget = self.memory_budget;
        self
    }

    /// Sets the most bytes that all connections together may send ahead of what the application
    /// has asked for. The default is 1 GiB, or four times [`memory_budget`](Self::memory_budget) or
    /// [`queue_bytes`](Self::queue_bytes) if that is more.
    ///
    /// Connections that are busy share it evenly, and a sender whose share is spent waits. A
    /// message that the application is waiting for never needs a share, so none starves.
    ///
    /// Every pipe may still fill its own 32 KiB. If thousands of unread pipes take the total
    /// 64 MiB past the budget, a further message from a connection that has more than its share of
    /// them aborts its pipe with [`Overloaded`](crate::ErrorKind::Overloaded).
    pub fn endpoint_memory_budget(mut self, bytes: u64) -> Self {
        self.endpoint_memory_budget = Some(bytes.min(MOST_MEMORY));
        self
    }

    /// Sets the most bytes that a [`queue::Receiver`](crate::queue::Receiver) holds for all its
    /// senders together. The default is 256 MiB. Half is shared out evenly, at least 32 KiB each,
    /// and half takes messages that are larger than a share; one larger still is admitted alone.
    pub fn queue_bytes(mut self, bytes: u64) -> Self {
        self.queue_bytes = bytes;
        self
    }

    /// Sets how many pipes a client may have open on one connection; more wait their turn. The
    /// default is 1,024, whose own credit comes to 32 MiB.
    pub fn max_pipes(mut self, count: usize) -> Self {
        self.max_pipes = count;
        self
    }

    /// Sets how many connections each port accepts. The default is 16,384. As many again may be
    /// [lanes](Self::lanes) that clients open by themselves.
    pub fn max_connections(mut self, count: usize) -> Self {
        self.max_connections = count;
        self
    }

    /// Sets the size to ask for each socket's buffers. The default is 4 MiB. The system may grant
    /// less, which [`Stats`](crate::Stats) shows.
    pub fn socket_buffer(mut self, bytes: u64) -> Self {
        self.socket_buffer = bytes;
        self
    }

    /// Confines the endpoint to these UDP ports, for a firewall. Each connection that it makes takes
    /// one, and so does listening on port 0. By default the system picks them.
    pub fn ports(mut self, ports: RangeInclusive<u16>) -> Self {
        self.ports = Some(ports);
        self
    }

    /// Fixes how many connections this endpoint makes to each server, from 1 to 64.
    ///
    /// Large messages are spread over them in both directions, which helps where a network caps
    /// each flow or one core is full. Each comes from its own port, and counts toward the
    /// server's [`max_connections`](Self::max_connections). One that fails loses no data.
    ///
    /// By default there is one, and more are opened while each raises the rate without making
    /// others wait. An endpoint that is confined to some [`ports`](Self::ports) stays at one.
    pub fn lanes(mut self, count: usize) -> Self {
        self.lanes = Some(count);
        self
    }

    /// Sets whether large messages may go through shared memory, to and from a process of the same
    /// user on this host. By default they do, on Linux, if both ends allow it.
    ///
    /// That is several times as fast. The peer proves itself over QUIC as any other does, but the
    /// bytes in that memory are not encrypted. [`Stats::data_path`](crate::Stats::data_path) says
    /// which way they go.
    pub fn shared_memory(mut self, allowed: bool) -> Self {
        self.shared_memory = allowed;
        self
    }

    /// Sets whether each port that this endpoint listens on also takes clients over TCP, on the same
    /// port number. By default it does not, and leaves that TCP port to other uses.
    ///
    /// A client whose UDP is blocked then turns to TCP by itself. It is the same QUIC connection
    /// inside, with the same authentication and limits. [`Stats::carrier`](crate::Stats::carrier)
    /// says which is in use.
    pub fn accept_tcp(mut self, accept: bool) -> Self {
        self.accept_tcp = accept;
        self
    }

    /// Makes this endpoint connect over `carrier` alone. By default it tries UDP, and after half a
    /// second also TCP, which it uses only if UDP still gets no answer.
    pub fn connect_over(mut self, carrier: Carrier) -> Self {
        self.connect_over = Some(carrier);
        self
    }

    /// Sets the congestion control for what this endpoint sends.
    pub fn congestion(mut self, congestion: Congestion) -> Self {
        self.congestion = congestion;
        self
    }

    /// Runs the network on `count` threads of its own. The default, 0, uses the caller's runtime,
    /// which has the least latency. Use threads if the program blocks its runtime, as a training
    /// step may: an endpoint that is not polled looks dead to its peers.
    pub fn io_threads(mut self, count: usize) -> Self {
        self.io_threads = count;
        self
    }

    /// As many threads as help the network on this host: one for every two cores, up to 8.
    ///
    /// Each lane keeps about one thread busy, and the other cores are for the system's part of the
    /// work and for the program. The `tensorduct` command and the Python package use this number.
    pub fn suggested_threads() -> usize {
        std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, 8))
    }

    /// Runs the network on `runtime`, which needs timers and I/O, instead of on the current one.
    ///
    /// The endpoint can then be made, and its pipes used, from any thread and any executor. If the
    /// runtime ends, so does the endpoint. This and [`io_threads`](Self::io_threads) exclude each
    /// other.
    ///
    /// ```
    /// use tensorduct::{ClusterKey, Config, Credentials, Endpoint};
    ///
    /// let runtime = tokio::runtime::Runtime::new()?;
    /// let config = Config::default().runtime(runtime.handle().clone());
    /// let endpoint = Endpoint::with_config(Credentials::from_key(ClusterKey::generate()?), config)?;
    /// runtime.block_on(endpoint.shutdown());
    /// # Ok::<(), tensorduct::Error>(())
    /// ```
    pub fn runtime(mut self, runtime: Handle) -> Self {
        self.runtime = Some(runtime);
        self
    }

    /// Refuses every peer, client or server, for which `allow` returns false. It runs once for
    /// each connection, after the peer has proved its identity, and must not block.
    pub fn authorize(mut self, allow: impl Fn(&Identity) -> bool + Send + Sync + 'static) -> Self {
        self.authorize = Some(Authorize(Arc::new(allow)));
        self
    }

    /// Sets whether a peer is disconnected as soon as its cluster key or its CA is removed from the
    /// credentials. By default its open pipes go on, so that a rotation ends no long stream or
    /// group, and it gets no new ones. A peer whose certificate is revoked is always disconnected.
    pub fn disconnect_untrusted(mut self, disconnect: bool) -> Self {
        self.disconnect_untrusted = disconnect;
        self
    }

    /// Puts the endpoint on a host of a simulated network.
    #[cfg(feature = "sim")]
    #[doc(hidden)]
    pub fn simulate(mut self, host: crate::sim::Host) -> Self {
        self.network = Network::Simulated(host);
        self
    }

    /// How long a stripe may wait for its descriptor, which can be far behind it after a run of
    /// small messages on a slow link.
    pub(in crate::pipe) fn descriptor_patience(&self) -> Duration {
        self.liveness_timeout * 10
    }

    /// The limit on pipes, which [`settings`](Self::settings) has checked.
    pub(in crate::pipe) fn pipes_allowed(&self) -> u32 {
        self.max_pipes as u32
    }

    /// The endpoint's memory budget, as it was set or by default.
    pub(super) fn total_memory(&self) -> u64 {
        let default = self.memory_budget.max(self.queue_bytes).clamp(256 << 20, MOST_MEMORY) * 4;
        self.endpoint_memory_budget.unwrap_or(default)
    }

    pub(in crate::pipe) fn allows(&self, identity: &Identity) -> bool {
        self.authorize.as_ref().is_none_or(|allow| (allow.0)(identity))
    }

    /// Checks the values, and derives the transport's from them.
    pub(in crate::pipe) fn settings(&self) -> Result<Settings> {
        let check = |good: bool, rule: &str, found: &dyn fmt::Debug| {
            if good { Ok(()) } else { Err(Error::invalid(format!("{rule}, not {found:?}"))) }
        };
        let Self { liveness_timeout: liveness, max_pipes, io_threads, max_connections, .. } = *self;
        check(
            liveness >= Duration::from_millis(10),
            "liveness_timeout must be at least 10ms",
            &liveness,
        )?;
        check(
            self.idle_timeout >= Duration::from_millis(10),
            "idle_timeout must be at least 10ms",
            &self.idle_timeout,
        )?;
        check(
            self.runtime.is_none() || io_threads == 0,
            "with a runtime named, io_threads must be 0",
            &io_threads,
        )?;
        check((1..=1 << 16).contains(&max_pipes), "max_pipes must be 1 to 65536", &max_pipes)?;
        let lanes = self.lanes.unwrap_or(1);
        check((1..=MAX_LANES).contains(&lanes), "lanes must be 1 to 64", &lanes)?;
        check(io_threads <= 1024, "io_threads must be at most 1024", &io_threads)?;
        check(max_connections > 0, "max_connections must be at least 1", &max_connections)?;
        if let Some(ports) = &self.ports {
            check(
                *ports.start() > 0 && !ports.is_empty(),
                "ports must rise from 1 or more",
                ports,
            )?;
        }
        // Stripes that wait for their descriptor can hold all the credit, and must still leave room
        // for that descriptor and for granted messages. QUIC reports room an eighth at a time.
        let beside_budget = RESERVE * max_pipes as u64 + (32 << 20);
        let window = (self.memory_budget + beside_budget) * 2;
        let window = window.max((self.long_path_budget + beside_budget) / 4 * 5);
        Ok(Settings {
            network: self.network.clone(),
            liveness,
            congestion: self.congestion,
            socket_buffer: self.socket_buffer.min(1 << 29) as usize,
            ports: self.ports.clone(),
            max_connections,
            accepts_tcp: self.accept_tcp,
            window,
        })
    }
}

impl fmt::Debug for Authorize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Authorize")
    }
}
