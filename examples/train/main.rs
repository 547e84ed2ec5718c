//! Trains two-layer mean GraphSAGE across processes.
//!
//! Two KV servers hold the features and the weights, two samplers share one graph store, and two
//! trainers take their subgraphs. Without `--role`, it starts all of them on this host.

mod data;
mod launch;
mod model;
mod roles;
mod trainer;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use clap::{Parser, ValueEnum};
use tensorduct::{Address, Config, Credentials, Encoding, Endpoint};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// How long a role waits for the others to be started.
const STARTUP: Duration = Duration::from_secs(600);

/// Trains two-layer mean GraphSAGE across processes.
#[derive(Parser)]
struct Args {
    /// A directory with edges.csv and nodes.safetensors [default: a generated graph]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Seeds the weights, the batches, the sampling and the dropout
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// How many passes to make over the training nodes
    #[arg(long, value_name = "N", default_value_t = 50)]
    epochs: u64,
    /// How many samplers there are, and how many trainers
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..))]
    workers: u32,
    /// How gradients travel: exact, f16, bf16 or int8
    #[arg(long, value_name = "E", default_value_t)]
    encoding: Encoding,
    /// Start only this role
    #[arg(long, requires = "key")]
    role: Option<Role>,
    /// The cluster key from `tensorduct keygen`
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Which sampler or trainer this is, from 0
    #[arg(long, value_name = "N", default_value_t = 0)]
    rank: u32,
    /// Where a KV server or a trainer listens
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0")]
    listen: Address,
    /// The KV servers, for the store and the trainers [default: start two]
    #[arg(long, value_name = "ADDR,...", value_delimiter = ',', requires = "key", required_if_eq_any = [("role", "store"), ("role", "trainer")])]
    kv: Vec<Address>,
    /// The trainers in the order of their ranks, for a sampler
    #[arg(long, value_name = "ADDR,...", value_delimiter = ',', required_if_eq("role", "sampler"))]
    trainers: Vec<Address>,
    /// The name of the graph store, for it and its samplers
    #[arg(long, value_name = "NAME", default_value = "train")]
    store: String,
    /// End when standard input closes, so that no role outlives the launcher
    #[arg(long, hide = true)]
    until_eof: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Role {
    /// Holds a shard of the features and the weights, until it is interrupted
    Kv,
    /// Reads the data, fills the KV servers, and shares the graph with the samplers on its host
    Store,
    /// Sends subgraphs to the trainers
    Sampler,
    /// Pulls features and weights, and pushes gradients; rank 0 also evaluates
    Trainer,
}

#[tokio::main(worker_threads = 1)]
async fn main() -> ExitCode {
    let Err(error) = run(&Args::parse()).await else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

async fn run(args: &Args) -> Result {
    let (Some(role), Some(key)) = (args.role, &args.key) else { return launch::all(args).await };
    if args.until_eof {
        std::thread::spawn(|| {
            std::io::stdin().lines().for_each(drop);
            std::process::exit(1);
        });
    }
    let config = Config::default().connect_timeout(STARTUP);
    let endpoint = Endpoint::with_config(Credentials::from_key_file(key)?, config)?;
    let result = match role {
        Role::Kv => roles::kv(&endpoint, args).await,
        Role::Store => roles::store(&endpoint, args).await,
        Role::Sampler => roles::sampler(&endpoint, args).await,
        Role::Trainer => trainer::run(&endpoint, args).await,
    };
    endpoint.shutdown().await;
    result
}
