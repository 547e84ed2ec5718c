//! A worker's handle on a graph store.

use std::{
    os::fd::{BorrowedFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout, timeout_at};

use super::{
    Domain, door,
    protocol::{Key, Layout, Opening, Request, Welcome},
};
use crate::{
    DType, Error, ErrorKind, Result, Role, SharedTensor, Tensor, TensorSpec,
    barrier::{CallNumber, Calls, DEFAULT_TIMEOUT},
    graph::Graph,
    retry::Retry,
    shm::{Channel, Sealed},
    sync::{blocking, bounded},
};

/// How long a server that is alive but frozen is waited for.
const PATIENCE: Duration = Duration::from_secs(30);

/// A worker's place in a graph store on this host. Clones share it, and the last to be dropped
/// leaves. The graph and the features stay valid after that, and after the server has gone.
///
/// ```
/// use tensorduct::graph::{Domain, Graph, Store, StoreServer, StoreSpec};
/// use tensorduct::{DType, Tensor};
///
/// # #[tokio::main] async fn main() -> tensorduct::Result<()> {
/// # let name = &format!("example-{}", std::process::id());
/// let spec = StoreSpec::new(name, Graph::from_edges(2, &[0], &[1])?, 1)
///     .with_feature(Domain::Node, "label", Tensor::from(vec![4_i64, 5]));
/// let server = StoreServer::publish(spec).await?;
///
/// // In each worker's process:
/// let store = Store::attach(name, std::time::Duration::from_secs(60)).await?;
/// assert_eq!(store.graph().num_edges(), 1);
/// let labels = store.feature(Domain::Node, "label").await?;
/// let hidden = store.create_zeros(Domain::Node, "hidden", DType::I64, &[]).await?;
/// hidden.write_rows(&[0], &labels.read_rows(&[1])?)?;
/// store.barrier().await?;
/// drop(store);
///
/// server.wait().await
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Store(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    name: String,
    graph: Graph,
    welcome: Welcome,
    presence: Channel,
    /// The process that attached. A child that it forks has a copy of all this.
    process: u32,
    barriers: Calls,
}

impl Store {
    /// Joins the store called `name`, waiting up to `timeout` for it to be published whole.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped after the server has answered, it counts as a worker that died.
    pub async fn attach(name: &str, timeout: Duration) -> Result<Self> {
        let deadline = Instant::now() + bounded(timeout);
        let attach = async {
            let (presence, (welcome, fds)) =
                timeout_at(deadline, join(name)).await.map_err(|_| {
                    let text = format!(
                        "it was not published within {timeout:?}; start its server on this host"
                    );
                    Error::new(ErrorKind::TimedOut, text)
                })??;
            let lengths = welcome.lengths;
            let graph = blocking(move || map_graph(fds, lengths)).await?;
            Ok(Self(Arc::new(Inner {
                name: name.into(),
                graph,
                welcome,
                presence,
                process: std::process::id(),
                barriers: Calls::default(),
            })))
        };
        attach.await.map_err(|error: Error| error.with_peer(peer(name)))
    }

    /// The graph, in shared memory that no process can change.
    pub fn graph(&self) -> &Graph {
        &self.0.graph
    }

    /// This worker's id, from 0 in the order of arrival. Once all have been given out, a newcomer
    /// takes that of a worker that has gone.
    pub fn rank(&self) -> u32 {
        self.0.welcome.worker
    }

    /// How many workers the store is for.
    pub fn num_workers(&self) -> u32 {
        self.0.welcome.workers
    }

    /// The domain and the name of every feature.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn features(&self) -> Result<Vec<(Domain, String)>> {
        let (keys, _) = self.ask::<Vec<Key>>(Request::List, None, &[], PATIENCE).await?;
        Ok(keys.into_iter().map(|key| (key.domain, key.name)).collect())
    }

    /// Maps a feature, which every worker may read and write.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn feature(&self, domain: Domain, name: &str) -> Result<SharedTensor> {
        self.map(Request::Open(Key::new(domain, name)), &[]).await
    }

    /// Creates a feature of zeros, each of whose rows has `row_shape`. If it exists with that dtype
    /// and shape, it is mapped as it is.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the feature exists whole or not at all.
    pub async fn create_zeros(
        &self,
        domain: Domain,
        name: &str,
        dtype: DType,
        row_shape: &[usize],
    ) -> Result<SharedTensor> {
        let spec = TensorSpec::new(dtype, &[&[domain.rows(self.graph())], row_shape].concat())?;
        self.create(Key::new(domain, name), spec.clone(), || SharedTensor::zeros(spec)).await
    }

    /// Creates a feature from `values`. If it exists with their dtype and shape, it is mapped as it
    /// is.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the feature exists whole or not at all.
    pub async fn create_from(
        &self,
        domain: Domain,
        name: &str,
        values: Tensor,
    ) -> Result<SharedTensor> {
        self.create(Key::new(domain, name), values.spec().clone(), move || {
            SharedTensor::from_tensor(&values)
        })
        .await
    }

    /// Waits for every worker, for up to 30 minutes. After it, each sees the others' earlier writes.
    ///
    /// It fails for all if one dies, leaves or times out, and names that one in [`Error::rank`].
    ///
    /// # Cancel safety
    ///
    /// Dropping the future fails this barrier for all.
    pub async fn barrier(&self) -> Result<()> {
        self.barrier_within(DEFAULT_TIMEOUT).await
    }

    /// As [`barrier`](Self::barrier), for up to `timeout`.
    ///
    /// # Cancel safety
    ///
    /// As for [`barrier`](Self::barrier).
    pub async fn barrier_within(&self, timeout: Duration) -> Result<()> {
        let timeout = bounded(timeout);
        let call = self.0.barriers.begin(&None);
        let number = Some(call.number());
        let met = self.ask::<()>(Request::Barrier(timeout), number, &[], timeout + PATIENCE).await;
        let Err(error) = met else {
            call.note_answer();
            return Ok(());
        };
        // Only an error that the barrier itself gave has a rank.
        let Some(rank) = error.rank() else { return Err(error) };
        call.note_answer();
        Err(error.about(Role::Member, rank))
    }

    /// The server settles a race between creators, so the segment is filled before it is offered.
    async fn create(
        &self,
        key: Key,
        spec: TensorSpec,
        make: impl FnOnce() -> Result<SharedTensor> + Send + 'static,
    ) -> Result<SharedTensor> {
        key.check(&spec, self.graph())?;
        match self.feature(key.domain, &key.name).await {
            Ok(existing) => key.check_same(existing.spec(), &spec).map(|()| existing),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let offered = blocking(make).await?;
                self.map(Request::Create(key, Layout::of(&spec)), &[offered.fd()]).await
            }
            Err(error) => Err(error),
        }
    }

    async fn map(&self, request: Request, fds: &[BorrowedFd<'_>]) -> Result<SharedTensor> {
        let (layout, mut fds) = self.ask::<Layout>(request, None, fds, PATIENCE).await?;
        let fd = fds.pop().ok_or_else(|| Error::protocol("a feature came without its segment"))?;
        SharedTensor::attach(fd, layout.spec()?)
    }

    async fn ask<T: DeserializeOwned>(
        &self,
        request: Request,
        number: Option<CallNumber>,
        fds: &[BorrowedFd<'_>],
        limit: Duration,
    ) -> Result<(T, Vec<OwnedFd>)> {
        let Inner { name, welcome, .. } = &*self.0;
        let ask = async {
            let connected = Channel::connect(&door(name)).await;
            let channel = connected.map_err(|error| {
                if error.kind() == ErrorKind::NotFound { gone() } else { error }
            })?;
            exchange(&channel, &Opening::Ask { ticket: welcome.ticket, request, number }, fds).await
        };
        let silent = |_| {
            Err(Error::new(
                ErrorKind::TimedOut,
                format!("its server did not answer within {limit:?}"),
            ))
        };
        timeout(limit, ask)
            .await
            .unwrap_or_else(silent)
            .map_err(|error| error.with_peer(peer(name)))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if !std::thread::panicking() && self.process == std::process::id() {
            // If this fails, the server has gone and needs no goodbye.
            let _ = self.presence.send_now(&());
        }
    }
}

/// Waits out a server that has not started, or that dies before it has published.
async fn join(name: &str) -> Result<(Channel, (Welcome, Vec<OwnedFd>))> {
    let mut retry = Retry::SOON;
    loop {
        let attempt = async {
            let channel = Channel::connect(&door(name)).await?;
            exchange(&channel, &Opening::Join, &[]).await.map(|welcome| (channel, welcome))
        };
        match attempt.await {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PeerLost) => {
                retry.pause().await;
            }
            result => return result,
        }
    }
}

async fn exchange<T: DeserializeOwned>(
    channel: &Channel,
    opening: &Opening,
    fds: &[BorrowedFd<'_>],
) -> Result<(T, Vec<OwnedFd>)> {
    channel.send(opening, fds).await?;
    let (answer, fds) = channel.recv::<Result<T>>().await?.ok_or_else(gone)?;
    Ok((answer?, fds))
}

fn map_graph(fds: Vec<OwnedFd>, lengths: [usize; 3]) -> Result<Graph> {
    let mut arrays = fds.into_iter().zip(lengths);
    let mut next = || {
        let (fd, len) =
            arrays.next().ok_or_else(|| Error::protocol("the graph came without its segments"))?;
        Ok::<_, Error>(Sealed::attach(fd, TensorSpec::new(DType::I64, &[len])?)?.tensor().clone())
    };
    Graph::from_csr(next()?, next()?, next()?)
}

fn peer(name: &str) -> String {
    format!("graph store {name:?}")
}

fn gone() -> Error {
    Error::new(ErrorKind::PeerLost, "its server has gone")
}
