//! The process that owns a graph store.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    os::fd::{BorrowedFd, OwnedFd},
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use serde::Serialize;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Domain, door,
    protocol::{Key, Layout, MAX_FEATURES, Opening, Request, Welcome},
};
use crate::{
    Error, ErrorKind, Result, Role, SharedTensor, Tensor,
    barrier::{Arrival, CallNumber, Members, Membership},
    graph::Graph,
    per_process::random_id,
    ranks::{Holder, Ranks},
    shm::{Channel, Door, Sealed},
    sync::{blocking, bounded, lock},
    text::list,
};

/// What a [`StoreServer`] publishes. [`Store`](super::Store) has an example.
#[derive(Debug, Clone)]
pub struct StoreSpec {
    name: String,
    graph: Graph,
    workers: u32,
    features: BTreeMap<Key, Tensor>,
}

/// Serves a graph to the [`Store`](super::Store)s of this user on this host, in the background.
///
/// Dropping it frees the name. What workers have attached stays valid.
///
/// [`Store`](super::Store) has an example.
#[derive(Debug)]
pub struct StoreServer {
    state: Arc<State>,
    task: AbortOnDropHandle<()>,
}

#[derive(Debug)]
struct State {
    name: String,
    arrays: [Sealed; 3],
    graph: Graph,
    features: Mutex<BTreeMap<Key, SharedTensor>>,
    members: Arc<Members>,
    workers: u32,
    ranks: Ranks<Worker>,
}

/// The holder of a rank.
#[derive(Debug, Clone)]
struct Worker {
    /// The secret by which its requests are known.
    ticket: u64,
    /// Set when it goes.
    fate: Arc<OnceLock<Fate>>,
}

/// In the order in which their ranks are given out again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    Died,
    Left,
}

impl Holder for Worker {
    async fn is_live(&self) -> bool {
        self.fate.get().is_none()
    }

    fn describe(&self) -> String {
        "worker".to_owned()
    }
}

impl StoreSpec {
    /// A store called `name` that holds `graph`, for a number of `workers`.
    pub fn new(name: impl Into<String>, graph: Graph, workers: u32) -> Self {
        Self { name: name.into(), graph, workers, features: BTreeMap::new() }
    }

    /// Adds a feature, with a row for each node or each edge.
    #[must_use]
    pub fn with_feature(mut self, domain: Domain, name: impl Into<String>, values: Tensor) -> Self {
        self.features.insert(Key::new(domain, name), values);
        self
    }
}

impl StoreServer {
    /// Takes the name, moves the data into shared memory, and only then answers workers.
    ///
    /// The private copy is freed unless the caller keeps a clone of it.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future publishes nothing.
    pub async fn publish(spec: StoreSpec) -> Result<Self> {
        let name = spec.name.clone();
        let publish = async {
            if spec.workers == 0 {
                return Err(Error::invalid("it needs at least one worker"));
            }
            check_room(spec.features.len())?;
            spec.features
                .iter()
                .try_for_each(|(key, values)| key.check(values.spec(), &spec.graph))?;
            let door = Door::bind_patiently(&door(&spec.name)).await?;
            let state = Arc::new(blocking(|| State::new(spec)).await?);
            Ok(Self {
                task: AbortOnDropHandle::new(tokio::spawn(state.clone().serve(door))),
                state,
            })
        };
        publish.await.map_err(|error: Error| {
            error.context(format!("cannot publish the graph store {name:?}"))
        })
    }

    /// Waits until all its workers have come, and have then left or died, and frees the name. The
    /// error lists those that died.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future stops the server.
    pub async fn wait(self) -> Result<()> {
        let Self { state, task } = self;
        state.members.all_gone().await;
        task.abort();
        let _ = task.await;
        let mut workers = state.ranks.holders();
        workers.retain(|_, worker| worker.fate.get() == Some(&Fate::Died));
        let dead: Vec<u32> = workers.into_keys().collect();
        let Some(&first) = dead.first() else { return Ok(()) };
        let text = format!("workers of the graph store {:?} died: {}", state.name, list(&dead));
        Err(Error::new(ErrorKind::PeerLost, text).about(Role::Member, first))
    }
}

impl State {
    fn new(StoreSpec { name, graph, workers, features }: StoreSpec) -> Result<Self> {
        let [indptr, indices, edge_ids] = graph.arrays().map(Sealed::new);
        let arrays = [indptr?, indices?, edge_ids?];
        let graph = Graph::unchecked(arrays.each_ref().map(|array| array.tensor().clone()))?;
        let share = |(key, values)| Ok((key, SharedTensor::from_tensor(&values)?));
        let features = Mutex::new(features.into_iter().map(share).collect::<Result<_>>()?);
        Ok(Self {
            name,
            arrays,
            graph,
            features,
            members: Members::new(workers),
            workers,
            ranks: Ranks::new(workers),
        })
    }

    async fn serve(self: Arc<Self>, door: Door) {
        let mut visitors = FuturesUnordered::new();
        loop {
            tokio::select! {
                // First, so that a worker's death is seen before the worker that replaces it.
                biased;
                Some(visit) = visitors.next() => if let Err(error) = visit {
                    tracing::debug!(%error, "a request to the graph store failed");
                },
                channel = door.accept() => match channel {
                    Ok(channel) => visitors.push(self.visit(channel)),
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a worker");
                        sleep(Duration::from_millis(100)).await;
                    }
                },
            }
        }
    }

    async fn visit(&self, channel: Channel) -> Result<()> {
        let result = match channel.recv().await {
            Ok(None) => return Ok(()),
            // It gave up while the graph was being published, so it never was a worker.
            Ok(Some((Opening::Join, _))) if channel.has_hung_up() => return Ok(()),
            Ok(Some((Opening::Join, _))) => self.host(&channel).await,
            Ok(Some((Opening::Ask { ticket, request, number }, fds))) => {
                self.answer(&channel, ticket, request, number, fds).await
            }
            Err(error) => Err(error),
        };
        match result {
            Ok(()) => Ok(()),
            Err(error) => channel.send(&Result::<()>::Err(error), &[]).await,
        }
    }

    /// Keeps a worker's rank for as long as its connection lasts.
    async fn host(&self, channel: &Channel) -> Result<()> {
        let worker = Worker { ticket: random_id(), fate: Arc::default() };
        let (rank, membership) = self.admit(&worker).await?;
        let lengths = self.graph.arrays().map(Tensor::len);
        let welcome =
            Welcome { ticket: worker.ticket, worker: rank, workers: self.workers, lengths };
        let fds = self.arrays.each_ref().map(Sealed::fd);
        let left = reply(channel, &welcome, &fds).await.is_ok()
            && matches!(channel.recv::<()>().await, Ok(Some(_)));
        worker.fate.get_or_init(|| if left { Fate::Left } else { Fate::Died });
        if left {
            membership.leave();
        }
        Ok(())
    }

    /// Gives out every rank once before any again, so that the count of workers is always reached.
    async fn admit(&self, worker: &Worker) -> Result<(u32, Membership)> {
        loop {
            let Some(rank) = self.next_rank() else {
                let text = format!("all of its {} workers are attached", self.workers);
                return Err(Error::new(ErrorKind::Overloaded, text));
            };
            // It fails if another worker took that rank while this one waited its turn.
            if let Ok(claim) = self.ranks.claim(rank, |_| false).await {
                claim.grant(worker.clone());
                return Ok((rank, self.members.join(rank, true)));
            }
        }
    }

    fn next_rank(&self) -> Option<u32> {
        let holders = self.ranks.holders();
        let unused = Some(holders.len() as u32).filter(|&rank| rank < self.workers);
        let vacant = holders.iter().filter_map(|(&rank, holder)| Some((holder.fate.get()?, rank)));
        unused.or(vacant.min().map(|(_, rank)| rank))
    }

    async fn answer(
        &self,
        channel: &Channel,
        ticket: u64,
        request: Request,
        number: Option<CallNumber>,
        fds: Vec<OwnedFd>,
    ) -> Result<()> {
        let mut workers = self.ranks.holders().into_iter();
        let worker =
            workers.find(|(_, worker)| worker.ticket == ticket && worker.fate.get().is_none());
        let stranger =
            || Error::new(ErrorKind::PeerLost, "its server has been replaced; attach again");
        let (rank, _) = worker.ok_or_else(stranger)?;
        let feature = match request {
            Request::List => {
                let keys: Vec<_> = lock(&self.features).keys().cloned().collect();
                return reply(channel, &keys, &[]).await;
            }
            Request::Barrier(timeout) => {
                let arrival =
                    Arrival { rank, among: None, number, timeout: bounded(timeout), fault: None };
                tokio::select! {
                    // An arrival that was dropped at once must still count, and fail.
                    biased;
                    outcome = self.members.arrive(arrival) => outcome?,
                    _ = channel.recv::<()>() => return Ok(()),
                }
                return reply(channel, &(), &[]).await;
            }
            Request::Open(key) => {
                let missing = || Error::new(ErrorKind::NotFound, format!("{key} does not exist"));
                lock(&self.features).get(&key).cloned().ok_or_else(missing)?
            }
            Request::Create(key, layout) => self.create(key, &layout, fds)?,
        };
        reply(channel, &Layout::of(feature.spec()), &[feature.fd()]).await
    }

    fn create(&self, key: Key, layout: &Layout, mut fds: Vec<OwnedFd>) -> Result<SharedTensor> {
        let spec = layout.spec()?;
        key.check(&spec, &self.graph)?;
        let mut features = lock(&self.features);
        let count = features.len();
        match features.entry(key) {
            Entry::Occupied(existing) => existing
                .key()
                .check_same(existing.get().spec(), &spec)
                .map(|()| existing.get().clone()),
            Entry::Vacant(place) => {
                check_room(count + 1)?;
                let fd = fds
                    .pop()
                    .ok_or_else(|| Error::protocol("a new feature came without its segment"))?;
                Ok(place.insert(SharedTensor::attach(fd, spec)?).clone())
            }
        }
    }
}

async fn reply<T: Serialize>(channel: &Channel, value: &T, fds: &[BorrowedFd<'_>]) -> Result<()> {
    channel.send(&Result::<_>::Ok(value), fds).await
}

fn check_room(features: usize) -> Result<()> {
    if features > MAX_FEATURES {
        let text = format!("a store holds at most {MAX_FEATURES} features, not {features}");
        return Err(Error::new(ErrorKind::TooLarge, text));
    }
    Ok(())
}
