//! Applies each client's pushes in order and exactly once, and keeps its rank.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{Access, State, heavy};
use crate::{
    Error, ErrorKind, Identity, Result,
    barrier::{Members, Membership},
    kv::protocol::{Answer, ClientId, Push, Session, Step},
    pipe::Watch,
    rpc::{Context, Inputs, Outputs},
    sync::{Watched, lock},
};

/// How long a client that has vanished is remembered. One that comes back later is told that the
/// fate of its last pushes is unknown.
const MEMORY: Duration = Duration::from_secs(600);

pub(super) struct Sessions {
    pub(super) members: Arc<Members>,
    ledgers: Mutex<Ledgers>,
    /// Who holds each rank. Claims on one rank take turns.
    holders: Mutex<HashMap<u32, Holder>>,
}

type Holder = Arc<tokio::sync::Mutex<Option<(ClientId, Watch)>>>;

#[derive(Default)]
struct Ledgers {
    all: HashMap<ClientId, Arc<Ledger>>,
    /// The size at which to look for clients to forget.
    sweep_at: usize,
}

/// What has become of one client's steps.
struct Ledger {
    /// The steps that failed, until the client has heard. Locked while a step is applied, since
    /// an old stream of the client may overlap a new one.
    failures: Arc<tokio::sync::Mutex<BTreeMap<u64, Error>>>,
    applied: Watched<u64>,
    /// Cancelled when the client ends its session, so that no further step will come.
    closed: CancellationToken,
    seat: Mutex<Seat>,
}

struct Seat {
    rank: Option<u32>,
    since: Instant,
    /// False from when a returning client finds itself forgotten until it sends a step, which
    /// shows that it has heard so.
    remembered: bool,
}

/// Starts the ledger's time to be forgotten when a stream ends.
struct Open(Arc<Ledger>);

impl Sessions {
    pub(super) fn new(clients: u32) -> Self {
        Self {
            members: Members::new(clients),
            ledgers: Mutex::default(),
            holders: Mutex::default(),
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
        let rank = lock(&self.ledger(client)?.seat).rank;
        rank.ok_or_else(|| Error::invalid("this client holds no rank, so it is in no barrier"))
    }

    fn ledger(&self, client: ClientId) -> Result<Arc<Ledger>> {
        lock(&self.ledgers).all.get(&client).cloned().ok_or_else(forgotten)
    }

    fn open(&self, client: ClientId, returning: bool) -> Open {
        let Ledgers { all, sweep_at } = &mut *lock(&self.ledgers);
        if all.len() >= *sweep_at {
            all.retain(|_, ledger| {
                Arc::strong_count(ledger) > 1 || lock(&ledger.seat).since.elapsed() < MEMORY
            });
            *sweep_at = all.len() * 2 + 64;
        }
        let seat = Mutex::new(Seat { rank: None, since: Instant::now(), remembered: !returning });
        let new = || {
            Arc::new(Ledger {
                failures: Arc::default(),
                applied: Watched::default(),
                closed: CancellationToken::new(),
                seat,
            })
        };
        Open(all.entry(client).or_insert_with(new).clone())
    }

    async fn claim(&self, rank: u32, client: ClientId, watch: Watch) -> Result<Membership> {
        self.members.check_rank(rank)?;
        let holder = lock(&self.holders).entry(rank).or_default().clone();
        let mut holder = holder.lock().await;
        if let Some((old, watch)) = holder.as_ref().filter(|(old, _)| *old != client) {
            if watch.is_live().await {
                let text = format!("rank {rank} is held by a live client, {}", watch.peer());
                return Err(Error::new(ErrorKind::AlreadyExists, text));
            }
            if let Ok(ledger) = self.ledger(*old) {
                lock(&ledger.seat).rank = None;
            }
        }
        let newcomer = holder.replace((client, watch)).is_none_or(|(old, _)| old != client);
        self.members.join(rank, newcomer)
    }
}

pub(super) async fn serve(
    context: Context<State>,
    session: Session,
    mut inputs: Inputs<Step>,
    outputs: Outputs<Answer>,
) -> Result<()> {
    let (state, who) = (context.state(), context.peer().identity());
    let Session { client, rank, incarnation, settled } = session;
    state.tables.config.permit(
        who,
        if rank.is_some() { Access::Write } else { Access::Read },
        None,
    )?;
    incarnation.map_or(Ok(()), |incarnation| state.check_incarnation(incarnation))?;
    let membership = match rank {
        Some(rank) => Some(state.sessions.claim(rank, client, inputs.watch()).await?),
        None => None,
    };
    let Open(ledger) = &state.sessions.open(client, incarnation.is_some());
    let remembered = lock(&ledger.seat).remembered;
    lock(&ledger.seat).rank = rank;
    {
        let _turn = ledger.failures.lock().await;
        ledger.applied.set(settled.max(ledger.applied.get()));
    }
    outputs.send(Answer::Welcome { incarnation: state.incarnation, remembered }).await?;

    loop {
        let step = tokio::select! {
            biased;
            () = state.closing.cancelled() => return Err(Error::new(ErrorKind::Closed, "the KV server has shut down")),
            step = inputs.recv() => step?,
        };
        let Some(step) = step else { break };
        lock(&ledger.seat).remembered = true;
        let number = step.number;
        let error = apply(state, who, ledger, step).await?;
        outputs.send(Answer::Done { number, error }).await?;
    }
    lock(&state.sessions.ledgers).all.remove(&client);
    ledger.closed.cancel();
    membership.into_iter().for_each(Membership::leave);
    Ok(())
}

/// Returns the step's own failure, or an error if the stream cannot go on.
async fn apply(
    state: &State,
    who: &Identity,
    ledger: &Arc<Ledger>,
    step: Step,
) -> Result<Option<Error>> {
    let Step { number, settled, push } = step;
    let mut failures = ledger.failures.clone().lock_owned().await;
    while failures
        .first_entry()
        .filter(|first| *first.key() <= settled)
        .map(|first| first.remove())
        .is_some()
    {}
    let last = ledger.applied.get();
    if number <= last {
        return Ok(failures.get(&number).cloned());
    }
    if number != last + 1 {
        return Err(Error::protocol(format!("step {number} follows step {last}")));
    }
    let find = |push: &Push| {
        state.tables.config.permit(who, Access::Write, Some(&push.table.name))?;
        state.tables.get(&push.table)
    };
    let bytes = push.as_ref().map_or(0, |push| push.rows.byte_len());
    let target = match push.map(|push| find(&push).map(|entry| (entry, push))) {
        Some(Ok((entry, push))) => {
            let _open = entry.gate.read().await;
            Ok(Some((entry.shard.clone().write_owned().await, push)))
        }
        Some(Err(error)) => Err(error),
        None => Ok(None),
    };
    // Applying and recording are one piece of work, which a cancelled stream cannot split.
    let ledger = ledger.clone();
    heavy(bytes, move || {
        let result = target.and_then(|target| {
            target.map_or(Ok(()), |(mut shard, push)| shard.push(&push.ids, &push.rows))
        });
        failures.extend(result.clone().err().map(|error| (number, error)));
        ledger.applied.set(number);
        Ok(result.err())
    })
    .await
}

impl Drop for Open {
    fn drop(&mut self) {
        lock(&self.0.seat).since = Instant::now();
    }
}

fn forgotten() -> Error {
    Error::new(ErrorKind::Closed, "the server has no session for this client")
}
