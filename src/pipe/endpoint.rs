//! The entry point: credentials and settings, from which pipes are opened and accepted.

use std::{fmt, sync::Arc};

use tokio::time::Instant;

use super::{
    connect::{Health, Node, PING_SERVICE},
    context::{Config, ServiceTasks},
    duplex::Pipe,
    listener::Listener,
    stats::Ping,
};
use crate::{Address, Credentials, Identity, Result, ToAddress, wire::Marker};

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
        self.listen_as(address, service, Health::Ready).await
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
        let health = pipe.recv().await?.as_ref().map_or(Health::Ready, Health::from_message);
        let round_trip = start.elapsed();
        Ok(Ping { round_trip, peer: pipe.peer().clone(), stats: pipe.stats(), health })
    }

    /// Replaces the credentials, as a change of their files does. Every later handshake uses the new
    /// ones, and open pipes go on.
    ///
    /// If this end now presents another key or certificate, it connects to its servers again in the
    /// background, and new pipes then use the new connections. A peer whose certificate is revoked is
    /// disconnected. One whose key or CA is no longer trusted gets no new pipes, or with
    /// [`Config::disconnect_untrusted`] is disconnected too.
    ///
    /// ```
    /// # use tensorduct::{ClusterKey, Credentials, Endpoint};
    /// # #[tokio::main] async fn main() -> tensorduct::Result<()> {
    /// let (old, new) = (ClusterKey::generate()?, ClusterKey::generate()?);
    /// let endpoint = Endpoint::new(Credentials::from_key(old.clone()))?;
    /// endpoint.set_credentials(Credentials::from_key(old).trust(new)?)?;
    /// # Ok(()) }
    /// ```
    pub fn set_credentials(&self, credentials: Credentials) -> Result<()> {
        self.0.context.set_credentials(credentials)
    }

    /// Closes the connection of each peer, client or server, that is `unwanted`, and returns how
    /// many those are. Only [`Config::authorize`] or the credentials keep it from connecting again.
    pub fn disconnect(&self, unwanted: impl FnMut(&Identity) -> bool) -> usize {
        self.0.context.disconnect(unwanted)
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

    /// Offers a service whose health starts as `health`.
    pub(crate) async fn listen_as(
        &self,
        address: impl ToAddress,
        service: &str,
        health: Health,
    ) -> Result<Listener> {
        Marker::new(service)?;
        let address = address.to_address()?;
        Ok(Listener::new(self.0.listen(address, service, health).await?, self.0.clone()))
    }

    /// The connection to `address` that new pipes use, made now if there is none.
    #[cfg(feature = "rpc")]
    pub(crate) async fn link(&self, address: &Address) -> Result<super::ServerLink> {
        let session = self.0.sessions.session(&self.0.context, address).await?;
        Ok(super::ServerLink::new(session, self.0.clone()))
    }

    /// Has the dialling of `address`, if that is under way, try once more at once.
    #[cfg(feature = "rpc")]
    pub(crate) fn hurry(&self, address: &Address) {
        self.0.sessions.hurry(address);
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

    /// What has moved on the connections to `address`. There are two while credentials change.
    #[cfg(feature = "kv")]
    pub(crate) fn traffic(&self, address: &Address) -> super::session::Traffic {
        super::session::Traffic::of(&self.0.context.sessions_with(address))
    }

    /// A number that nobody else picks. On a simulated network it follows from the seed, the host,
    /// the time and `purpose`, so that a run replays.
    #[cfg(any(feature = "group", feature = "rpc", feature = "transfer"))]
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
