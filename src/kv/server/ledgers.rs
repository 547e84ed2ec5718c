//! What a server remembers of each client: its rank, and which of its steps were applied.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::{
    Error, ErrorKind, Result,
    barrier::{Members, Membership},
    kv::protocol::ClientId,
    pipe::Watch,
    ranks::{Holder, Ranks},
    sync::{Watched, lock},
};

/// How long a client that has vanished is remembered. One that comes back later is told that the
/// fate of its last pushes is unknown.
const MEMORY: Duration = Duration::from_secs(600);

pub(super) struct Sessions {
    pub(super) members: Arc<Members>,
    ledgers: Mutex<Ledgers>,
    ranks: Ranks<RankHolder>,
}

/// A client, and the stream of its session.
#[derive(Clone)]
struct RankHolder {
    client: ClientId,
    stream: Watch,
}

impl Holder for RankHolder {
    fn is_live(&self) -> impl Future<Output = bool> + Send {
        self.stream.is_live()
    }

    fn describe(&self) -> String {
        format!("client, {}", self.stream.peer())
    }
}

#[derive(Default)]
struct Ledgers {
    all: HashMap<ClientId, Arc<Ledger>>,
    /// The size at which to look for clients to forget.
    sweep_at: usize,
}

/// What has become of one client's steps.
pub(super) struct Ledger {
    /// The steps that failed, until the client has heard. Locked while a step is applied, since
    /// an old stream of the client may overlap a new one.
    pub(super) failures: Arc<tokio::sync::Mutex<BTreeMap<u64, Error>>>,
    pub(super) applied: Watched<u64>,
    /// Cancelled when the client ends its session, so that no further step will come.
    closed: CancellationToken,
    pub(super) standing: Mutex<Standing>,
}

pub(super) struct Standing {
    pub(super) rank: Option<u32>,
    since: Instant,
    /// False from when a returning client finds itself forgotten until it sends a step, which
    /// shows that it has heard so.
    pub(super) remembered: bool,
}

/// Starts the ledger's time to be forgotten when a stream ends.
pub(super) struct Open(pub(super) Arc<Ledger>);

impl Sessions {
    pub(super) fn new(clients: u32) -> Self {
        Self {
            members: Members::new(clients),
            ledgers: Mutex::default(),
            ranks: Ranks::new(clients),
        }
    }

    /// Waits until `client`'s step `number` has been applied or has failed.
    pub(super) async fn wait_for(&self, client: ClientId, number: u64) -> Result<()> {
        if number > 0 {
            let ledger = self.ledger(client)?;
            tokio::select! {
                biased;
                _ = ledger.applied.wait_for(|&applied| applied >= number) => {}
                () = ledger.closed.cancelled() => return Err(forgotten()),
            }
        }
        Ok(())
    }

    pub(super) fn rank_of(&self, client: ClientId) -> Result<u32> {
        let rank = lock(&self.ledger(client)?.standing).rank;
        rank.ok_or_else(|| Error::invalid("this client holds no rank, so it is in no barrier"))
    }

    fn ledger(&self, client: ClientId) -> Result<Arc<Ledger>> {
        lock(&self.ledgers).all.get(&client).cloned().ok_or_else(forgotten)
    }

    pub(super) fn open(&self, client: ClientId, returning: bool) -> Open {
        let Ledgers { all, sweep_at } = &mut *lock(&self.ledgers);
        if all.len() >= *sweep_at {
            all.retain(|_, ledger| {
                Arc::strong_count(ledger) > 1 || lock(&ledger.standing).since.elapsed() < MEMORY
            });
            *sweep_at = all.len() * 2 + 64;
        }
        let standing =
            Mutex::new(Standing { rank: None, since: Instant::now(), remembered: !returning });
        let new = || {
            Arc::new(Ledger {
                failures: Arc::default(),
                applied: Watched::default(),
                closed: CancellationToken::new(),
                standing,
            })
        };
        Open(all.entry(client).or_insert_with(new).clone())
    }

    /// The client has ended its session cleanly.
    pub(super) fn close(&self, client: ClientId) {
        let ledger = lock(&self.ledgers).all.remove(&client);
        if let Some(ledger) = ledger {
            ledger.closed.cancel();
        }
    }

    /// Gives `rank` to `client`, whose session is on `stream`.
    pub(super) async fn claim(
        &self,
        rank: u32,
        client: ClientId,
        stream: Watch,
    ) -> Result<Membership> {
        let claim = self.ranks.claim(rank, |holder| holder.client == client).await?;
        let last = claim.grant(RankHolder { client, stream }).map(|holder| holder.client);
        if let Some(replaced) = last.filter(|&last| last != client)
            && let Ok(ledger) = self.ledger(replaced)
        {
            lock(&ledger.standing).rank = None;
        }
        Ok(self.members.join(rank, last != Some(client)))
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        lock(&self.0.standing).since = Instant::now();
    }
}

fn forgotten() -> Error {
    Error::new(ErrorKind::Closed, "the server has no session for this client")
}
