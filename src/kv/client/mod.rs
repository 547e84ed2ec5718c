//! The KV client.

mod ack;
mod catalog;
mod keyed;
mod link;
mod session;
mod settings;
mod snapshots;
mod steps;
mod table;

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

pub use ack::{Ack, Outcome, PushError};
use futures::future::{join_all, try_join_all};
use link::{Link, Patience};
use session::SessionTask;
pub use snapshots::SaveReport;
pub use table::Table;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::Instant,
};
use tokio_util::task::TaskTracker;

use super::{
    SERVICE,
    protocol::{Barrier, Shutdown, Update},
};
use crate::{
    Endpoint, Error, ErrorKind, Result, ToAddress,
    barrier::{Calls, DEFAULT_TIMEOUT},
    per_process::random_id,
    rpc::{self, CallError},
    sync::{bounded, lock},
};

/// The most bytes of unanswered pushes, counted in KiB. A larger push goes alone.
const WINDOW_KIB: usize = 256 << 10;

/// With this many failures unseen, pushing is refused until they are.
const MAX_UNSEEN: usize = 1024;

/// A connection to every server of a store, cheap to clone. The [module](super) has an example.
///
/// It reconnects by itself. When the last clone and the last [`Table`] are dropped, its pushes
/// are still seen through, and then it leaves.
#[derive(Debug, Clone)]
pub struct Client {
    inner: Arc<Inner>,
    patience: Patience,
}

#[derive(Debug)]
struct Inner {
    links: Vec<Arc<Link>>,
    rank: Option<u32>,
    tasks: TaskTracker,
    room: Arc<Semaphore>,
    unseen: ack::Unseen,
    /// The count of pushes. It is held while one is queued, so all servers see one order.
    pushes: Mutex<u64>,
    barriers: Calls,
}

impl Client {
    /// Connects to `servers`, whose ids are their positions, as the member `rank` of barriers.
    /// They may start later, within [`Config::connect_timeout`](crate::Config::connect_timeout).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, servers that it had reached see this rank die.
    pub async fn connect(
        endpoint: &Endpoint,
        rank: u32,
        servers: impl IntoIterator<Item = impl ToAddress>,
    ) -> Result<Self> {
        Self::start(endpoint, servers, Some(rank)).await
    }

    /// As [`connect`](Self::connect), for a client that is in no barrier.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn connect_unranked(
        endpoint: &Endpoint,
        servers: impl IntoIterator<Item = impl ToAddress>,
    ) -> Result<Self> {
        Self::start(endpoint, servers, None).await
    }

    async fn start(
        endpoint: &Endpoint,
        servers: impl IntoIterator<Item = impl ToAddress>,
        rank: Option<u32>,
    ) -> Result<Self> {
        let (config, who) = (endpoint.config(), (random_id(), rank));
        let mut clients: Vec<rpc::Client> = Vec::new();
        for server in servers {
            let client = rpc::Client::for_service(endpoint, server, SERVICE)?;
            if clients.iter().any(|other| other.address() == client.address()) {
                return Err(Error::invalid(format!(
                    "the server {} is listed twice",
                    client.address()
                )));
            }
            clients.push(client);
        }
        if clients.is_empty() {
            return Err(Error::invalid("a KV client needs at least one server"));
        }
        // With the liveness timeout before it, a push knows its fate within 30 s by default.
        let (deadline, patience) =
            (Instant::now() + config.connect_timeout, config.liveness_timeout / 2);
        let connects: Vec<_> = (0..)
            .zip(clients)
            .map(|(id, rpc)| {
                SessionTask::connect(rpc, id, who, deadline, patience, endpoint.service_tasks())
            })
            .collect();
        let (links, work): (Vec<_>, Vec<_>) = try_join_all(connects).await?.into_iter().unzip();
        let tasks = TaskTracker::new();
        for work in work {
            endpoint.service_tasks().spawn(tasks.track_future(work));
        }
        tasks.close();
        let room = Arc::new(Semaphore::new(WINDOW_KIB));
        let inner = Inner {
            links,
            rank,
            tasks,
            room,
            unseen: Arc::default(),
            pushes: Mutex::new(0),
            barriers: Calls::default(),
        };
        Ok(Self { inner: Arc::new(inner), patience: Patience::WhileProgressing })
    }

    /// A client whose pulls and look-ups, and those of tables that it opens, may each take
    /// `timeout`. By default one fails only after 30 s with no progress: while no data moves between
    /// this client and the server, and the server has no queue of calls.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { inner: self.inner.clone(), patience: Patience::Within(timeout) }
    }

    /// This client's rank, if it has one.
    pub fn rank(&self) -> Option<u32> {
        self.inner.rank
    }

    /// How many servers there are.
    pub fn num_servers(&self) -> u32 {
        self.links().len() as u32
    }

    /// Waits until every earlier push has an outcome, and reports the oldest failure that has not
    /// been seen. Call it until it succeeds to see them all.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn flush(&self) -> Result<(), PushError> {
        self.settle().await;
        lock(&self.inner.unseen).pop_first().map_or(Ok(()), |(_, error)| Err(error))
    }

    /// Waits for every rank, for up to 30 minutes. When it returns, every member's earlier pushes
    /// are applied on every server.
    ///
    /// It fails for all if a member dies, leaves, times out, or has a failed push that it has not
    /// seen. The error names that member in [`Error::rank`], and its [`role`](Error::role) is
    /// `Member`; if a server is at fault, it is `Server`. A client and its clones are one
    /// member, so a second call while one waits fails the first, and is the next arrival.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future fails this barrier for all: at once if this member had arrived, and
    /// otherwise at its next call. Its nth call always meets the others' nth, or fails.
    pub async fn barrier(&self) -> Result<()> {
        self.barrier_within(DEFAULT_TIMEOUT).await
    }

    /// As [`barrier`](Self::barrier), for up to `timeout`.
    ///
    /// # Cancel safety
    ///
    /// As for [`barrier`](Self::barrier).
    pub async fn barrier_within(&self, timeout: Duration) -> Result<()> {
        self.meet(None, bounded(timeout)).await
    }

    /// As [`barrier`](Self::barrier), among `ranks` and for up to `timeout`.
    ///
    /// # Cancel safety
    ///
    /// As for [`barrier`](Self::barrier).
    pub async fn barrier_among(
        &self,
        ranks: impl IntoIterator<Item = u32>,
        timeout: Duration,
    ) -> Result<()> {
        self.meet(Some(ranks.into_iter().collect()), bounded(timeout)).await
    }

    /// Sees this client's pushes through, and then asks every server to shut down.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, only some servers may have been asked.
    pub async fn shutdown_servers(&self) -> Result<()> {
        self.flush().await?;
        let calls: Vec<_> =
            self.links().iter().map(|link| link.call(Shutdown {}, self.patience)).collect();
        join_all(calls).await.into_iter().collect()
    }

    /// Flushes, and leaves cleanly, for all clones.
    ///
    /// # Cancel safety
    ///
    /// Once polled, it goes on in the background; only the report of failures is lost.
    pub async fn close(self) -> Result<(), PushError> {
        self.links().iter().for_each(|link| link.close());
        self.inner.tasks.wait().await;
        self.flush().await
    }

    /// Waits until every earlier push has an outcome.
    async fn settle(&self) {
        let flushes: Vec<_> = self.links().iter().map(|link| link.flush()).collect();
        join_all(flushes).await;
    }

    async fn meet(&self, ranks: Option<BTreeSet<u32>>, timeout: Duration) -> Result<()> {
        let call = self.inner.barriers.begin(&ranks);
        let link = self.link(0);
        let began = Instant::now();
        if !link.is_connected() {
            link.report(link.enqueue(None, None));
        }
        let settled = tokio::time::timeout(timeout, self.settle()).await;
        // A failure counts as seen only once this returns it.
        let unseen =
            lock(&self.inner.unseen).first_key_value().map(|(push, error)| (*push, error.clone()));
        let fault = match settled {
            _ if unseen.is_some() => unseen.clone().map(|(_, error)| error.into()),
            Ok(()) => None,
            Err(_) => {
                Some(Error::new(ErrorKind::TimedOut, format!("its pushes took over {timeout:?}")))
            }
        };
        // The server keeps the time, so that all members get one answer.
        let left = timeout.saturating_sub(began.elapsed());
        let arrival =
            Barrier { ranks, timeout: left, fault: fault.clone(), number: Some(call.number()) };
        let met = link.send(link.address(arrival), left + self.patience.limit()).await;
        // A server that has no session for this client has not counted the call.
        match &met {
            Err(CallError::Application(error)) if error.kind() == ErrorKind::Closed => {}
            Ok(()) | Err(CallError::Application(_)) => call.note_answer(),
            Err(_) => {}
        }
        let met = met.map_err(|error| link.blame(error.into()));
        unseen.inspect(|(push, _)| drop(lock(&self.inner.unseen).remove(push)));
        fault.map_or(met, Err)
    }

    async fn reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        if lock(&self.inner.unseen).len() >= MAX_UNSEEN {
            return Err(Error::new(
                ErrorKind::Refused,
                format!("{MAX_UNSEEN} earlier pushes have failed; flush to see why"),
            ));
        }
        let room =
            self.inner.room.clone().acquire_many_owned((bytes / 1024 + 1).min(WINDOW_KIB) as u32);
        Ok(room.await.expect("the semaphore is never closed"))
    }

    fn commit(&self, table: &str, parts: Vec<(usize, Update)>, room: OwnedSemaphorePermit) -> Ack {
        let mut count = lock(&self.inner.pushes);
        *count += 1;
        let ticket = ack::Ticket::new(*count, table, parts.len(), room, self.inner.unseen.clone());
        let enqueue = |(server, update)| {
            let link = self.link(server);
            (link, link.enqueue(Some(update), Some(ticket.clone())))
        };
        let refused: Vec<_> = parts.into_iter().map(enqueue).collect();
        drop(count);
        for (link, settled) in refused {
            link.report(settled);
        }
        Ack(ticket)
    }

    fn links(&self) -> &[Arc<Link>] {
        &self.inner.links
    }

    fn link(&self, server: usize) -> &Link {
        &self.inner.links[server]
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.links.iter().for_each(|link| link.close());
    }
}
