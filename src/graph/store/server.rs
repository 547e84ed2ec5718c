//! The process that owns a graph store.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    os::fd::{BorrowedFd, OwnedFd},
    sync::{Arc, Mutex},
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
    Error, ErrorKind, Result, SharedTensor, Tensor,
    barrier::{Members, Membership},
    graph::Graph,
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
    /// By worker id, for the ids that have been given out.
    seats: Mutex<Vec<Seat>>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Seat {
    Held { ticket: u64 },
    Left,
    Died,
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
        let seats = lock(&state.seats);
        let dead: Vec<u32> =
            (0..).zip(&*seats).filter(|(_, seat)| **seat == Seat::Died).map(|(id, _)| id).collect();
        let Some(&first) = dead.first() else { return Ok(()) };
        let text = format!("workers of the graph store {:?} died: {}", state.name, list(&dead));
        Err(Error::new(ErrorKind::PeerLost, text).about_rank(Some(first)))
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
            seats: Mutex::default(),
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
            Ok(Some((Opening::Ask { ticket, request }, fds))) => {
                self.answer(&channel, ticket, request, fds).await
            }
            Err(error) => Err(error),
        };
        match result {
            Ok(()) => Ok(()),
            Err(error) => channel.send(&Result::<()>::Err(error), &[]).await,
        }
    }

    /// Keeps a worker's seat for as long as its connection lasts.
    async fn host(&self, channel: &Channel) -> Result<()> {
        let (welcome, membership) = self.seat()?;
        let fds = self.arrays.each_ref().map(Sealed::fd);
        let left = reply(channel, &welcome, &fds).await.is_ok()
            && matches!(channel.recv::<()>().await, Ok(Some(_)));
        lock(&self.seats)[welcome.worker as usize] = if left { Seat::Left } else { Seat::Died };
        if left {
            membership.leave();
        }
        Ok(())
    }

    /// Gives out every id once before any again, so that the count of workers is always reached.
    fn seat(&self) -> Result<(Welcome, Membership)> {
        let (mut seats, workers) = (lock(&self.seats), self.workers);
        if seats.len() < workers as usize {
            seats.push(Seat::Died);
            return self.welcome(seats.len() - 1, &mut seats);
        }
        let vacant = [Seat::Died, Seat::Left]
            .iter()
            .find_map(|how| seats.iter().position(|seat| seat == how));
        let full = || {
            Error::new(ErrorKind::Overloaded, format!("all of its {workers} workers are attached"))
        };
        self.welcome(vacant.ok_or_else(full)?, &mut seats)
    }

    fn welcome(&self, worker: usize, seats: &mut [Seat]) -> Result<(Welcome, Membership)> {
        let (ticket, membership) = (rand::random(), self.members.join(worker as u32, true)?);
        seats[worker] = Seat::Held { ticket };
        let lengths = self.graph.arrays().map(Tensor::len);
        Ok((Welcome { ticket, worker: worker as u32, workers: self.workers, lengths }, membership))
    }

    async fn answer(
        &self,
        channel: &Channel,
        ticket: u64,
        request: Request,
        fds: Vec<OwnedFd>,
    ) -> Result<()> {
        let worker = lock(&self.seats).iter().position(|seat| *seat == Seat::Held { ticket });
        let stranger =
            || Error::new(ErrorKind::PeerLost, "its server has been replaced; attach again");
        let worker = worker.ok_or_else(stranger)? as u32;
        let feature = match request {
            Request::List => {
                let keys: Vec<_> = lock(&self.features).keys().cloned().collect();
                return reply(channel, &keys, &[]).await;
            }
            Request::Barrier(timeout) => {
                tokio::select! {
                    // An arrival that was dropped at once must still count, and fail.
                    biased;
                    outcome = self.members.arrive(worker, None, bounded(timeout), None) => outcome?,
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
