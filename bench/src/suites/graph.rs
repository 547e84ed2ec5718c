//! Sampling against DGL's, on the work of `peers/dgl_sampler.py`, and the graph store's memory.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::index};
use tensorduct::graph::{Event, Graph, Receiver, Sampler, Sender, Store, StoreServer, StoreSpec};
use tensorduct::{ClusterKey, Config, Credentials, Endpoint};

use super::dgl::{Options, best, median, millions};
use crate::helper::{self, Helper};
use crate::report::{self, at_least, at_most};

pub const NODES: usize = 1_000_000;
pub const EDGES: usize = 20_000_000;
pub const FANOUTS: [usize; 3] = [15, 10, 5];
pub const BATCH: usize = 1024;
const BATCHES: usize = 40;
const WORKERS: u32 = 4;

/// The other processes of a run.
#[derive(clap::Subcommand)]
pub enum Role {
    Trainer { key: PathBuf },
    Worker { store: String },
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(options: &Options) -> Result<()> {
    let rng = &mut StdRng::seed_from_u64(0);
    // DGL's blocks keep each layer's nodes in the layer before.
    let mut sampler = Sampler::new(&random_graph(rng, EDGES)?, &FANOUTS, 0).keep_nodes(true);
    let mut runs = Vec::new();
    for _ in 0..options.repeats.get() {
        let dgl = options.script("dgl_sampler.py", &format!("--batches {BATCHES} --repeats 1"))?;
        let mut draw =
            |_| index::sample(rng, NODES, BATCH).into_iter().map(|node| node as i64).collect();
        let batches: Vec<Vec<_>> = (0..3 + BATCHES).map(&mut draw).collect();
        let (warm_up, timed) = batches.split_at(3);
        sample(&mut sampler, warm_up)?;
        let alone = sample(&mut sampler, timed)?;
        runs.push([
            best(&dgl, "edges_per_s"),
            Some(alone),
            Some(send(&mut sampler, warm_up, timed).await?),
        ]);
    }
    drop(sampler);
    let [dgl, alone, sent] = [0, 1, 2].map(|column| median(runs.iter().map(|run| run[column])));
    let (dgl, alone, sent) = (dgl?, alone?, sent?);
    let (pss, graph) = share(rng).await?;

    let figures = [
        ("DGL, sampled", dgl),
        ("tensorduct, sampled", alone),
        ("tensorduct, sampled, sent and validated", sent),
    ];
    println!(
        "{}",
        report::table(
            ["", "Million edges/s"],
            &figures.map(|(label, rate)| [label.into(), millions(rate)])
        )
    );
    println!(
        "A server and {WORKERS} workers on a graph of {:.0} MB: summed PSS {:.0} MB\n",
        graph / 1e6,
        pss / 1e6
    );
    let allowed = 1.05 * graph + f64::from((WORKERS + 1) << 25);
    let bars = [
        at_least("sample", "tensorduct ÷ DGL", alone / dgl, 3.0),
        at_least("sample and send", "tensorduct ÷ DGL's sampling", sent / dgl, 1.5),
        at_most("store", "PSS ÷ (1.05 × graph + 32 MiB a process)", pss / allowed, 1.0),
    ];
    println!("{}", report::bars(&bars));
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
pub async fn play(role: Role) -> Result<()> {
    match role {
        Role::Trainer { key } => {
            let endpoint = Endpoint::new(Credentials::from_key_file(key)?)?;
            let mut receiver =
                Receiver::listen(&endpoint, "127.0.0.1:0", 1).await?.expect_parent(NODES, EDGES);
            println!("{}", receiver.local_addr());
            let mut edges = 0;
            while let Some(event) = receiver.recv().await? {
                match event {
                    Event::Subgraph { subgraph, .. } => edges += subgraph.num_edges(),
                    _ => println!("{}", std::mem::take(&mut edges)),
                }
            }
            endpoint.shutdown().await;
        }
        Role::Worker { store } => {
            let store = Store::attach(&store, Duration::from_secs(60)).await?;
            println!("{}", checksum(store.graph()));
            std::io::stdin().read_line(&mut String::new())?;
        }
    }
    Ok(())
}

fn sample(sampler: &mut Sampler, batches: &[Vec<i64>]) -> Result<f64> {
    let (start, mut edges) = (Instant::now(), 0);
    for seeds in batches {
        edges += sampler.sample(seeds)?.num_edges();
    }
    Ok(edges as f64 / start.elapsed().as_secs_f64())
}

/// One thread samples and one sends, over the network. The clock stops when the trainer has counted every edge.
async fn send(sampler: &mut Sampler, warm_up: &[Vec<i64>], timed: &[Vec<i64>]) -> Result<f64> {
    let scratch = tempfile::tempdir()?;
    let key = scratch.path().join("cluster.key");
    ClusterKey::generate()?.save(&key)?;
    let mut trainer = start("trainer", &key)?;
    let endpoint = Endpoint::with_config(
        Credentials::from_key_file(&key)?,
        Config::default().shared_memory(false),
    )?;
    let mut sender = Sender::connect(&endpoint, 0, [(0, trainer.line()?)]).await?;
    let mut rate = 0.0;
    for batches in [warm_up, timed] {
        let (start, mut edges) = (Instant::now(), 0);
        for seeds in batches {
            let subgraph = sampler.sample_in_background(seeds).await?;
            edges += subgraph.num_edges();
            sender.send(0, &subgraph).await?;
        }
        sender.end_epoch().await?;
        let counted;
        (counted, trainer) = tokio::task::spawn_blocking(|| (trainer.line(), trainer)).await?;
        rate = edges as f64 / start.elapsed().as_secs_f64();
        ensure!(counted? == edges.to_string(), "the trainer counted other edges");
    }
    sender.close().await?;
    endpoint.shutdown().await;
    Ok(rate)
}

/// The summed PSS of this server and its workers, and the size of their graph, in bytes.
async fn share(rng: &mut StdRng) -> Result<(f64, f64)> {
    let graph = random_graph(rng, 62_000_000)?;
    let (bytes, expected) = (8 * (graph.num_nodes() + 1 + 2 * graph.num_edges()), checksum(&graph));
    let name = format!("bench-{}", std::process::id());
    let _server = StoreServer::publish(StoreSpec::new(&name, graph, WORKERS)).await?;
    let measure = move || {
        let mut workers =
            (0..WORKERS).map(|_| start("worker", Path::new(&name))).collect::<Result<Vec<_>>>()?;
        for worker in &mut workers {
            ensure!(worker.line()? == expected.to_string(), "a worker read another graph");
        }
        workers
            .iter()
            .map(|worker| worker.id())
            .chain([std::process::id()])
            .map(|process| Ok(helper::memory(process, "smaps_rollup", "Pss")? as f64))
            .sum::<Result<f64>>()
    };
    Ok((tokio::task::spawn_blocking(measure).await??, bytes as f64))
}

fn checksum(graph: &Graph) -> i64 {
    [graph.indptr(), graph.indices(), graph.edge_ids()].into_iter().flatten().sum()
}

fn random_graph(rng: &mut StdRng, edges: usize) -> Result<Graph> {
    let [sources, destinations] =
        [(); 2].map(|()| Vec::from_iter((0..edges).map(|_| rng.random_range(0..NODES as i64))));
    Ok(Graph::from_edges(NODES, &sources, &destinations)?)
}

fn start(role: &str, argument: &Path) -> Result<Helper> {
    Helper::start(Command::new(std::env::current_exe()?).args(["graph-role", role]).arg(argument))
}
