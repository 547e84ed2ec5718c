//! The entry point: credentials and settings, from which pipes are opened and accepted.

use std::{fmt, sync::Arc};

use tokio::time::Instant;

use super::{
    connect::{Node, PING_SERVICE},
    context::{Config, ServiceTasks},
    duplex::Pipe,
    listener::Listener,
    stats::Ping,
};
use crate::{Address, Credentials, Result, ToAddress, wire::Marker};

/// The service of [`Endpoint::connect`] and [`Endpoint::listen`].
const DEFAULT_SERVICE: &str = "";

/// One node's presence on the network. It can connect, listen, or both.
///
/// Clones share connections and ports. Pipes and listeners keep their endpoint alive; when the
/// last of them all is dropped it shuts down in the background. Call
/// [`shutdown`](Self::shutdown) before the process exits, so that peers hear a goodbye.
///
/// ```
/// use tensorduct::{ClusterKey, Credentials, Endpoint, Message};
///
/// # #[tokio::main] async fn main() -> tensorduct::Result<()> {
/// let endpoint = Endpoint::new(Credentials::from_key(ClusterKey::generate()?))?;
/// let mut listener = endpoint.listen("127.0.0.1:0").await?;
///
/// let mut client = endpoint.connect(listener.local_addr()).await?;
/// client.send(Message::new().with_metadata("hello")).await?;
///
/// let mut server = listener.accept().await?;
/// assert_eq!(server.recv().await?.unwrap().metadata(), "hello");
/// client.close().await?;
/// endpoint.shutdown().await;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Endpoint(Arc<Node>);

impl Endpoint {
    /// An endpoint with the default [`Config`], on the current tokio runtime.
    pub fn new(credentials: Credentials) -> Result<Self> {
        Self::with_config(credentials, Config::default())
    }

    /// An endpoint with `config`. It opens no socket until it connects or listens.
    pub fn with_config(credentials: Credentials, config: Config) -> Result<Self> {
        Ok(Self(Arc::new(Node::new(credentials, config)?)))
    }

    /// Opens a pipe to the default service at `address`.
    ///
    /// The first pipe to an address makes the connection, trying with backoff until
    /// [`Config::connect_timeout`], so the server may start later. Rejected credentials fail at
    /// once. Later pipes share that connection and cost no round trip, but wait while
    /// [`Config::max_pipes`] of the server's are open. The connection closes once it has had no
    /// pipe for [`Config::idle_timeout`], and the next pipe makes another.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future opens no pipe. A connection under way goes on, for later pipes.
    pub async fn connect(&self, address: impl ToAddress) -> Result<Pipe> {
        self.connect_service(address, DEFAULT_SERVICE).await
    }

    /// As [`connect`](Self::connect), to a named service. If the server has no such service, the
    /// pipe fails with [`NotFound`](crate::ErrorKind::NotFound) one round trip later.
    ///
    /// # Cancel safety
    ///
    /// As for [`connect`](Self::connect).
    pub async fn connect_service(&self, address: impl ToAddress, service: &str) -> Result<Pipe> {
        let address = address.to_address()?;
        self.open(&address, &Marker::new(service)?, true).await
    }

    /// Offers the default service on the UDP address `address`. Port 0 picks a free port.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future binds nothing.
    pub async fn listen(&self, address: impl ToAddress) -> Result<Listener> {
        self.listen_service(address, DEFAULT_SERVICE).await
    }

    /// As [`listen`](Self::listen), for a named service. Services of one endpoint share a port
    /// when they name the same address. Names that start with `tensorduct.` are the crate's own.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future binds nothing.
    pub async fn listen_service(&self, address: impl ToAddress, service: &str) -> Result<Listener> {
        Marker::new(service)?;
        let address = address.to_address()?;
        Ok(Listener::new(self.0.listen(address, service).await?, self.0.clone()))
    }

    /// Connects to `address` and times one round trip. Every listening endpoint answers.
    ///
    /// # Cancel safety
    ///
    /// As for [`connect`](Self::connect).
    pub async fn ping(&self, address: impl ToAddress) -> Result<Ping> {
        let mut pipe = self.connect_service(address, PING_SERVICE).await?;
        let start = Instant::now();
        pipe.finish();
        pipe.recv().await?;
        Ok(Ping { round_trip: start.elapsed(), peer: pipe.peer().clone(), stats: pipe.stats() })
    }

    /// Stops listening and receiving, gives queued messages [`Config::shutdown_grace`] to leave,
    /// and closes every connection. When it returns, the ports are free and no task is left.
    ///
    /// That includes the endpoint's RPC servers, queues and KV clients. One-way handlers get the
    /// same grace period, and are then cancelled. If a handler itself calls this, it returns once
    /// the connections are closed, and no one-way handler is cancelled.
    ///
    /// Only [`Pipe::close`] proves delivery, so call that first where it matters.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the shutdown goes on in the background.
    pub async fn shutdown(&self) {
        self.0.shut_down().await;
    }

    /// Unless `patient`, a connection that has no room for another pipe is an error.
    pub(crate) async fn open(
        &self,
        address: &Address,
        marker: &Marker,
        patient: bool,
    ) -> Result<Pipe> {
        Ok(Pipe::new(self.0.open(address, marker, patient).await?, &self.0))
    }

    /// Why there is no connection to `address` yet, if that is known to be more than silence.
    #[cfg(any(feature = "group", feature = "rpc"))]
    pub(crate) fn connect_setback(&self, address: &Address) -> Option<crate::Error> {
        self.0.sessions.setback(address)
    }

    /// What has moved on the present connection to `address`.
    #[cfg(feature = "kv")]
    pub(crate) fn traffic(&self, address: &Address) -> super::session::Traffic {
        self.0.sessions.live(address).map(|session| session.traffic()).unwrap_or_default()
    }

    /// A number that nobody else picks. On a simulated network it follows from the seed, the host,
    /// the time and `purpose`, so that a run replays.
    #[cfg(any(feature = "group", feature = "transfer"))]
    pub(crate) fn random_id(&self, purpose: impl std::hash::Hash) -> Result<u64> {
        use std::hash::BuildHasher;
        if let Some(seed) = self.config().network.seed() {
            return Ok(rustc_hash::FxBuildHasher.hash_one((seed, purpose)));
        }
        let mut bytes = [0; 8];
        let failed =
            |_| crate::Error::new(crate::ErrorKind::Io, "the system has no random numbers");
        aws_lc_rs::rand::fill(&mut bytes).map_err(failed)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// For each group that has evicted this endpoint, by its service: the last operation that counted.
    #[cfg(feature = "group")]
    pub(crate) fn evictions(
        &self,
    ) -> std::sync::MutexGuard<'_, std::collections::HashMap<String, u64>> {
        crate::sync::lock(&self.0.context.evictions)
    }

    pub(crate) fn service_tasks(&self) -> ServiceTasks {
        ServiceTasks(self.0.context.clone())
    }

    pub(crate) fn config(&self) -> &Config {
        &self.0.context.config
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("config", self.config()).finish_non_exhaustive()
    }
}
