//! The soak's processes. Each reports in lines of JSON, and ends when its standard input closes.

use std::time::Duration;

use anyhow::Result;
use futures::TryFutureExt;
use rand::RngExt;
use serde::{Deserialize, Serialize};
use tensorduct::graph::{Event, Receiver, Sampler, Sender, Store};
use tensorduct::kv::{self, Init, Outcome, TableSpec};
use tensorduct::{Config, Credentials, DType, Endpoint, Tensor, rpc};
use tokio::time::sleep;

use super::plan::{Kind, Plan};
use super::waits::{LIMIT, LONGEST_FAULT, Report, TICK, say, wait};
use super::{group, transfers};
use crate::helper;

pub const NODES: i64 = 20_000;
pub const ADDS: &str = "adds";

#[derive(Serialize, Deserialize)]
struct Echo(Tensor);

/// The same call, which may run twice.
#[derive(Serialize, Deserialize)]
struct EchoAnywhere(Tensor);

impl rpc::Method for EchoAnywhere {
    const NAME: &str = "echo";
    const IDEMPOTENT: bool = true;
    type Reply = Tensor;
    type Error = tensorduct::Error;
}

impl rpc::Method for Echo {
    const NAME: &str = "echo";
    type Reply = Tensor;
    type Error = tensorduct::Error;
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
                let replicas = call_replicas(endpoint, plan);
                tokio::try_join!(call(endpoint, plan, 0), call(endpoint, plan, 1), replicas)
                    .map(drop)
            }
            Kind::Mirror => transfers::mirror(endpoint, plan).await,
            Kind::Publisher => transfers::publish(endpoint, plan).await,
            Kind::Member => group::take_part(endpoint, plan).await,
            Kind::Python => anyhow::bail!("that role is a script"),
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
    // Server 0's memory must not grow, so its table is dense.
    let adds = match plan.rank {
        0 => TableSpec::new(ADDS, DType::U8, &[plan.cells]),
        _ => TableSpec::keyed(ADDS, DType::U8, &[]),
    };
    server.create(adds).await?;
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

/// One fault at a time leaves a replica, so none of these calls may fail.
async fn call_replicas(endpoint: &Endpoint, plan: &Plan) -> Result<()> {
    let deadline = LONGEST_FAULT * 4;
    let replicas = rpc::Replicas::new(endpoint, &plan.servers)?;
    let client = rpc::Client::for_replicas(&replicas).with_timeout(deadline);
    loop {
        sleep(TICK).await;
        let tensor = Tensor::from(vec![rand::random::<u64>(); 1000]);
        let call = client.call(EchoAnywhere(tensor.clone())).map_err(tensorduct::Error::from);
        match wait("call to a replica", deadline, call).await {
            Ok(reply) if reply == tensor => {}
            other => say(&Report::Fault(format!("a call to the replicas gave {other:?}"))),
        }
    }
}
