//! Measures tensorduct against TCP, TLS, gRPC and bare QUIC.
//!
//! A suite (`suites`) lists cases. A case pairs contenders (`peers`) with workloads (`workload`) on
//! a network (`network`). `runner` starts a server and a client process (`worker`) for each pair,
//! and `report` prints the medians and the bars.

mod case;
mod command;
mod earlier;
mod faults;
mod groups;
mod helper;
mod kv;
mod network;
mod peers;
mod report;
mod runner;
mod services;
mod soak;
mod suites;
mod worker;
mod workload;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use clap::{Args, Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};

use crate::case::Case;

/// Measures tensorduct against its peers, and prints medians and ratios as Markdown.
///
/// Exits 1 if a run fails. A missed bar is reported, and is not a failure.
#[derive(Parser)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Echoes and one-way transfers over pipes
    Pipes(Options),
    /// Calls, against tonic
    Rpc(Options),
    /// Echoes and shared links across emulated wide-area links; needs root
    Wan(Options),
    /// Congestion control on simulated links
    Sweep(suites::sweep::Options),
    /// The speed and the error of lossy encodings
    Encodings,
    /// The KV store, against DGL's
    Kv(suites::dgl::Options),
    /// Keyed tables against dense ones, and their memory and pauses while they grow
    KvKeyed(kv::keyed::Options),
    /// A KV server's memory under many large calls, and its answers during slow work
    KvLoad,
    /// The KV store's calls and snapshots, against an earlier commit's
    KvRelease(kv::release::Options),
    /// Sampling against DGL's, and the graph store's memory
    Graph(suites::dgl::Options),
    /// Sampling by weight and from edges, against DGL's
    Links(suites::dgl::Options),
    /// The accuracy and the time of the training example
    Train(suites::train::Options),
    /// Collective operations on emulated sites, against gloo; needs root
    Groups(groups::sites::Options),
    /// An all-reduce of four ranks on this host, against gloo
    GroupOneHost(groups::one_host::Options),
    /// An elastic group's recovery from a kill, on emulated sites; needs root
    GroupKill,
    /// The memory of a large all-reduce
    GroupMemory,
    /// An all-reduce among many simulated sites, and the error of int8
    GroupSimulated(groups::simulated::Options),
    /// Replicas under kills, restarts and rotations; their counters, their cost, and a crowd of clients
    Services(services::Options),
    /// Real processes under kills, freezes, restarts and partitions; fails on any fault
    Soak(soak::Options),
    /// Many connections to one server
    Connections(faults::connections::Options),
    /// A server's memory while many connections flood pipes that it does not read
    Flood(faults::flood::Options),
    /// How soon a killed server is known to be dead
    Kill,
    /// Recovery from outages on simulated links
    Outages,
    /// Seeded fault schedules on the simulated network; fails on any fault
    Schedules(faults::schedules::Options),
    #[command(hide = true)]
    FaultServer { key: PathBuf },
    #[command(hide = true)]
    Replica(services::replica::Options),
    #[command(hide = true)]
    SmallCalls(services::cost::Options),
    #[command(hide = true)]
    GroupMember,
    #[command(hide = true)]
    SoakRole { plan: String },
    #[command(hide = true, subcommand)]
    GraphRole(suites::graph::Role),
    #[command(hide = true)]
    Server { job: String },
    #[command(hide = true)]
    Client { job: String },
}

#[derive(Args)]
struct Options {
    /// How many times each contender runs each case
    #[arg(long, value_name = "N", default_value = "5")]
    repeats: NonZeroUsize,
    /// Run only the cases whose name contains this
    #[arg(long, value_name = "SUBSTRING", default_value = "", hide_default_value = true)]
    only: String,
    /// Run only the rows whose label contains this, as for profiling
    #[arg(long, value_name = "SUBSTRING", default_value = "", hide_default_value = true)]
    rows: String,
    /// Compare with an earlier build of this program, which `bench/build-at` makes, and no peer
    #[arg(long, value_name = "PROGRAM")]
    against: Option<PathBuf>,
    /// Shrink every workload, to check that it runs; the figures mean nothing
    #[arg(long)]
    smoke: bool,
}

fn main() -> ExitCode {
    match run(Cli::parse().command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Pipes(options) => run_suite(suites::pipes::cases(), &options),
        Command::Rpc(options) => run_suite(suites::rpc::cases(), &options),
        Command::Wan(options) => run_suite(suites::wan::cases(), &options),
        Command::Sweep(options) => suites::sweep::run(&options),
        Command::Encodings => suites::encodings::run(),
        Command::Train(options) => suites::train::run(&options),
        Command::Groups(options) => groups::sites::run(&options),
        Command::GroupOneHost(options) => groups::one_host::run(&options),
        Command::GroupKill => groups::kill::run(),
        Command::GroupMember => groups::kill::be_member(),
        Command::GroupMemory => groups::memory::run(),
        Command::GroupSimulated(options) => groups::simulated::run(&options),
        Command::Services(options) => services::run(&options),
        Command::Replica(options) => services::replica::serve(&options),
        Command::SmallCalls(options) => services::cost::call(&options),
        Command::Soak(options) => soak::run(&options),
        Command::Connections(options) => faults::connections::run(&options),
        Command::Flood(options) => faults::flood::run(&options),
        Command::Kill => faults::kill::run(),
        Command::Outages => faults::outages::run(),
        Command::Schedules(options) => faults::schedules::run(&options),
        Command::FaultServer { key } => faults::server::serve(&key),
        Command::SoakRole { plan } => soak::roles::play(serde_json::from_str(&plan)?),
        Command::Kv(options) => suites::dgl::kv(&options),
        Command::KvKeyed(options) => kv::keyed::run(&options),
        Command::Links(options) => suites::links::run(&options),
        Command::KvLoad => kv::load::run(),
        Command::KvRelease(options) => kv::release::run(&options),
        Command::Graph(options) => suites::graph::run(&options),
        Command::GraphRole(role) => suites::graph::play(role),
        Command::Server { job } => worker::server(serde_json::from_str(&job)?),
        Command::Client { job } => worker::client(serde_json::from_str(&job)?),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn run_suite(mut cases: Vec<Case>, options: &Options) -> Result<()> {
    let names = cases.iter().map(|case| case.name).collect::<Vec<_>>().join(", ");
    cases.retain(|case| case.name.contains(&options.only));
    ensure!(!cases.is_empty(), "no case's name contains {:?}; pick from {names}", options.only);
    for case in &mut cases {
        case.entries.retain(|entry| entry.label.contains(&options.rows));
    }
    if let Some(program) = &options.against {
        earlier::compare(&mut cases, program);
    }
    if options.smoke {
        let entries = cases.iter_mut().flat_map(|case| &mut case.entries);
        entries.for_each(|entry| entry.workload.shrink());
    }

    // Returning, rather than dying of the signal, kills the children and removes the namespaces.
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        result = run_cases(&cases, options.repeats.get()) => result,
        _ = interrupt.recv() => bail!("interrupted"),
        _ = terminate.recv() => bail!("terminated"),
    }
}

async fn run_cases(cases: &[Case], repeats: usize) -> Result<()> {
    let mut verdicts = Vec::new();
    let mut failures = 0;
    for case in cases {
        println!("### {}: {}\n", case.name, case.title);
        let rows = match (case.network)() {
            Ok(trial) => {
                drop(trial);
                let rows = runner::run(case, repeats).await;
                println!("{}", report::medians(case, &rows));
                rows
            }
            Err(reason) => {
                println!("Skipped: {reason:#}\n");
                Vec::new()
            }
        };
        failures += rows.iter().filter(|row| row.outcomes.is_err()).count();
        verdicts.extend(report::verdicts(case, &rows));
    }
    println!("### Bars\n\n{}", report::bars(&verdicts));
    ensure!(failures == 0, "{failures} of the rows above failed to run");
    Ok(())
}
