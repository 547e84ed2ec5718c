//! Two clients push to a table on two servers, which count how often each push is applied.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    ops::RangeInclusive,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::future::join_all;
use tensorduct::{
    DType, Endpoint, Tensor,
    kv::{Ack, Client, Outcome, Rule, Server, ServerConfig, Table, TableSpec},
};
use tokio::{sync::SetOnce, time::sleep};

use super::world::{World, address};

const SERVERS: [u8; 2] = [1, 2];

/// The rows on each server, which is more than a schedule has pushes. Push `n` goes to row `n` of
/// each, and is `n` in every column.
const ROWS: usize = 128;

const ROUNDS: usize = 3;

/// How many barriers end each round.
const BARRIERS: usize = 3;

/// How many times each push was applied, by push and server.
type Applied = Mutex<BTreeMap<(usize, usize), u32>>;

/// What the clients have been told.
#[derive(Default)]
struct Claims {
    /// How many times each push may have been applied on each server.
    pushes: RefCell<Vec<[RangeInclusive<u32>; 2]>>,
    /// How many barrier calls each rank has begun.
    calls: [Cell<usize>; 2],
    /// How many clients have begun to connect. One that restarts counts its calls from 1 again.
    connected: [Cell<usize>; 2],
}

pub(super) async fn play(world: &World) {
    let applied = &Arc::new(Applied::default());
    let claims = &Claims::default();
    let clients_done = &SetOnce::new();
    // A wider table would be built on another thread, whose timing no seed decides.
    let width = world.pick(&[1, 4000]);
    let server = |id: usize| {
        world.run_on(SERVERS[id], async move |endpoint| {
            let start = async || {
                Server::serve(&endpoint, address(SERVERS[id]), counting(id, applied.clone())).await
            };
            let Some(server) = world.bind(start).await else { return };
            clients_done.wait().await;
            // It may report calls that it cut short, whose callers have gone.
            let _ = server.shutdown().await;
        })
    };
    let clients = async {
        let client = |rank: usize| {
            world.run_on(3 + rank as u8, async move |endpoint| {
                train(world, claims, endpoint, rank, width).await;
            })
        };
        join_all([0, 1].map(client)).await;
        clients_done.set(()).unwrap();
    };
    tokio::join!(biased; join_all([0, 1].map(server)), clients);
    for (push, claims) in claims.pushes.borrow().iter().enumerate() {
        for (server, claim) in claims.iter().enumerate() {
            let count = applied.lock().unwrap().get(&(push, server)).copied().unwrap_or(0);
            assert!(claim.contains(&count), "push {push} was applied {count} times, not {claim:?}");
        }
    }
}

/// A server whose rule "count" adds 1 to a row's first column.
fn counting(server: usize, applied: Arc<Applied>) -> ServerConfig {
    ServerConfig::new(2).function("count", move |row: &mut [f32], update: &[f32]| {
        row[0] += 1.0;
        *applied.lock().unwrap().entry((update[0] as usize, server)).or_default() += 1;
    })
}

/// `None` if it stopped early.
async fn train(
    world: &World,
    claims: &Claims,
    endpoint: Endpoint,
    rank: usize,
    width: usize,
) -> Option<()> {
    world.dawdle().await;
    claims.connected[rank].update(|count| count + 1);
    let mut client =
        world.judge(Client::connect(&endpoint, rank as u32, SERVERS.map(address)).await)?;
    if !world.harsh {
        client = client.with_timeout(Duration::from_secs(600));
    }
    let spec = TableSpec::new("t", DType::F32, &[2 * ROWS, width]);
    let table = world.judge(client.create(spec.rule(Rule::Function("count".into()))).await)?;
    for _ in 0..ROUNDS {
        let mut acks = Vec::new();
        for _ in 0..world.below(5) {
            world.dawdle().await;
            acks.extend(push(world, claims, &table, width).await);
        }
        for (push, ack) in acks {
            confirm(world, claims, &table, push, ack).await;
        }
        for _ in 0..BARRIERS {
            meet(world, claims, &client, rank).await;
        }
    }
    world.judge(client.close().await)
}

/// Calls a barrier, and checks that it passes only with the other rank's call of the same number.
async fn meet(world: &World, claims: &Claims, client: &Client, rank: usize) {
    // A rank that is a call behind has then not yet begun the one that it should have met.
    sleep(world.time_up_to(3000)).await;
    claims.calls[rank].update(|count| count + 1);
    let outcome = match world.harsh {
        true => world.maybe_cancel(client.barrier_within(Duration::from_secs(20))).await,
        false => Some(client.barrier_within(Duration::from_secs(600)).await),
    };
    let passed = outcome.and_then(|outcome| world.judge(outcome)).is_some();
    if passed && claims.connected.iter().all(|count| count.get() == 1) {
        let [ours, theirs] = [rank, 1 - rank].map(|rank| claims.calls[rank].get());
        assert!(theirs >= ours, "call {ours} of rank {rank} passed with the other's call {theirs}");
    }
}

fn rows_of(push: usize) -> [i64; 2] {
    [push as i64, (ROWS + push) as i64]
}

/// Queues the next push, and returns its number and its acknowledgement.
async fn push(world: &World, claims: &Claims, table: &Table, width: usize) -> Option<(usize, Ack)> {
    let push = claims.pushes.borrow().len();
    claims.pushes.borrow_mut().push([0..=0, 0..=0]);
    let rows = Tensor::from_vec(&[2, width], vec![push as f32; 2 * width]).unwrap();
    let ack = world.judge(table.push(&rows_of(push), &rows).await)?;
    // In a mild schedule it is applied, whatever becomes of its acknowledgement.
    let claim = u32::from(!world.harsh)..=1;
    claims.pushes.borrow_mut()[push] = [claim.clone(), claim];
    Some((push, ack))
}

/// Waits for the outcome of a push, and sometimes reads it back.
async fn confirm(world: &World, claims: &Claims, table: &Table, push: usize, ack: Ack) {
    let Some(result) = world.maybe_cancel(ack).await else { return };
    let mut claim = [1..=1, 1..=1];
    for (server, outcome) in result.as_ref().err().iter().flat_map(|error| error.shards()) {
        claim[*server as usize] = match outcome {
            Outcome::Applied => 1..=1,
            Outcome::NotApplied(_) => 0..=0,
            _ => 0..=1,
        };
    }
    claims.pushes.borrow_mut()[push] = claim;
    if world.judge(result).is_some()
        && world.one_in(2)
        && let Some(pulled) = world.maybe_cancel(table.pull(&rows_of(push))).await
        && let Some(rows) = world.judge(pulled)
    {
        let values = rows.as_slice::<f32>().unwrap();
        assert_eq!([values[0], values[values.len() / 2]], [1.0; 2], "a pull misses a push");
    }
}
