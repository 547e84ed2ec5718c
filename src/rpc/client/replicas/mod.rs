//! Several servers that can each take any call.
//!
//! | File | Its job |
//! |---|---|
//! | `moving` | The tries of one call |
//! | `list` | Which replicas there are, from the addresses that were given |
//! | `monitor` | One task for each replica, which finds out how it is |
//! | `pool` | Choosing a replica |
//! | `replica`, `latency` | What is known of one |

mod latency;
mod list;
mod monitor;
mod moving;
mod pool;
mod replica;

use std::{
    fmt,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

use list::List;
use pool::Pool;
pub(super) use replica::Turn;
pub use replica::{ReplicaState, ReplicaStatus};

use super::call::{Call, Progress, Replies};
use crate::{
    Address, Endpoint, Error, Result, SendHalf, ToAddress,
    rpc::{
        SERVICE,
        envelope::{Answer, AnswerKind},
    },
    wire::Marker,
};

/// Servers that can each take any call, for [`Client::for_replicas`](super::Client::for_replicas).
///
/// A name stands for all of its addresses, and is looked up again every few seconds. Each replica
/// is connected to at once and watched, until this and all of its clients are dropped. Calls go
/// mostly to those that answer soonest and have the fewest calls in flight, and move away from one
/// that is dead, frozen or leaving where that is safe. `docs/services.md` has the rules.
///
/// ```
/// # use tensorduct::{ClusterKey, Credentials, Endpoint};
/// use tensorduct::rpc::{Client, Replicas};
///
/// # #[tokio::main] async fn main() -> tensorduct::Result<()> {
/// # let endpoint = Endpoint::new(Credentials::from_key(ClusterKey::generate()?))?;
/// let replicas = Replicas::new(&endpoint, ["127.0.0.1:30050", "127.0.0.1:30051"])?;
/// let client = Client::for_replicas(&replicas);
///
/// replicas.set(["127.0.0.1:30051", "127.0.0.1:30052"])?;
/// assert_eq!(replicas.status().len(), 2);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Replicas(Arc<Inner>);

struct Inner {
    pool: Arc<Pool>,
    list: Arc<List>,
    first_address: Address,
}

impl Replicas {
    /// The replicas at `addresses`. There may be none yet.
    pub fn new(endpoint: &Endpoint, addresses: impl IntoIterator<Item: ToAddress>) -> Result<Self> {
        Self::for_service(endpoint, addresses, SERVICE)
    }

    /// The same, for routers that were served with
    /// [`serve_service`](crate::rpc::Router::serve_service).
    pub fn for_service(
        endpoint: &Endpoint,
        addresses: impl IntoIterator<Item: ToAddress>,
        service: &str,
    ) -> Result<Self> {
        let addresses = parse(addresses)?;
        let nowhere = || SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)).into();
        let first_address = addresses.first().cloned().unwrap_or_else(nowhere);
        let pool = Arc::new(Pool::new(endpoint, Marker::new(service)?)?);
        let list = List::new(pool.clone());
        list.set(addresses);
        Ok(Self(Arc::new(Inner { pool, list, first_address })))
    }

    /// Replaces the addresses. A replica that is in both lists is not disturbed. One that is left
    /// out gets no more calls, and finishes those that it has. If this fails, nothing changes.
    pub fn set(&self, addresses: impl IntoIterator<Item: ToAddress>) -> Result<()> {
        self.0.list.set(parse(addresses)?);
        Ok(())
    }

    /// What is known of each replica now. A name that has never resolved is listed as unreachable.
    pub fn status(&self) -> Vec<ReplicaStatus> {
        self.0.list.status()
    }

    pub(super) fn endpoint_and_marker(&self) -> (&Endpoint, &Marker) {
        (&self.0.pool.endpoint, &self.0.pool.marker)
    }

    pub(super) fn first_address(&self) -> &Address {
        &self.0.first_address
    }

    /// Says how the replicas are, for a call that none has taken.
    pub(super) fn describe(&self) -> Error {
        const SHOWN: usize = 4;
        let all = self.status();
        let mut texts: Vec<_> = all.iter().take(SHOWN).map(ReplicaStatus::to_string).collect();
        match all.len() {
            0 => texts.push("the list of replicas is empty".to_owned()),
            count if count > SHOWN => texts.push(format!("and {} more", count - SHOWN)),
            _ => {}
        }
        Error::new(crate::ErrorKind::Unreachable, texts.join("; "))
    }

    pub(super) async fn exchange(&self, call: &Call, progress: &Progress) -> Result<Answer> {
        let pool = &*self.0.pool;
        let one_try = |turn: Turn| async move {
            let result = call.exchange(pool.destination(&turn), progress).await;
            (result, turn)
        };
        let (answer, turn) = moving::run(pool, call, progress, one_try).await?;
        // An error or a receipt may come at once from a replica that is slow at its real work.
        turn.end(matches!(answer.kind, AnswerKind::Value));
        Ok(answer)
    }

    pub(super) async fn start_stream(
        &self,
        call: &Call,
        progress: &Progress,
    ) -> Result<((SendHalf, Replies), Turn)> {
        let pool = &*self.0.pool;
        let one_try = |turn: Turn| async move {
            let result = call.send_until_taken(pool.destination(&turn), progress).await;
            (result, turn)
        };
        let (ends, turn) = moving::run(pool, call, progress, one_try).await?;
        Ok((ends, turn.untimed()))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.pool.dropped.cancel();
    }
}

impl fmt::Debug for Replicas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.status()).finish()
    }
}

fn parse(addresses: impl IntoIterator<Item: ToAddress>) -> Result<Vec<Address>> {
    let parse_one = |address: Address| match address.port() {
        0 => Err(Error::invalid(
            "port 0 is only for listening; use the port that the server printed",
        )
        .with_peer(address)),
        _ => Ok(address),
    };
    addresses.into_iter().map(|address| parse_one(address.to_address()?)).collect()
}
