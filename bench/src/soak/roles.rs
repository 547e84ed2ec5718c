//! The soak's processes. Each reports in lines of JSON, and ends when its standard input closes.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::pin;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use futures::TryFutureExt;
use rand::RngExt;
use serde::{Deserialize, Serialize};
use tensorduct::graph::{Event, Receiver, Sampler, Sender, Store};
use tensorduct::kv::{self, Init, Outcome, TableSpec};
use tensorduct::{Config, Credentials, DType, Endpoint, ErrorKind, Tensor, rpc};
use tokio::time::{sleep, timeout};

use super::LONGEST_FAULT;
use crate::helper;

pub const NODES: i64 = 20_000;
pub const ADDS: &str = "adds";

/// The connect, liveness and call timeouts: shorter than the longer faults, and longer than the rest.
const LIMIT: Duration = Duration::from_secs(2);

/// What a wait may take beyond its deadline, on a busy machine.
const SLACK: Duration = Duration::from_millis(1500);

const TICK: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    /// A KV server and an RPC service, on one port.
    Server,
    /// Takes subgraphs, adds to both servers' tables, and meets the other trainer.
    Trainer,
    Sampler,
    /// Calls both servers. Rank 1 uses lanes.
    Caller,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    pub kind: Kind,
    pub rank: u32,
    /// How often it has been restarted.
    pub life: u32,
    pub key: PathBuf,
    pub store: String,
    /// Each add has a cell of its own, which follows from its trainer and the time since this.
    pub began: SystemTime,
    pub cells: usize,
    pub listen: SocketAddr,
    pub servers: Vec<SocketAddr>,
    pub trainers: Vec<SocketAddr>,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Add {
        server: u32,
        life: u32,
        cell: usize,
        applied: bool,
    },
    Waited {
        what: String,
        ok: bool,
    },
    /// Resident KiB, tasks and descriptors.
    Gauges([u64; 3]),
    /// An error that the schedule may excuse.
    Failed(String),
    Fault(String),
}

#[derive(Serialize, Deserialize)]
struct Echo(Tensor);

impl rpc::Method for Echo {
    const NAME: &str = "echo";
    type Reply = Tensor;
    type Error = tensorduct::Error;
}

impl Plan {
    pub fn name(&self) -> String {
        format!("{:?} {}", self.kind, self.rank)
    }
}

#[tokio::main(worker_threads = 2)]
pub async fn play(plan: Plan) -> Result<()> {
    helper::exit_with_parent();
    let lanes = if (plan.kind, plan.rank) == (Kind::Caller, 1) { 3 } else { 1 };
    let config = Config::default().connect_timeout(LIMIT).liveness_timeout(LIMIT).lanes(lanes);
    let (endpoint, plan) =
        (&Endpoint::with_config(Credentials::from_key_file(&plan.key)?, config)?, &plan);
    let work = async {
        match plan.kind {
            Kind::Server => serve(endpoint, plan).await,
            Kind::Trainer => {
                let receiver = Receiver::listen(endpoint, plan.listen, 2).await?;
                println!("{}", receiver.local_addr());
                tokio::try_join!(receive(receiver), add(endpoint, plan, 0), add(endpoint, plan, 1))
                    .map(drop)
            }
            Kind::Sampler => sample(endpoint, plan).await,
            Kind::Caller => {
                tokio::try_join!(call(endpoint, plan, 0), call(endpoint, plan, 1)).map(drop)
            }
        }
    };
    tokio::try_join!(work, gauge()).map(drop)
}

async fn gauge() -> Result<()> {
    loop {
        sleep(Duration::from_secs(1)).await;
        let resident = helper::memory(std::process::id(), "status", "VmRSS")? >> 10;
        let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
        say(&Report::Gauges([
            resident,
            tasks as u64,
            std::fs::read_dir("/proc/self/fd")?.count() as u64,
        ]));
    }
}

async fn serve(endpoint: &Endpoint, plan: &Plan) -> Result<()> {
    let server = kv::Server::serve(endpoint, plan.listen, kv::ServerConfig::new(2)).await?;
    server.create(TableSpec::new(ADDS, DType::U8, &[plan.cells])).await?;
    server
        .create(TableSpec::new("life", DType::U32, &[1]).init(Init::Constant(plan.life.into())))
        .await?;
    let router = rpc::Router::new(()).method(|_, Echo(tensor)| async { Ok(tensor) });
    let _calls = router.serve(endpoint, server.local_addr()).await?;
    println!("{}", server.local_addr());
    std::future::pending().await
}

async fn add(endpoint: &Endpoint, plan: &Plan, server: u32) -> Result<()> {
    let one = Tensor::from(vec![1_u8]);
    loop {
        sleep(TICK).await;
        let connect = async {
            let client = kv::Client::connect(endpoint, plan.rank, [plan.servers[server as usize]])
                .await?
                .with_timeout(LIMIT);
            let (life, adds) = tokio::try_join!(
                async { client.table("life").await?.pull_all().await },
                client.table(ADDS)
            )?;
            Ok::<_, tensorduct::Error>((life.as_slice::<u32>()?[0], adds, client))
        };
        let Ok((life, adds, client)) = wait("KV connect", LIMIT * 3, connect).await else {
            continue;
        };
        let mut failures = 0;
        while failures < 2 {
            let mut acks = Vec::new();
            for _ in 0..8 {
                sleep(Duration::from_millis(2)).await;
                let cell = 2 * plan.began.elapsed()?.as_millis() as usize + plan.rank as usize;
                acks.push((cell, adds.push(&[cell as i64], &one).await?));
            }
            let mut last = None;
            for (cell, ack) in acks {
                let applied = match wait(&format!("push to {server}"), LIMIT * 3 / 2, ack).await {
                    Ok(()) => true,
                    Err(error) if matches!(error.shards(), [(_, Outcome::NotApplied(_))]) => false,
                    Err(_) => continue,
                };
                last = applied.then_some(cell as i64);
                say(&Report::Add { server, life, cell, applied });
            }
            failures = if last.is_some() { 0 } else { failures + 1 };
            if let Some(cell) = last {
                if wait(&format!("pull from {server}"), LIMIT, adds.pull(&[cell]))
                    .await
                    .is_ok_and(|row| row != one)
                {
                    say(&Report::Fault(format!("a pull does not show the add to cell {cell}")));
                }
                let _ = wait("barrier", TICK * 4 + LIMIT, client.barrier_within(TICK * 4)).await;
            }
        }
    }
}

async fn receive(mut receiver: Receiver) -> Result<()> {
    loop {
        // A sampler that is alive is held up for no longer than the other trainer takes to fail.
        match wait("subgraph receive", LIMIT * 3, async {
            receiver.recv().await.map_err(Some)?.ok_or(None)
        })
        .await
        {
            Ok(Event::Subgraph { subgraph, .. })
                if subgraph.feature("seeds")?.as_slice::<i64>()? != subgraph.seeds() =>
            {
                say(&Report::Fault("a subgraph came with another's feature".into()));
            }
            Ok(_) | Err(Some(_)) => {}
            Err(None) => sleep(TICK).await,
        }
    }
}

async fn sample(endpoint: &Endpoint, plan: &Plan) -> Result<()> {
    let store = Store::attach(&plan.store, LIMIT * 10).await?;
    let mut sampler = Sampler::new(store.graph(), &[10, 10], plan.life.into());
    loop {
        sleep(TICK).await;
        let connect = Sender::connect(endpoint, plan.rank, (0..).zip(&plan.trainers));
        let Ok(sender) = wait("sampler connect", LIMIT, connect).await else { continue };
        for trainer in [0, 1].into_iter().cycle() {
            sleep(TICK / 5).await;
            let seeds = Vec::from_iter((0..64).map(|_| rand::random_range(0..NODES)));
            let subgraph = sampler.sample(&seeds)?.with_feature("seeds", seeds.into());
            // A trainer that has restarted reads nothing while the other sampler is frozen.
            if wait("subgraph send", LIMIT + LONGEST_FAULT, sender.send(trainer, &subgraph))
                .await
                .is_err()
            {
                break;
            }
        }
    }
}

async fn call(endpoint: &Endpoint, plan: &Plan, server: usize) -> Result<()> {
    let client = rpc::Client::new(endpoint, plan.servers[server])?.with_timeout(LIMIT);
    loop {
        sleep(TICK / 5).await;
        let (first, len) = (u64::from(rand::random::<u32>()), 1 << rand::rng().random_range(0..18));
        let tensor = Tensor::from(Vec::from_iter(first..first + len));
        match wait(
            &format!("call to {server}"),
            LIMIT,
            client.call(Echo(tensor.clone())).map_err(tensorduct::Error::from),
        )
        .await
        {
            Ok(reply) if reply != tensor => say(&Report::Fault("an echo differs".into())),
            _ => {}
        }
    }
}

/// Reports how `work` ended, and a fault if it outlasts `deadline`. Time is counted in ticks, so
/// that a freeze of this process is left out.
async fn wait<T, E: Failure>(
    what: &str,
    deadline: Duration,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    let (mut work, mut waited) = (pin!(work), Duration::ZERO);
    loop {
        if let Ok(result) = timeout(TICK, &mut work).await {
            say(&Report::Waited { what: what.into(), ok: result.is_ok() });
            result
                .as_ref()
                .err()
                .into_iter()
                .flat_map(E::errors)
                .for_each(|error| check(what, error));
            return result;
        }
        waited += TICK;
        if waited == deadline + SLACK {
            say(&Report::Fault(format!("a {what} outlasted its {deadline:?}")));
        }
    }
}

/// What a wait can fail with.
trait Failure {
    fn errors(&self) -> Vec<&tensorduct::Error>;
}

impl Failure for tensorduct::Error {
    fn errors(&self) -> Vec<&Self> {
        vec![self]
    }
}

impl Failure for Option<tensorduct::Error> {
    fn errors(&self) -> Vec<&tensorduct::Error> {
        self.iter().collect()
    }
}

impl Failure for kv::PushError {
    fn errors(&self) -> Vec<&tensorduct::Error> {
        let errors = self.shards().iter().filter_map(|(_, outcome)| match outcome {
            Outcome::NotApplied(error) | Outcome::Unknown(error) => Some(error),
            _ => None,
        });
        errors.collect()
    }
}

/// Some kinds of error no fault of the schedule's can excuse.
fn check(what: &str, error: &tensorduct::Error) {
    say(&Report::Failed(format!("{what}: {error}")));
    if matches!(
        error.kind(),
        ErrorKind::Protocol | ErrorKind::InvalidInput | ErrorKind::Authentication
    ) {
        say(&Report::Fault(error.to_string()));
    }
}

fn say(report: &Report) {
    println!("{}", serde_json::to_string(report).expect("a report is plain data"));
}
